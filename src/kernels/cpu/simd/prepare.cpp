// A row is produced into f32 scratch, rounded as its dtype would round it, and quantised from there. The fused and the
// unfused path therefore quantise the same values.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

void produce_swiglu(const std::byte* x, DType dtype, int64_t cols, float* values) {
  for_each_vector(cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
    const Floats gate = round_to(dtype, silu(load_part(x, dtype, k, lanes)));
    store(round_to(dtype, gate * load_part(x, dtype, cols + k, lanes)), values + k);
  });
}

void produce_gated(const PrepareArgs& args, int64_t row, float* values) {
  const DType dtype = args.x.dtype;
  for_each_vector(args.out.cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
    const Floats gate = round_to(dtype, 1.0F / (1.0F + exp(-load_part(args.other.row(row), dtype, k, lanes))));
    store(round_to(dtype, load_part(args.x.row(row), dtype, k, lanes) * gate), values + k);
  });
}

void produce_sum(const PrepareArgs& args, int64_t row, float* values) {
  const DType dtype = args.x.dtype;
  for_each_vector(args.out.cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
    const Floats sum = load_part(args.x.row(row), dtype, k, lanes) + load_part(args.other.row(row), dtype, k, lanes);
    store_part(sum, args.sum.row(row), dtype, k, lanes);
    store(sum, values + k);
  });
}

// A head's last vector may reach into the next head, which is written after it.
void produce_gated_norm(const PrepareArgs& args, int64_t row, float* values) {
  const DType dtype = args.x.dtype;
  for (int64_t head = 0; head < args.out.cols; head += args.gain_cols) {
    widen(args.x.row(row) + head * (dtype == DType::bf16 ? 2 : 4), dtype, args.gain_cols, values + head);
    const float inverse = inverse_rms(values + head, args.gain_cols, args.eps);
    for_each_vector(args.gain_cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
      const Floats normed = load(values + head + k) * inverse * load_part(args.gain, k, lanes);
      store(round_to(dtype, normed * silu(load_part(args.other.row(row), dtype, head + k, lanes))), values + head + k);
    });
  }
}

void normalize_row(const PrepareArgs& args, int64_t row, float* values) {
  const DType dtype = args.x.dtype;
  const float inverse = inverse_rms(values, args.out.cols, args.eps);
  const float* gain = args.gain;
  const bool modulates = args.scale.data != nullptr;
  const std::byte* scale = modulates ? args.scale.row(args.table_rows[row]) : nullptr;
  const std::byte* shift = modulates ? args.shift.row(args.table_rows[row]) : nullptr;
  for_each_vector(args.out.cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
    Floats result = round_to(dtype, load(values + k) * inverse * load_part(gain, k, lanes));
    if (modulates) {
      result = round_to(dtype, result * round_to(dtype, 1.0F + load_part(scale, dtype, k, lanes)));
      result = round_to(dtype, result + load_part(shift, dtype, k, lanes));
    }
    store(result, values + k);
  });
}

// Leaves the row as its quantiser takes it, with zeros in its padding.
void produce(const PrepareArgs& args, int64_t row, bool keeps_source, float* values) {
  const DType dtype = args.x.dtype;
  const int64_t cols = args.out.cols;
  switch (args.producer) {
    case Producer::plain:
    case Producer::norm:
      widen(args.x.row(row), dtype, cols, values);
      break;
    case Producer::swiglu:
      produce_swiglu(args.x.row(row), dtype, cols, values);
      break;
    case Producer::add_norm:
      produce_sum(args, row, values);
      break;
    case Producer::gate:
      produce_gated(args, row, values);
      break;
    case Producer::gated_norm:
      produce_gated_norm(args, row, values);
      break;
  }
  if (args.producer == Producer::norm || args.producer == Producer::add_norm) normalize_row(args, row, values);
  if (keeps_source) narrow(values, cols, dtype, args.source.row(row));
  if (const float* scales = args.channel_scales; scales != nullptr) {
    for_each_vector(cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
      store(round_to(dtype, load(values + k) * load_part(scales, k, lanes)), values + k);
    });
  }
  for (int64_t k = cols; k < padded_cols(args.out.recipe, cols); ++k) values[k] = 0;
}

// Quantised rows are multiples of 16 columns, so the functions below meet whole vectors only.
HB_HD float amax_of(const float* values, int64_t count) {
  Ints amax{};
  for (int64_t k = 0; k < count; k += kLanes) amax = larger(amax, magnitude_bits(load(values + k)));
  return from_bits(largest_lane<IntQuad>(amax));
}

