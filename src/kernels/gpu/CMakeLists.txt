target_sources(halfbyte PRIVATE gpu_kernels_absent.cpp)
