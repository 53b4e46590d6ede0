# Sets HALFBYTE_WITH_CUDA and, if it is on, enables the CUDA language.
set(HALFBYTE_WITH_CUDA OFF)
if(HALFBYTE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(HALFBYTE_WITH_CUDA ON)
  endif()
elseif(HALFBYTE_CUDA)
  set(HALFBYTE_WITH_CUDA ON)
endif()

if(NOT HALFBYTE_WITH_CUDA)
  message(STATUS "halfbyte: building for the CPU only (HALFBYTE_CUDA=${HALFBYTE_CUDA}; the GPU kernels need nvcc)")
  return()
endif()

# Machine code for Ampere and Hopper; later cards compile the PTX. Hopper's own kernels set their architecture.
set(CMAKE_CUDA_ARCHITECTURES "80;90-real" CACHE STRING "Architectures of the portable GPU kernels")
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
# CMake 3.25.1 does not know nvcc's flag for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
