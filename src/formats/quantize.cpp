#include "formats/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "core/error.h"
#include "formats/nearest_e2m1.h"

namespace halfbyte {
namespace {

using Floats = FourFloats;
using Words = FourWords;
constexpr int kLanes = 4;

constexpr int kLargestE4m3Byte = 0x7E;
constexpr int kLargestE4m3Exponent = 8;
constexpr int kSmallestE4m3Exponent = -9;
constexpr int kSmallestGlobalExponent = -126;  // its reciprocal is still finite
constexpr int kE8m0Bias = 127;

template <int kSize>
class Block {
 public:
  /// Holds the weights times `factor`.
  Block(const float* weights, float factor) : weights_(weights) {
    std::memcpy(sizes_.data(), weights, sizeof sizes_);
    for (Floats& size : sizes_) size = std::bit_cast<Floats>(std::bit_cast<Words>(size * factor) & 0x7FFFFFFFU);
  }

  float amax() const {
    const Floats most =
        std::accumulate(sizes_.begin(), sizes_.end(), Floats{}, [](Floats a, Floats b) { return larger(a, b); });
    return std::max({most[0], most[1], most[2], most[3]});
  }

  double squared_error(float scale) const {
    const float inverse = 1 / scale;
    Floats sum{};
    for (const Floats size : sizes_) {
      const Floats miss = size * inverse - nearest_e2m1_size(size * inverse);
      sum += miss * miss;
    }
    return static_cast<double>((sum[0] + sum[1]) + (sum[2] + sum[3])) * scale * scale;
  }

  void encode(float scale, uint8_t* codes) const {
    for (int v = 0; v < kSize / kLanes; ++v) {
      const Floats value = nearest_e2m1_size(sizes_[v] / scale);
      // From 1 up, a code is its value's exponent and first fraction bit. Below are 0 and 0.5.
      const Words code = value >= 1 ? (std::bit_cast<Words>(value) >> 22) - 252 : std::bit_cast<Words>(value > 0) & 1;
      Words signs;
      std::memcpy(&signs, weights_ + v * kLanes, sizeof signs);
      const Words nibbles = code | (signs >> 28 & 8);
      *codes++ = static_cast<uint8_t>(nibbles[0] | nibbles[1] << 4);
      *codes++ = static_cast<uint8_t>(nibbles[2] | nibbles[3] << 4);
    }
  }

  /// The values that `encode`'s codes stand for. They may take the weights' place.
  void round(float scale, float* values) const {
    for (int v = 0; v < kSize / kLanes; ++v) {
      Words signs;
      std::memcpy(&signs, weights_ + v * kLanes, sizeof signs);
      const Words bits = std::bit_cast<Words>(nearest_e2m1_size(sizes_[v] / scale) * scale) | (signs & 0x80000000U);
      std::memcpy(values + v * kLanes, &bits, sizeof bits);
    }
  }

