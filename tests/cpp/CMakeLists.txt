find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  halfbyte_download(googletest https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
                    7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926 libgtest-dev)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(halfbyte_tests ${sources})
target_include_directories(halfbyte_tests PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(halfbyte_tests PRIVATE halfbyte GTest::gtest)
if(HALFBYTE_WITH_CUDA)
  set_source_files_properties(support/kernel_watch.cpp kernels/tour_test.cpp core/pageable_memory_test.cpp
                              PROPERTIES COMPILE_DEFINITIONS HALFBYTE_WRAPS_CUDA)
  target_link_options(halfbyte_tests PRIVATE LINKER:--wrap=__cudaRegisterFunction,--wrap=cudaLaunchKernelExC
                      LINKER:--wrap=cudaMallocHost,--wrap=cudaHostRegister)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # halfbyte::allocate, gpu::allocate_pinned and Arena::take
  set_source_files_properties(api/out_of_memory_test.cpp PROPERTIES COMPILE_DEFINITIONS HALFBYTE_WRAPS_ALLOCATIONS)
  foreach(symbol _ZN8halfbyte8allocateENS_6DeviceEl _ZN8halfbyte3gpu15allocate_pinnedEl _ZN8halfbyte5Arena4takeEl)
    target_link_options(halfbyte_tests PRIVATE LINKER:--wrap=${symbol})
  endforeach()
endif()
set_source_files_properties(kernels/wavefront_test.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
                            "-D__HIP_PLATFORM_AMD__;-isystem${PROJECT_SOURCE_DIR}/tests/hip/on_host;-Wno-unknown-pragmas")
# The tests' time is in the library; optimising them would only lengthen the build.
target_compile_options(halfbyte_tests PRIVATE -O0)
halfbyte_precompile(halfbyte_tests gtest/gtest.h)
add_test(NAME halfbyte_tests COMMAND halfbyte_tests --gtest_brief=1)
add_test(NAME each_gpu_gets_code_that_it_runs
         COMMAND "${CMAKE_COMMAND}" -P "${CMAKE_CURRENT_SOURCE_DIR}/kernels/check_architectures.cmake")

foreach(set avx2 avx512)
  if(TARGET halfbyte_${set})
    add_test(NAME ${set}_keeps_to_its_namespace
             COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" -DSET=${set} "-DOBJECTS=$<TARGET_OBJECTS:halfbyte_${set}>" -P
                     "${CMAKE_CURRENT_SOURCE_DIR}/kernels/check_symbols.cmake")
  endif()
endforeach()

add_subdirectory(../fuzz "${PROJECT_BINARY_DIR}/tests/fuzz")
target_link_libraries(halfbyte_tests PRIVATE halfbyte_fuzz_targets)
