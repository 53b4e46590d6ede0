find_package(Python 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module Development.SABIModule)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "halfbyte: the headers of ${Python_EXECUTABLE} are not installed. On Debian and Ubuntu: "
                      "apt install python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}-dev")
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)

# CMake before 3.26 lacks this target, without which nanobind gives up the stable ABI. It only adds include paths.
if(NOT TARGET Python::SABIModule AND Python_VERSION VERSION_GREATER_EQUAL 3.12)
  add_library(Python::SABIModule INTERFACE IMPORTED)
  target_link_libraries(Python::SABIModule INTERFACE Python::Module)
endif()

function(add_extension name folder)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  nanobind_add_module(${name} STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${sources} ${ARGN})
  target_include_directories(${name} PRIVATE bindings)
  target_link_libraries(${name} PRIVATE halfbyte)
  # The bindings only pass arguments on; optimising them would only lengthen the build.
  target_compile_options(${name} PRIVATE -O0)
  halfbyte_precompile(${name} nanobind/nanobind.h nanobind/stl/string.h)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Keeps our CUDA runtime and our own symbols apart from those of other extensions, such as PyTorch's.
    target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  endif()
endfunction()

add_extension(_core bindings)
# PyTorch calls this one for every layer of every token.
set_source_files_properties(bindings/torch.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
target_compile_definitions(_core PRIVATE HALFBYTE_VERSION="${PROJECT_VERSION}")
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Where the [cuda] extra puts cuBLASLt.
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib")
  # A HIP build keeps the path to the ROCm that it was linked with.
  set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ${HALFBYTE_HIP})
endif()
nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)

set(stub "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi")
install(TARGETS _core LIBRARY DESTINATION halfbyte COMPONENT python EXCLUDE_FROM_ALL)
install(FILES "${stub}" DESTINATION halfbyte COMPONENT python EXCLUDE_FROM_ALL)

# Completes the package where it lies, and writes a launcher for it. A wheel's build leaves this target out.
add_custom_target(python_in_place ALL
                  COMMAND "${CMAKE_COMMAND}" -E copy_if_different $<TARGET_FILE:_core> "${stub}"
                          "${CMAKE_CURRENT_SOURCE_DIR}/halfbyte")
add_dependencies(python_in_place _core_stub)
file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/bin/halfbyte"
     CONTENT "#!/bin/sh\nPYTHONPATH='${CMAKE_CURRENT_SOURCE_DIR}' exec '${Python_EXECUTABLE}' -P -m halfbyte \"$@\"\n"
     FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

# What only tests and benchmarks call. It lies beside the package, so no wheel holds it.
add_extension(halfbyte_testing ../tests/bindings bindings/values.cpp)
set_target_properties(halfbyte_testing PROPERTIES EXCLUDE_FROM_ALL ON)
add_custom_target(testing_in_place COMMAND "${CMAKE_COMMAND}" -E copy_if_different $<TARGET_FILE:halfbyte_testing>
                                           "${CMAKE_CURRENT_SOURCE_DIR}")
if(HALFBYTE_TESTS)
  add_dependencies(python_in_place testing_in_place)
endif()
