# Holds the choice of GPU code against NVIDIA's rule: machine code runs on its own and on later minor versions.
cmake_minimum_required(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/../../../cmake/CudaArchitectures.cmake")

# `expected` lists pairs of PTX and code.
function(expect gpus expected)
  halfbyte_machine_codes(codes ${gpus})
  halfbyte_code_options(options ${codes})
  list(TRANSFORM options REPLACE "--generate-code=arch=compute_([0-9]+),code=" "\\1:")
  if(NOT options STREQUAL expected)
    message(SEND_ERROR "the GPUs '${gpus}' get ${options}, not ${expected}")
  endif()
endfunction()

expect("" "80:sm_80;89:sm_89;90:sm_90;90:sm_100;90:sm_120;90:compute_90")
expect("86" "80:sm_80;80:compute_80")
expect("89;89" "89:sm_89;89:compute_89")
expect("103" "90:sm_100;90:compute_90")
expect("121;86" "80:sm_80;90:sm_120;90:compute_90")
