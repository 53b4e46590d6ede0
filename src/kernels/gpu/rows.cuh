// Activations as kernels see them: one value at a time, or 16 neighbouring values in a thread's registers.
#pragma once

#include "core/tensor.h"
#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels {

/// One NVFP4 block, and two 16-byte loads of bf16.
constexpr int kChunk = 16;

struct Chunk {
  float values[kChunk];

  __device__ __forceinline__ float& operator[](int index) { return values[index]; }
  __device__ __forceinline__ float operator[](int index) const { return values[index]; }
};

/// `address` is aligned to 16 bytes, here and below.
__device__ __forceinline__ Chunk load_f32_chunk(const float* address) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(address + i);
    chunk[i] = four.x, chunk[i + 1] = four.y, chunk[i + 2] = four.z, chunk[i + 3] = four.w;
  }
  return chunk;
}

__device__ __forceinline__ Chunk load_bf16_chunk(const uint16_t* address) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; i += 8) {
    const uint4 eight = *reinterpret_cast<const uint4*>(address + i);
    const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) chunk[i + 2 * j] = low_bf16(pairs[j]), chunk[i + 2 * j + 1] = high_bf16(pairs[j]);
  }
  return chunk;
}

__device__ __forceinline__ float amax_of(const Chunk& chunk) {
  float amax = 0;
#pragma unroll
  for (const float value : chunk.values) amax = device_grow_amax(amax, value);
  return amax;
}

__device__ __forceinline__ float sum_of_squares(const Chunk& chunk) {
  float sum = 0;
#pragma unroll
  for (const float value : chunk.values) sum = fmaf(value, value, sum);
  return sum;
}

__device__ __forceinline__ uint4 pack_bf16x8(const float* x) {
  return make_uint4(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7]));
}

__device__ __forceinline__ uint4 encode_int8_chunk(const Chunk& chunk, const Int8Scale& scale) {
  const auto four = [&](int i) {
    return pack_low_bytes(scale.encode(chunk[i]), scale.encode(chunk[i + 1]), scale.encode(chunk[i + 2]),
                          scale.encode(chunk[i + 3]));
  };
  return make_uint4(four(0), four(4), four(8), four(12));
}

__device__ __forceinline__ uint4 encode_e4m3_chunk(const Chunk& chunk, float inverse) {
  const auto four = [&](int i) {
    return pack_e4m3(chunk[i] * inverse, chunk[i + 1] * inverse, chunk[i + 2] * inverse, chunk[i + 3] * inverse);
  };
  return make_uint4(four(0), four(4), four(8), four(12));
}

/// A matrix of f32 or bf16, or nothing. `at` also serves matrices of bytes.
struct Rows {
  char* data = nullptr;
  int64_t stride_bytes = 0;
  bool is_bf16 = false;

  Rows() = default;
  Rows(const Tensor& tensor)
      : data(tensor.data<char>()),
        stride_bytes(tensor.row_stride() * element_bytes(tensor.dtype())),
        is_bf16(tensor.dtype() == DType::bf16) {}

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  template <class Element>
  __device__ __forceinline__ Element* at(int64_t row, int64_t col) const {
    return reinterpret_cast<Element*>(data + row * stride_bytes) + col;
  }

  __device__ __forceinline__ float load(int64_t row, int64_t col) const {
    return is_bf16 ? decode_bf16(*at<uint16_t>(row, col)) : *at<float>(row, col);
  }
  __device__ __forceinline__ void store(int64_t row, int64_t col, float value) const {
    if (is_bf16) {
      *at<uint16_t>(row, col) = static_cast<uint16_t>(pack_bf16(value, 0));
    } else {
      *at<float>(row, col) = value;
    }
  }
  /// Rounds to this matrix's dtype, so a `Rows` serves as the `round` of the shared formulas.
  __device__ __forceinline__ float operator()(float value) const {
    return is_bf16 ? DeviceRoundToBf16{}(value) : value;
  }

  __device__ __forceinline__ Chunk load_chunk(int64_t row, int64_t col) const {
    return is_bf16 ? load_bf16_chunk(at<uint16_t>(row, col)) : load_f32_chunk(at<float>(row, col));
  }
  __device__ __forceinline__ void store_chunk(int64_t row, int64_t col, const Chunk& chunk) const {
    if (is_bf16) {
#pragma unroll
      for (int i = 0; i < kChunk; i += 8)
        *reinterpret_cast<uint4*>(at<uint16_t>(row, col + i)) = pack_bf16x8(chunk.values + i);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; i += 4) {
        *reinterpret_cast<float4*>(at<float>(row, col + i)) =
            make_float4(chunk[i], chunk[i + 1], chunk[i + 2], chunk[i + 3]);
      }
    }
  }
};

}  // namespace halfbyte::kernels