 private:
  const float* weights_;
  std::array<Floats, kSize / kLanes> sizes_{};
};

struct Nvfp4 {
  static constexpr int kBlock = kNvfp4Block;
  static float decode(int byte) { return decode_e4m3(static_cast<uint8_t>(byte)); }
  static std::pair<int, int> candidates(float amax) {
    const int absmax = encode_e4m3(amax / kE2m1Max);
    return {std::max(absmax - 2, 1), std::min(absmax + 6, kLargestE4m3Byte)};
  }
};

struct Mxfp4 {
  static constexpr int kBlock = kMxBlock;
  static float decode(int byte) { return decode_e8m0(static_cast<uint8_t>(byte)); }
  // Above byte 252, code 6 would pass the range of f32.
  static std::pair<int, int> candidates(float amax) {
    const int floor = static_cast<int>(to_bits(amax) >> 23) - 2;
    return {std::max(floor - 1, 0), std::clamp(floor + 1, 0, 252)};
  }
};

/// The scale byte of least squared error, and that error.
template <class Kind>
std::pair<int, double> search_scale(const Block<Kind::kBlock>& block) {
  const auto [first, last] = Kind::candidates(block.amax());
  int best = first;
  double least = std::numeric_limits<double>::infinity();
  for (int byte = first; byte <= last; ++byte) {
    const double error = block.squared_error(Kind::decode(byte));
    best = error < least ? byte : best;
    least = std::min(error, least);
  }
  return {best, least};
}

template <class Kind>
double quantize_row(const float* weights, int64_t cols, float global_scale, uint8_t* codes, uint8_t* scales) {
  double total = 0;
  for (int64_t col = 0; col < cols; col += Kind::kBlock) {
    const Block<Kind::kBlock> block(weights + col, 1 / global_scale);
    const auto [best, least] = search_scale<Kind>(block);
    block.encode(Kind::decode(best), codes + col / 2);
    scales[col / Kind::kBlock] = static_cast<uint8_t>(best);
    total += least;
  }
  return total * global_scale * global_scale;
}

float power_of_two(int exponent) { return std::ldexp(1.0F, std::max(exponent, kSmallestGlobalExponent)); }

bool is_zero_block(const uint8_t* codes) {
  return std::all_of(codes, codes + kMxBlock / 2, [](uint8_t pair) { return (pair & 0x77U) == 0; });
}

// Multiplies a block's codes by 2^shift, and returns the squared error in the new unit.
double shift_codes(uint8_t* codes, int shift) {
  double error = 0;
  const auto shifted = [&](uint32_t code) {
    const double value = std::ldexp(static_cast<double>(decode_e2m1(code)), shift);
    const uint8_t rounded = encode_e2m1(static_cast<float>(value));
    error += std::pow(value - decode_e2m1(rounded), 2);
    return rounded;
  };
  for (uint8_t* pair = codes; pair < codes + kMxBlock / 2; ++pair) {
    const uint8_t low = shifted(*pair & 15U);
    *pair = static_cast<uint8_t>(low | shifted(*pair >> 4) << 4);
  }
  return error;
}

}  // namespace

Fp4Rows empty_fp4_rows(Format format, int64_t rows, int64_t cols, float global_scale) {
  const bool is_nvfp4 = format == Format::nvfp4;
  return {format, Tensor::empty({rows, cols / 2}, DType::u8),
          Tensor::empty({rows, cols / (is_nvfp4 ? kNvfp4Block : kMxBlock)}, is_nvfp4 ? DType::e4m3 : DType::e8m0),
          Tensor::from(std::vector<float>(static_cast<size_t>(rows), global_scale))};
}

Fp4Rows slice_rows(const Fp4Rows& rows, int64_t begin, int64_t end) {
  return {rows.format, rows.codes.slice_rows(begin, end), rows.block_scales.slice_rows(begin, end),
          rows.global_scales.slice_rows(begin, end)};
}

Fp4Rows join_rows(const std::vector<Fp4Rows>& parts) {
  const auto joined = [&](Tensor Fp4Rows::*member) {
    std::vector<Tensor> tensors;
    tensors.reserve(parts.size());
    for (const Fp4Rows& part : parts) tensors.push_back(part.*member);
    return join_rows(tensors);
  };
  return {parts.at(0).format, joined(&Fp4Rows::codes), joined(&Fp4Rows::block_scales), joined(&Fp4Rows::global_scales)};
}

float largest_magnitude(const Tensor& weights, ThreadPool& threads) {
  HB_ASSERT(weights.dtype() == DType::f32 && !weights.device().is_gpu());
  std::vector<int32_t> by_row(static_cast<size_t>(weights.rows()));
  threads.run(weights.rows(), [&](int64_t row, int /*worker*/) {
    // Magnitudes order as their bits do, and a maximum of integers vectorises.
    const float* values = weights.row<float>(row);
    int32_t most = 0;
    for (int64_t col = 0; col < weights.cols(); ++col)
      most = std::max(most, std::bit_cast<int32_t>(values[col]) & INT32_MAX);
    by_row[static_cast<size_t>(row)] = most;
  });
  return by_row.empty() ? 0 : std::bit_cast<float>(std::ranges::max(by_row));
}

float nvfp4_weight_scale(float amax) {
  if (amax == 0) return power_of_two(kSmallestGlobalExponent);
  return power_of_two(static_cast<int>(std::ceil(std::log2(static_cast<double>(amax) / (4 * kE4m3Max)))));
}

Quantized quantize_rows(const Tensor& weights, Format format, float global_scale, ThreadPool& threads) {
  HB_ASSERT(is_fp4(format) && weights.dtype() == DType::f32 && !weights.device().is_gpu());
  const int64_t block = format == Format::nvfp4 ? kNvfp4Block : kMxBlock;
  require(weights.cols() % block == 0, name_of(format), " needs rows that are whole blocks of ", block, ", not ",
          weights.cols(), " values");
  const Fp4Rows rows = empty_fp4_rows(format, weights.rows(), weights.cols(), global_scale);
  const auto each_row = format == Format::nvfp4 ? quantize_row<Nvfp4> : quantize_row<Mxfp4>;
  std::vector<double> errors(static_cast<size_t>(weights.rows()));
  threads.run(weights.rows(), [&](int64_t row, int /*worker*/) {
    errors[static_cast<size_t>(row)] = each_row(weights.row<float>(row), weights.cols(), global_scale,
                                                rows.codes.row<uint8_t>(row), rows.block_scales.row<uint8_t>(row));
  });
  return {rows, std::accumulate(errors.begin(), errors.end(), 0.0)};
}

void round_to_mxfp4(float* values, int64_t count) {
  for (float* begin = values; begin < values + count; begin += kMxBlock) {
    const Block<kMxBlock> block(begin, 1);
    block.round(Mxfp4::decode(search_scale<Mxfp4>(block).first), begin);
  }
}

QuantMatrix quantize(const Tensor& weights, Format format, ThreadPool& threads) {
  const Tensor values = weights.to(DType::f32);
  const float amax = largest_magnitude(values, threads);
  require(std::isfinite(amax), "cannot quantise weights that hold NaN or infinity");
  const float global_scale = format == Format::nvfp4 ? nvfp4_weight_scale(amax) : 1;
  return QuantMatrix::pack(quantize_rows(values, format, global_scale, threads).rows, threads);
}

float nvfp4_weight_scale(const Fp4Rows& mxfp4) {
  HB_ASSERT(mxfp4.codes.is_contiguous() && mxfp4.block_scales.is_contiguous());
  int largest = 0;
  for (int64_t block = 0; block < mxfp4.block_scales.size(); ++block) {
    const int byte = mxfp4.block_scales.data<uint8_t>()[block];
    if (byte > largest && !is_zero_block(mxfp4.codes.data<uint8_t>() + block * kMxBlock / 2)) largest = byte;
  }
  return power_of_two(largest - kE8m0Bias - kLargestE4m3Exponent);
}

Quantized mxfp4_to_nvfp4(const Fp4Rows& mxfp4, float global_scale, int64_t& rounded_blocks) {
  HB_ASSERT(mxfp4.format == Format::mxfp4 && mxfp4.block_scales.is_contiguous());
  Quantized result{empty_fp4_rows(Format::nvfp4, mxfp4.codes.rows(), 2 * mxfp4.codes.cols(), global_scale)};
  copy(mxfp4.codes, result.rows.codes);
  const int bias = kE8m0Bias + std::ilogb(global_scale);
  const double smallest_step = std::ldexp(static_cast<double>(global_scale), kSmallestE4m3Exponent);
  for (int64_t block = 0; block < mxfp4.block_scales.size(); ++block) {
    const int exponent = mxfp4.block_scales.data<uint8_t>()[block] - bias;
    if (exponent < kSmallestE4m3Exponent) {
      const double error =
          shift_codes(result.rows.codes.data<uint8_t>() + block * kMxBlock / 2, exponent - kSmallestE4m3Exponent);
      result.squared_error += error * smallest_step * smallest_step;
      rounded_blocks += error > 0 ? 1 : 0;
    }
    const int kept = std::clamp(exponent, kSmallestE4m3Exponent, kLargestE4m3Exponent);
    std::fill_n(result.rows.block_scales.data<uint8_t>() + 2 * block, 2, encode_e4m3(power_of_two(kept)));
  }
  return result;
}

}  // namespace halfbyte
