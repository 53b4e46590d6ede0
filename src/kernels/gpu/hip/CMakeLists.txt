file(GLOB shared CONFIGURE_DEPENDS ../generic/*.cpp)
target_sources(halfbyte PRIVATE ${shared} ../borrowed_stream_absent.cpp)

file(GLOB host CONFIGURE_DEPENDS *.cpp)
add_library(halfbyte_hip OBJECT ${host} ../../../core/gpu_runtime.cpp ../../../core/gpu_hip.cpp)
list(JOIN HALFBYTE_HIP_ARCHITECTURES "," architectures)
cmake_path(GET HALFBYTE_HIP_LIBRARY PARENT_PATH libraries)
target_compile_definitions(halfbyte_hip PRIVATE __HIP_PLATFORM_AMD__ HALFBYTE_HIP_ARCHITECTURES="${architectures}"
                                                HALFBYTE_HIP_LIBRARIES="${libraries}")
target_include_directories(halfbyte_hip PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_include_directories(halfbyte_hip SYSTEM PRIVATE "${HALFBYTE_HIP_INCLUDE}")

file(GLOB kernels CONFIGURE_DEPENDS ../generic/*.cu)
halfbyte_compile_hip(objects ${kernels})
add_custom_target(halfbyte_hip_kernels DEPENDS ${objects})
add_dependencies(halfbyte halfbyte_hip_kernels)
set_source_files_properties(${objects} TARGET_DIRECTORY halfbyte PROPERTIES GENERATED ON)
target_sources(halfbyte PRIVATE $<TARGET_OBJECTS:halfbyte_hip> ${objects})
target_link_libraries(halfbyte PRIVATE "${HALFBYTE_HIP_LIBRARY}")
