// A packed GEMM's sums on their way through the epilogue.
#pragma once

#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {

/// A tile's rows of x come in octets. Of each, a thread holds a quad of sums: two outputs by two rows.
constexpr int kOctetRows = 8;

template <int kRows>
__device__ __forceinline__ float4 quad_of(const Sums<float, kRows>& sums, int octet) {
  return make_float4(sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]);
}

/// The first of a thread's two rows in an octet, and of its two outputs in a tile.
__device__ __forceinline__ int quad_row() { return threadIdx.x % 4 * 2; }
__device__ __forceinline__ int quad_output(int warp) { return warp * 16 + threadIdx.x % kWarpSize / 4 * 2; }

/// A block's part of a tile, with the epilogue's operands for it. It lies in shared memory.
template <int kRows, int kOutputs>
struct alignas(16) TileEpilogue {
  float x_scales[kRows];
  float e4m3_units[kOutputs], w_scales[kOutputs], bias[kOutputs];
  int row, output;    ///< the first of each
  int rows, outputs;  ///< how many exist; `outputs` may lie on either side of the tile
};

/// Scales the quads of one thread.
class QuadScaler {
 public:
  template <int kRows, int kOutputs>
  __device__ QuadScaler(const TileEpilogue<kRows, kOutputs>& tile, int warp)
      : x_scales_(tile.x_scales + quad_row()),
        w_scales_(pair_at(tile.w_scales + quad_output(warp))),
        bias_(pair_at(tile.bias + quad_output(warp))) {}

  /// The two outputs of the quad's first or second row.
  __device__ __forceinline__ float2 operator()(int octet, float4 quad, int row) const {
    const float2 both = pair_at(x_scales_ + octet * kOctetRows);
    const float x_scale = row == 0 ? both.x : both.y;
    return make_float2(fmaf((row == 0 ? quad.x : quad.y) * w_scales_.x, x_scale, bias_.x),
                       fmaf((row == 0 ? quad.z : quad.w) * w_scales_.y, x_scale, bias_.y));
  }

 private:
  __device__ static float2 pair_at(const float* values) { return *reinterpret_cast<const float2*>(values); }

  const float* x_scales_;
  float2 w_scales_, bias_;
};

/// Writes quads straight from a thread. Loading and storing are apart because the result may be the residual, so that
/// no load can pass a store.
class QuadWriter {
 public:
  template <int kRows, int kOutputs>
  __device__ QuadWriter(const EpilogueView& epilogue, const TileEpilogue<kRows, kOutputs>& tile, int warp)
      : epilogue_(epilogue),
        scaler_(tile, warp),
        first_row_(tile.row + quad_row()),
        rows_(quad_output(warp) < tile.outputs ? tile.rows - quad_row() : 0),
        output_(tile.output + quad_output(warp)) {}

  __device__ __forceinline__ uint2 load_residual(int octet) const {
    const auto load = [&](int row) {
      return epilogue_.base && row < rows_
                 ? *reinterpret_cast<const uint32_t*>(epilogue_.base.at<uint16_t>(first_row_ + row, output_))
                 : 0;
    };
    return make_uint2(load(octet * kOctetRows), load(octet * kOctetRows + 1));
  }

  __device__ __forceinline__ void store(int octet, float4 quad, uint2 residual) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = octet * kOctetRows + i;
      if (row >= rows_) break;
      const float2 y = scaler_(octet, quad, i);
      char* target = epilogue_.out.at<char>(first_row_ + row, output_ * (epilogue_.out.is_bf16 ? 2 : 4));
      const uint32_t pair = pack_bf16(y.x, y.y);
      if (epilogue_.out.is_bf16) {
        *reinterpret_cast<uint32_t*>(target) =
            epilogue_.base ? add_bf16_pairs(i == 0 ? residual.x : residual.y, pair) : pair;
      } else {
        *reinterpret_cast<float2*>(target) = y;
      }
    }
  }

  template <int kRows>
  __device__ __forceinline__ void store_all(const Sums<float, kRows>& sums) const {
    constexpr int kBatch = std::min(kRows / kOctetRows, 8);
#pragma unroll
    for (int first = 0; first < kRows / kOctetRows; first += kBatch) {
      uint2 residuals[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) residuals[i] = load_residual(first + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store(first + i, quad_of(sums, first + i), residuals[i]);
    }
  }

 private:
  const EpilogueView& epilogue_;
  QuadScaler scaler_;
  int first_row_, rows_, output_;
};

/// Puts a warpgroup's results in bf16 where TMA takes them from. With `adds`, the residual is there already.
template <int kRows, int kOutputs>
__device__ __forceinline__ void fill_slab(Box<kRows>& slab, const TileEpilogue<kRows, kOutputs>& tile,
                                          const Sums<float, kRows>& sums, int warp, bool adds) {
  const QuadScaler scaler(tile, warp);
  const int col = quad_output(warp % 4);
#pragma unroll
  for (int i = 0; i < 2 * kRows / kOctetRows; ++i) {
    const float2 y = scaler(i / 2, quad_of(sums, i / 2), i % 2);
    uint4* eight = slab.at(quad_row() + i % 2, col / 8) + i / 2 * kOctetRows * (kBoxBytes / 16);
    uint32_t& target = reinterpret_cast<uint32_t*>(eight)[col % 8 / 2];
    const uint32_t pair = pack_bf16(y.x, y.y);
    target = adds ? add_bf16_pairs(target, pair) : pair;
  }
  publish_to_tma();
}

}  // namespace halfbyte::kernels::sm90
