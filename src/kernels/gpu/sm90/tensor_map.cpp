#include "kernels/gpu/sm90/tensor_map.h"

#include <array>

#include "core/cuda_check.h"

namespace halfbyte::kernels::sm90 {
namespace {

// Taken from the driver at run time, so that the library loads on a machine that has none.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kSinceVersion = 12000;
  void* function = nullptr;
  gpu::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion, cudaEnableDefault),
             "finding TMA in the driver");
  require(function != nullptr,
          "this NVIDIA driver has no cuTensorMapEncodeTiled; update it, or use --kernels portable");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const Tensor& matrix, int box_rows) {
  static const auto kEncode = find_encoder();
  CUtensorMap map{};
  if (!matrix) return map;
  const int64_t width = element_bytes(matrix.dtype());
  const std::array sizes{static_cast<cuuint64_t>(matrix.cols() * width), static_cast<cuuint64_t>(matrix.rows())};
  const auto stride_bytes = static_cast<cuuint64_t>(matrix.row_stride() * width);
  const std::array<cuuint32_t, 2> box{kBoxBytes, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  const CUresult status = kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix.data(), sizes.data(), &stride_bytes,
                                  box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA cannot describe a matrix ", matrix.shape(), " to TMA: error ",
          static_cast<int>(status));
  return map;
}

}  // namespace halfbyte::kernels::sm90
