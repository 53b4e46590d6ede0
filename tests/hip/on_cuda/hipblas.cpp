// Stands in for libhipblas.so.2 with cuBLAS. The numbers are those of hipblas.h; its data types are numbered as CUDA's.
#include <cublas_v2.h>

namespace {

constexpr int kNotSupported = 7, kInvalidEnum = 10, kUnknown = 11;

int translated(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? 0 : status == CUBLAS_STATUS_NOT_SUPPORTED ? kNotSupported : kUnknown;
}

}  // namespace

extern "C" {

int hipblasCreate(cublasHandle_t* handle) { return translated(cublasCreate(handle)); }
int hipblasDestroy(cublasHandle_t handle) { return translated(cublasDestroy(handle)); }
int hipblasSetStream(cublasHandle_t handle, cudaStream_t stream) { return translated(cublasSetStream(handle, stream)); }
int hipblasSetAtomicsMode(cublasHandle_t handle, cublasAtomicsMode_t mode) {
  return translated(cublasSetAtomicsMode(handle, mode));
}

// Built with -DFAULT=1 it fails, and with -DFAULT=2 it leaves out the last terms of each sum.
int hipblasGemmEx_v2(cublasHandle_t handle, int a_order, int b_order, int m, int n, int k, const void* alpha,
                     const void* a, cudaDataType a_type, int a_stride, const void* b, cudaDataType b_type, int b_stride,
                     const void* beta, void* c, cudaDataType c_type, int c_stride, int compute_type, int algorithm) {
  if (FAULT == 1) return kUnknown;
  if (FAULT == 2) k -= k / 8;
  if (algorithm != 160 || (compute_type != 2 && compute_type != 9)) return kInvalidEnum;
  const auto order = [](int number) { return static_cast<cublasOperation_t>(number - 111); };
  return translated(cublasGemmEx(handle, order(a_order), order(b_order), m, n, k, alpha, a, a_type, a_stride, b, b_type,
                                 b_stride, beta, c, c_type, c_stride,
                                 compute_type == 2 ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32I, CUBLAS_GEMM_DEFAULT));
}
}