float quantize_e4m3(const float* values, int64_t count, uint8_t* codes) {
  const E4m3Scale scale(amax_of(values, count));
  for (int64_t k = 0; k < count; k += kLanes) store_u8(encode_e4m3(load(values + k) * scale.inverse), codes + k);
  return scale.scale;
}

template <int64_t kBlock>
void quantize_fp4(const float* values, int64_t count, float global_scale, uint8_t* codes, uint8_t* block_scales) {
  constexpr bool kIsNvfp4 = kBlock == kNvfp4Block;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const float amax = amax_of(values + begin, kBlock);
    const uint8_t scale = kIsNvfp4 ? nvfp4_block_scale(amax, global_scale) : mxfp4_block_scale(amax);
    const float step = kIsNvfp4 ? global_scale * decode_e4m3(scale) : decode_e8m0(scale);
    block_scales[begin / kBlock] = scale;
    uint8_t nibbles[kBlock];
    HB_UNROLL for (int64_t k = 0; k < kBlock; k += kLanes) {
      store_u8(step == 0 ? Ints{} : encode_e2m1(load(values + begin + k) / step), nibbles + k);
    }
    for (int64_t k = 0; k < kBlock / 2; ++k) codes[begin / 2 + k] = nibbles[2 * k] | nibbles[2 * k + 1] << 4;
  }
}

void quantize_rotated(float* values, int64_t cols, const PreparedRows& out, int64_t row) {
  Floats sizes{};
  if (out.coarseness != nullptr) {
    for (int64_t k = 0; k < cols; k += kLanes) sizes += as_floats(magnitude_bits(load(values + k)));
  }
  rotate(values, cols, kHadamardGroup, 1);
  out.row_scales[row] = quantize_int8(values, cols, out.values.row<int8_t>(row));
  if (out.coarseness != nullptr) out.coarseness[row] = coarseness_of(out.row_scales[row], sum_lanes(sizes), cols);
}

void quantize(float* values, float global_scale, const PreparedRows& out, int64_t row) {
  const int64_t cols = padded_cols(out.recipe, out.cols);
  auto* codes = out.values.row<uint8_t>(row);
  auto* signed_codes = out.values.row<int8_t>(row);
  switch (out.recipe) {
    case Recipe::wide:
      narrow(values, cols, out.values.dtype, codes);
      break;
    case Recipe::int8_block:
      for (int64_t k = 0; k < cols; k += kInt8Block)
        out.block_scales.row<float>(row)[k / kInt8Block] = quantize_int8(values + k, kInt8Block, signed_codes + k);
      break;
    case Recipe::int8_hadamard:
      quantize_rotated(values, cols, out, row);
      break;
    case Recipe::e4m3_token:
      out.row_scales[row] = quantize_e4m3(values, cols, codes);
      break;
    case Recipe::nvfp4:
      quantize_fp4<kNvfp4Block>(values, cols, global_scale, codes, out.block_scales.row<uint8_t>(row));
      out.row_scales[row] = global_scale;
      break;
    case Recipe::mxfp4:
      quantize_fp4<kMxBlock>(values, cols, 1, codes, out.block_scales.row<uint8_t>(row));
      break;
  }
}

void prepare_rotated(const PrepareArgs& args, Range rows, float* scratch) {
  static_assert(kLanes <= kMostRotatedRows);
  const int64_t cols = args.out.cols;
  float* rotated = scratch + kLanes * cols;
  for (int64_t first = rows.begin; first < rows.end; first += kLanes) {
    const int64_t count = least(kLanes, rows.end - first);
    for (int64_t r = 0; r < count; ++r) produce(args, first + r, args.source.data != nullptr, scratch + r * cols);
    for (int64_t p = 0; p < args.rotations.partitions; ++p) {
      rotate_pairs(args.rotations, p, scratch, count, cols, rotated);
      for (int64_t r = 0; r < count; ++r)
        quantize(rotated + r * cols, 0, args.out, p * args.rotations.rows + first + r);
    }
  }
}

}  // namespace

float quantize_int8(const float* values, int64_t count, int8_t* codes) {
  const Int8Scale scale(amax_of(values, count));
  for (int64_t k = 0; k < count; k += kLanes) store_u8(encode_int8(load(values + k), splat(scale.inverse)), codes + k);
  return scale.scale;
}

void prepare(const PrepareArgs& args, Range rows, float* scratch) {
  if (args.rotations.partitions > 0) {
    prepare_rotated(args, rows, scratch);
    return;
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    produce(args, row, args.source.data != nullptr, scratch);
    quantize(scratch, args.global_scale, args.out, row);
  }
}

float find_amax(const PrepareArgs& args, Range rows, float* scratch) {
  float amax = 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    produce(args, row, false, scratch);
    amax = grow_amax(amax, amax_of(scratch, args.out.cols));
  }
  return amax;
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
