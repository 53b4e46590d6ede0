# `make demo` and `make test` set up .venv and build what they need. docs/guides/installing.md lists the requirements.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
DIST ?= dist
# AUTO compiles the GPU kernels for this machine's GPUs, if it has any; ON for every GPU; OFF for none. $(BUILD) starts
# with AUTO, and remembers another choice.
CUDA = $(if $(filter dist,$(MAKECMDGOALS)),ON)
# With "dev serve reference", the tests also compare with transformers, diffusers and others: a download of several GB.
EXTRAS ?= dev serve
CMAKE_FLAGS ?=
# From version 21 it skips the system headers, which halves its time.
CLANG_TIDY ?= $(shell command -v clang-tidy-22 || echo clang-tidy)
PROMPT ?= Explain in a few sentences why the sky is blue.

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
DEMO_SOURCE := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_MODEL := $(BUILD)/SmolLM2-135M-Instruct-NVFP4
CXX_FILES = $(shell find src include python/bindings examples tests benchmarks -type f \
	\( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))

.PHONY: demo test benchmarks dist lint style tidy package configure
.NOTPARALLEL:

demo: package | $(DEMO_MODEL)
	@echo; echo "> $(PROMPT)"
	@halfbyte generate $(DEMO_MODEL) --prompt "$(PROMPT)" --max-tokens 200

$(DEMO_MODEL): | package
	@echo "Converting $(DEMO_SOURCE) to NVFP4; each layer's error goes to $@.txt"
	@halfbyte convert $(DEMO_SOURCE) --to nvfp4 -o $@ > $@.txt
	@tail -n 1 $@.txt

test: $(EXTRAS:%=$(VENV)/.has-%) package
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure
	pytest -q

# What the scripts in benchmarks/ import.
benchmarks: package
	cmake --build $(BUILD) --target testing_in_place

# An sdist, and a manylinux wheel of what $(BUILD) holds, so that nothing is compiled twice.
dist: configure
	@"$(BIN)/python" -m pip install --quiet --disable-pip-version-check auditwheel build patchelf
	@rm -rf $(BUILD)/dist
	"$(BIN)/python" -m build --no-isolation --sdist --wheel --outdir $(BUILD)/dist -Cbuild-dir=$(BUILD)
	"$(BIN)/auditwheel" repair --wheel-dir "$(DIST)" $(BUILD)/dist/*.whl
	@cp $(BUILD)/dist/*.tar.gz "$(DIST)"

# `make sanitize-address`, `make sanitize-thread` and `make fuzz`.
include tests/instrumented.mk

lint: style tidy

style: $(VENV)/.has-dev $(VENV)/.has-serve package
	@clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy

# Needs a configured $(BUILD), and nothing built. clang cannot read g++'s precompiled headers.
tidy:
	@mkdir -p $(BUILD)/tidy
	@sed -E 's/ -Winvalid-pch .*cmake_pch\.hxx(\\")?//' $(BUILD)/compile_commands.json > $(BUILD)/tidy/compile_commands.json
	@set -- $(filter %.cpp,$(CXX_FILES)); for file; do grep -q "/$$file\"" $(BUILD)/compile_commands.json && echo $$file; done \
		| xargs -P "$$(getconf _NPROCESSORS_ONLN)" -n 1 $(CLANG_TIDY) -p $(BUILD)/tidy --quiet --extra-arg=-w

# Builds the extension in place, and makes it `import halfbyte` and the `halfbyte` command of .venv.
package: configure
	cmake --build $(BUILD) --target python_in_place
	@cp $(BUILD)/bin/halfbyte "$(BIN)/halfbyte"
	@echo "$(CURDIR)/python" > "$$("$(BIN)/python" -c 'import site; print(site.getsitepackages()[0])')/halfbyte.pth"

configure: $(VENV)/.has-base
	CMAKE_GENERATOR=Ninja cmake -B $(BUILD) -DPython_EXECUTABLE="$(BIN)/python" -DHALFBYTE_PYTHON=ON \
		$(if $(CUDA),-DHALFBYTE_CUDA=$(CUDA)) -DHALFBYTE_TESTS=$(if $(filter test lint,$(MAKECMDGOALS)),ON,OFF) $(CMAKE_FLAGS)

# Installs the requirements that a Python expression picks from pyproject.toml, which it knows as `toml`.
install_from_pyproject = "$(BIN)/python" -c 'import tomllib; toml = tomllib.load(open("pyproject.toml", "rb")); \
	print(*$(1), sep="\n")' > $@.txt && "$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-compile -r $@.txt

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("halfbyte needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-base: pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing the build tools and dependencies into $(VENV)"
	@$(call install_from_pyproject,(toml["build-system"]["requires"] + toml["project"]["dependencies"] + ["ninja"]))
	@cmake --version 2>/dev/null | grep -Eq 'version (3\.(2[5-9]|3)|[4-9])' || "$(BIN)/python" -m pip install --quiet cmake
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing the [$*] extra into $(VENV)"
	@$(call install_from_pyproject,toml["project"]["optional-dependencies"]["$*"])
	@touch $@
