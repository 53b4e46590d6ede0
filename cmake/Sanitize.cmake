# Instrumented builds for the CPU, which `make sanitize` and `make fuzz` use. Both options are off by default.
set(HALFBYTE_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")
option(HALFBYTE_FUZZ "Link the targets in tests/fuzz with libFuzzer (needs clang)" OFF)

if(HALFBYTE_SANITIZE)
  add_compile_options(-fsanitize=${HALFBYTE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${HALFBYTE_SANITIZE})
endif()
if(HALFBYTE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link "-fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/tests/fuzz/unguided.txt")
endif()
