# Which GPU code a build holds. GPUs are named by their compute capability, such as 89 for sm_89.

# Sets `result` to this machine's NVIDIA GPUs that are new enough for the kernels.
function(halfbyte_find_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader RESULT_VARIABLE status
                  OUTPUT_VARIABLE listing ERROR_QUIET)
  set(gpus "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" gpus "${listing}")
    list(TRANSFORM gpus REPLACE "\\." "")
    list(FILTER gpus EXCLUDE REGEX "^[1-7].$")
  endif()
  set(${result} "${gpus}" PARENT_SCOPE)
endfunction()

# Sets `result` to the machine codes that run on the GPUs that follow, in order; without any, to all of them.
function(halfbyte_machine_codes result)
  set(all 80 89 90 100 120)
  set(codes "")
  foreach(gpu IN LISTS ARGN)
    foreach(code IN LISTS all)
      if(code LESS_EQUAL gpu)
        set(newest ${code})
      endif()
    endforeach()
    list(APPEND codes ${newest})
  endforeach()
  if(NOT codes)
    set(codes ${all})
  endif()
  list(REMOVE_DUPLICATES codes)
  list(SORT codes COMPARE NATURAL)
  set(${result} ${codes} PARENT_SCOPE)
endfunction()

# Sets `result` to nvcc's options for the ordered machine codes that follow, and for the PTX that later GPUs compile.
# The sources do not change beyond sm_90, so one pass of the front end serves Hopper and Blackwell.
function(halfbyte_code_options result)
  set(options "")
  foreach(code IN LISTS ARGN)
    set(ptx ${code})
    if(code GREATER 90)
      set(ptx 90)
    endif()
    list(APPEND options "--generate-code=arch=compute_${ptx},code=sm_${code}")
  endforeach()
  set(${result} ${options} "--generate-code=arch=compute_${ptx},code=compute_${ptx}" PARENT_SCOPE)
endfunction()
