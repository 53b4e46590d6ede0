# The targets are part of every test build, where tests/cpp/fuzz_test.cpp replays them.
add_library(halfbyte_fuzz_targets STATIC mutator.cpp seeds.cpp sketch.cpp targets.cpp)
target_include_directories(halfbyte_fuzz_targets PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(halfbyte_fuzz_targets PUBLIC halfbyte)

if(HALFBYTE_FUZZ)
  add_executable(halfbyte_fuzz main.cpp)
  target_include_directories(halfbyte_fuzz PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
  target_compile_definitions(halfbyte_fuzz PRIVATE HALFBYTE_SOURCES="${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(halfbyte_fuzz PRIVATE halfbyte_fuzz_targets GTest::gtest -fsanitize=fuzzer)
else()
  target_compile_options(halfbyte_fuzz_targets PRIVATE -O0)
endif()
