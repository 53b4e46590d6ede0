file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp formats/*.cpp io/*.cpp kernels/reference/*.cpp ops/*.cpp nn/*.cpp
     selftest/*.cpp models/*.cpp runtime/*.cpp verify/*.cpp interop/*.cpp jobs/*.cpp api/*.cpp)
list(FILTER sources EXCLUDE REGEX "core/gpu_(runtime|cuda|hip|absent)\\.cpp$")

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp)

add_library(halfbyte STATIC ${sources} ${kernel_sources})
add_library(halfbyte::halfbyte ALIAS halfbyte)
target_compile_features(halfbyte PUBLIC cxx_std_20)
target_compile_definitions(halfbyte PRIVATE HALFBYTE_VERSION="${PROJECT_VERSION}")
target_include_directories(halfbyte PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                           "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>" $<INSTALL_INTERFACE:include>)
target_include_directories(halfbyte SYSTEM PRIVATE "${HALFBYTE_JSON_INCLUDE}")
target_link_libraries(halfbyte PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
halfbyte_precompile(halfbyte)
set_source_files_properties(jobs/convert/calibration/cholesky.cpp PROPERTIES COMPILE_OPTIONS
                            "-isystem;${HALFBYTE_EIGEN_INCLUDE}")

add_subdirectory(kernels/cpu)
if(HALFBYTE_WITH_CUDA)
  target_sources(halfbyte PRIVATE core/gpu_runtime.cpp core/gpu_cuda.cpp)
  set_property(SOURCE core/gpu_cuda.cpp PROPERTY COMPILE_DEFINITIONS HALFBYTE_OLDEST_GPU=${HALFBYTE_OLDEST_GPU})
  target_link_libraries(halfbyte PRIVATE CUDA::cudart_static)
  add_subdirectory(kernels/gpu)
elseif(HALFBYTE_HIP)
  add_subdirectory(kernels/gpu/hip)
else()
  target_sources(halfbyte PRIVATE core/gpu_absent.cpp kernels/gpu/backends_absent.cpp
                                  kernels/gpu/borrowed_stream_absent.cpp)
endif()
