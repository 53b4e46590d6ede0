file(GLOB drivers CONFIGURE_DEPENDS *.cpp)
target_sources(halfbyte PRIVATE ${drivers})

# Compiles every source in simd/ once more, into the namespace `name`, with the flags that follow.
function(halfbyte_add_instruction_set name)
  file(GLOB routines CONFIGURE_DEPENDS simd/*.cpp)
  add_library(halfbyte_${name} OBJECT ${routines})
  target_include_directories(halfbyte_${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_compile_definitions(halfbyte_${name} PRIVATE HB_ISA=${name} HB_ISA_HEADER="kernels/cpu/simd/${name}.h")
  target_compile_options(halfbyte_${name} PRIVATE ${ARGN})
  target_sources(halfbyte PRIVATE $<TARGET_OBJECTS:halfbyte_${name}>)
endfunction()

halfbyte_add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  halfbyte_add_instruction_set(avx2 ${avx2_flags})
  halfbyte_add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  # Linters see the shared sources once, not three times.
  set_target_properties(halfbyte_portable halfbyte_avx512 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  set_source_files_properties(instruction_sets.cpp TARGET_DIRECTORY halfbyte PROPERTIES COMPILE_DEFINITIONS HB_X86)
endif()
