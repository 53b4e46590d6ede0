target_sources(halfbyte PRIVATE cpu_kernels.cpp)
