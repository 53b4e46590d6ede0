file(GLOB portable CONFIGURE_DEPENDS generic/*.cu generic/*.cpp sm80/*.cu sm80/*.cpp sm90/*.cpp)
target_sources(halfbyte PRIVATE gpu_kernels.cpp launch.cpp ${portable})

file(GLOB hopper CONFIGURE_DEPENDS sm90/*.cu)
add_library(halfbyte_sm90 OBJECT ${hopper})
set_target_properties(halfbyte_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_include_directories(halfbyte_sm90 PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_sources(halfbyte PRIVATE $<TARGET_OBJECTS:halfbyte_sm90>)
target_compile_definitions(halfbyte PRIVATE HALFBYTE_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
