# The C++ tests under the sanitizers, for the CPU, each in a build folder of its own.

CLANG ?= $(shell command -v clang++-22 || echo clang++)

instrumented = CMAKE_GENERATOR=Ninja cmake -B $(BUILD)-$(1) -DCMAKE_CXX_COMPILER=$(CLANG) -DPython_EXECUTABLE="$(BIN)/python" \
	-DHALFBYTE_CUDA=OFF -DHALFBYTE_TESTS=ON $(flags_$(1)) $(CMAKE_FLAGS) && cmake --build $(BUILD)-$(1) --target $(2)
flags_address := -DHALFBYTE_SANITIZE=address,undefined -DHALFBYTE_FUZZ=ON
flags_thread := -DHALFBYTE_SANITIZE=thread

.PHONY: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%: $(VENV)/.has-base
	$(call instrumented,$*,halfbyte_tests)
	$(BUILD)-$*/tests/cpp/halfbyte_tests --gtest_brief=1
