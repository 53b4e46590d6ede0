# With HALFBYTE_HIP, finds ROCm and defines halfbyte_compile_hip. CMake's own HIP language is not used: it needs all
# of ROCm in one folder, and would take over the linking of every program that uses the library.
option(HALFBYTE_HIP "Build the generic GPU kernels for AMD GPUs, in place of CUDA's" OFF)
if(NOT HALFBYTE_HIP)
  return()
endif()
if(HALFBYTE_CUDA AND NOT HALFBYTE_CUDA MATCHES "AUTO|auto")
  message(FATAL_ERROR "halfbyte: a build has CUDA or HIP, not both; turn HALFBYTE_CUDA or HALFBYTE_HIP off")
endif()

set(HALFBYTE_HIP_ARCHITECTURES "gfx1201;gfx942" CACHE STRING "AMD GPUs to compile for, as rocminfo names them")
set(HALFBYTE_HIP_FLAGS "" CACHE STRING "More options for the HIP compiler")
set(rocm ${ROCM_PATH} $ENV{ROCM_PATH} /opt/rocm)
find_program(HALFBYTE_HIP_COMPILER NAMES amdclang++ hipcc HINTS ${rocm} PATH_SUFFIXES bin)
find_path(HALFBYTE_HIP_INCLUDE hip/hip_runtime_api.h HINTS ${rocm} PATH_SUFFIXES include)
find_library(HALFBYTE_HIP_LIBRARY amdhip64 HINTS ${rocm} PATH_SUFFIXES lib lib64)
foreach(part COMPILER INCLUDE LIBRARY)
  if(NOT HALFBYTE_HIP_${part})
    message(FATAL_ERROR "halfbyte: ROCm was not found; set ROCM_PATH to its folder, or set HALFBYTE_HIP_${part}")
  endif()
endforeach()
message(STATUS "halfbyte: building HIP kernels for ${HALFBYTE_HIP_ARCHITECTURES} with ${HALFBYTE_HIP_COMPILER}")

# Compiles the sources that follow, and sets `result` to their object files.
function(halfbyte_compile_hip result)
  separate_arguments(flags UNIX_COMMAND "${HALFBYTE_HIP_FLAGS}")
  list(TRANSFORM HALFBYTE_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE targets)
  # Bits must match the reference's, and FP4 codes are decoded through subnormal floats.
  set(numbers -ffp-contract=off -fno-gpu-flush-denormals-to-zero -fhip-fp32-correctly-rounded-divide-sqrt)
  # ROCm's headers come before any that the system has, but /usr/include must stay behind the C++ library.
  set(search -isystem)
  if(HALFBYTE_HIP_INCLUDE IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    set(search -idirafter)
  endif()
  set(objects "")
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM name)
    set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.hip.o")
    # As nvcc does, every source starts with the runtime's header.
    add_custom_command(OUTPUT "${object}" DEPENDS "${source}" DEPFILE "${object}.d" VERBATIM
                       COMMENT "Building HIP object ${name}.hip.o"
                       COMMAND "${HALFBYTE_HIP_COMPILER}" -x hip -std=c++20 -O3 -fPIC ${targets} ${numbers}
                               -D__HIP_PLATFORM_AMD__ -include hip/hip_runtime.h ${search} "${HALFBYTE_HIP_INCLUDE}"
                               "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src" ${flags}
                               -MD -MF "${object}.d" -c "${source}" -o "${object}")
    list(APPEND objects "${object}")
  endforeach()
  set(${result} ${objects} PARENT_SCOPE)
endfunction()
