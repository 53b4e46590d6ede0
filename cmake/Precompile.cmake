# A compiler cache does better without precompiled headers.
if(CMAKE_CXX_COMPILER_LAUNCHER AND NOT DEFINED CMAKE_DISABLE_PRECOMPILE_HEADERS)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

# Parses the usual standard headers, and those that follow, once for all of the target's C++ sources. Each source
# must still include what it uses: `make tidy` and builds with a compiler cache read it without them.
function(halfbyte_precompile target)
  set(headers algorithm array cmath cstring filesystem functional map memory numeric optional set span string vector
              core/context.h core/json.h kernels/operands.h ${ARGN})
  foreach(header IN LISTS headers)
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
  endforeach()
endfunction()
