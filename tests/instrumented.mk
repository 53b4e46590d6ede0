# The C++ tests under the sanitizers, and the fuzzers. They are built for the CPU, in folders of their own.

CLANG ?= $(shell command -v clang++-22 || echo clang++)
FUZZ_TARGETS ?= safetensors index dialects adapters case pt answers
FUZZ_SECONDS ?= 600

instrumented = CMAKE_GENERATOR=Ninja cmake -B $(BUILD)-$(1) -DCMAKE_CXX_COMPILER=$(CLANG) -DPython_EXECUTABLE="$(BIN)/python" \
	-DHALFBYTE_CUDA=OFF -DHALFBYTE_TESTS=ON $(flags_$(1)) $(CMAKE_FLAGS) && cmake --build $(BUILD)-$(1) --target $(2)
flags_address := -DHALFBYTE_SANITIZE=address,undefined -DHALFBYTE_FUZZ=ON
flags_thread := -DHALFBYTE_SANITIZE=thread

corpus = $(BUILD)-address/corpus/$(1)
fuzz_flags = $(call corpus,$(1)) -artifact_prefix=$(call corpus,$(1))- -max_total_time=$(FUZZ_SECONDS) -timeout=60 \
	-max_len=$(if $(filter case,$(1)),200000,8192) -len_control=0 -malloc_limit_mb=1000 \
	-print_final_stats=1

.PHONY: sanitize-address sanitize-thread fuzz fuzz-pt fuzz-answers

sanitize-address sanitize-thread: sanitize-%: $(VENV)/.has-base
	$(call instrumented,$*,halfbyte_tests)
	$(BUILD)-$*/tests/cpp/halfbyte_tests --gtest_brief=1

fuzz: $(FUZZ_TARGETS:%=fuzz-%)

script_pt := trace_files.py
script_answers := answers.py
fuzz-pt fuzz-answers: fuzz-%: $(VENV)/.has-fuzz package
	mkdir -p $(call corpus,$*)
	"$(BIN)/python" tests/fuzz/$(script_$*) $(call fuzz_flags,$*)

fuzz-%: $(VENV)/.has-base
	$(call instrumented,address,halfbyte_fuzz)
	mkdir -p $(call corpus,$*)
	$(BUILD)-address/tests/fuzz/halfbyte_fuzz --target=$* $(call fuzz_flags,$*)
