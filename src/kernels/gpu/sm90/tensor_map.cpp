#include "kernels/gpu/sm90/tensor_map.h"

#include <array>

#include "core/gpu_api.h"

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

template <size_t kRank>
CUtensorMap encode(const Tensor& matrix, const std::array<int64_t, kRank>& sizes,
                   const std::array<int64_t, kRank - 1>& stride_bytes, const std::array<int, kRank>& box,
                   bool swizzles) {
  static const auto kEncode = find_encoder();
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map{};
  const CUresult status = kEncode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, kRank, matrix.data(), reinterpret_cast<const cuuint64_t*>(sizes.data()),
      reinterpret_cast<const cuuint64_t*>(stride_bytes.data()), reinterpret_cast<const cuuint32_t*>(box.data()),
      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA cannot describe a matrix ", matrix.shape(), " to TMA: error ",
          static_cast<int>(status));
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const Tensor& matrix, int box_rows) {
  if (!matrix) return {};
  const int64_t width = element_bytes(matrix.dtype());
  return encode<2>(matrix, {matrix.cols() * width, matrix.rows()}, {matrix.row_stride() * width}, {kBoxBytes, box_rows},
                   true);
}

CUtensorMap make_lined_map(const Tensor& matrix, const LinedBox& box) {
  const int64_t width = element_bytes(matrix.dtype());
  return encode<3>(matrix, {box.line_bytes, matrix.cols() * width / box.line_bytes, matrix.rows()},
                   {box.line_bytes, matrix.row_stride() * width}, {box.box_bytes, box.box_lines, box.box_rows},
                   box.box_lines > 1);
}

}  // namespace halfbyte::kernels::sm90
