#include "formats/hadamard.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

void normalize_row(const RowSource& source, std::vector<float>& x) {
  const RoundTo round{source.x.dtype()};
  const float inverse = inverse_rms(x.data(), source.cols(), source.eps);
  for (int64_t k = 0; k < source.cols(); ++k) x[k] = normalize(x[k], inverse, source.gain.data<float>()[k], round);
}

void normalize_heads(const RowSource& source, const std::vector<float>& gate, std::vector<float>& x) {
  const RoundTo round{source.x.dtype()};
  const int64_t head_dim = source.gain.size();
  for (int64_t head = 0; head < source.cols(); head += head_dim) {
    const float inverse = inverse_rms(&x[head], head_dim, source.eps);
    for (int64_t k = head; k < head + head_dim; ++k)
      x[k] = normalize_gated(x[k], inverse, source.gain.data<float>()[k - head], gate[k], round);
  }
}

std::vector<float> produce(const RowSource& source, int64_t row) {
  const RoundTo round{source.x.dtype()};
  const int64_t cols = source.cols();
  std::vector<float> x = load_row(source.x, row);
  const std::vector<float> other = source.other ? load_row(source.other, row) : std::vector<float>();
  switch (source.kind) {
    case RowSource::Kind::plain:
      break;
    case RowSource::Kind::norm:
      normalize_row(source, x);
      break;
    case RowSource::Kind::swiglu:
      for (int64_t k = 0; k < cols; ++k) x[k] = swiglu(x[k], x[cols + k], round);
      x.resize(cols);
      break;
    case RowSource::Kind::add_norm:
      for (int64_t k = 0; k < cols; ++k) x[k] += other[k];
      store_row(x, source.sum, row);
      normalize_row(source, x);
      break;
    case RowSource::Kind::gate:
      for (int64_t k = 0; k < cols; ++k) x[k] = sigmoid_gate(x[k], other[k], round);
      break;
    case RowSource::Kind::gated_norm:
      normalize_heads(source, other, x);
      break;
  }
  if (const Modulation& modulation = source.modulation; modulation.scale) {
    const int32_t entry = modulation.table_rows.data<int32_t>()[row];
    const std::vector<float> scale = load_row(modulation.scale, entry);
    const std::vector<float> shift = load_row(modulation.shift, entry);
    for (int64_t k = 0; k < cols; ++k) x[k] = modulate(x[k], scale[k], shift[k], round);
  }
  return x;
}

std::vector<float> scale_channels(std::vector<float> x, const Tensor& channel_scales, DType dtype) {
  for (int64_t k = 0; k < channel_scales.size(); ++k) x[k] = RoundTo{dtype}(x[k] * channel_scales.data<float>()[k]);
  return x;
}

std::vector<float> rotate_pairs(std::vector<float> x, const Rotations& rotations, int partition) {
  const int64_t cols = std::ssize(x);
  for (int64_t k = 0; k < cols; ++k) x[k] *= rotations.channel_scales.row<float>(partition)[k];
  for (int64_t round = 0; round < rotations.rounds(); ++round) {
    const uint8_t* pairs = rotations.pairs.row<uint8_t>(partition) + round * cols;
    const float* turns = rotations.turns.row<float>(partition) + round * cols;
    for (int64_t k = 0; k < cols; k += 2) {
      float* group = &x[k / kRotationGroup * kRotationGroup];
      turn_pair(group[pairs[k]], group[pairs[k + 1]], turns[k], turns[k + 1]);
    }
  }
  return x;
}

float quantize_int8(const float* x, int64_t count, int8_t* codes) {
  const Int8Scale scale(amax_of(x, count));
  for (int64_t k = 0; k < count; ++k) codes[k] = static_cast<int8_t>(scale.encode(x[k]));
  return scale.scale;
}

float quantize_e4m3(const float* x, int64_t count, uint8_t* codes) {
  const E4m3Scale scale(amax_of(x, count));
  for (int64_t k = 0; k < count; ++k) codes[k] = encode_e4m3(x[k] * scale.inverse);
  return scale.scale;
}

void quantize_fp4(const float* x, float global_scale, const Prepared& out, int64_t row) {
  const bool is_nvfp4 = out.recipe == Recipe::nvfp4;
  const int block = is_nvfp4 ? kNvfp4Block : kMxBlock;
  for (int64_t begin = 0; begin < out.cols; begin += block) {
    const float amax = amax_of(x + begin, block);
    const uint8_t scale = is_nvfp4 ? nvfp4_block_scale(amax, global_scale) : mxfp4_block_scale(amax);
    const float step = is_nvfp4 ? global_scale * decode_e4m3(scale) : decode_e8m0(scale);
    out.block_scales.row<uint8_t>(row)[begin / block] = scale;
    for (int64_t k = begin; k < begin + block; k += 2) {
      out.values.row<uint8_t>(row)[k / 2] = fp4_code(x[k], step) | fp4_code(x[k + 1], step) << 4;
    }
  }
  if (is_nvfp4) out.row_scales.data<float>()[row] = global_scale;
}

void quantize_rotated(std::vector<float>& x, const Prepared& out, int64_t row) {
  float sizes = 0;
  for (const float value : x) sizes += std::abs(value);
  halfbyte::rotate_groups(x.data(), std::ssize(x), kHadamardGroup);
  const float scale = quantize_int8(x.data(), std::ssize(x), out.values.row<int8_t>(row));
  out.row_scales.data<float>()[row] = scale;
  if (out.coarseness) out.coarseness.data<float>()[row] = coarseness_of(scale, sizes, std::ssize(x));
}

void quantize(std::vector<float> x, float global_scale, const Prepared& out, int64_t row) {
  const int64_t cols = padded_cols(out.recipe, out.cols);
  x.resize(cols);
  switch (out.recipe) {
    case Recipe::wide:
      store_row(x, out.values, row);
      break;
    case Recipe::int8_block:
      for (int64_t k = 0; k < cols; k += kInt8Block) {
        out.block_scales.row<float>(row)[k / kInt8Block] =
            quantize_int8(&x[k], kInt8Block, out.values.row<int8_t>(row) + k);
      }
      break;
    case Recipe::int8_hadamard:
      quantize_rotated(x, out, row);
      break;
    case Recipe::e4m3_token:
      out.row_scales.data<float>()[row] = quantize_e4m3(x.data(), cols, out.values.row<uint8_t>(row));
      break;
    case Recipe::nvfp4:
    case Recipe::mxfp4:
      quantize_fp4(x.data(), global_scale, out, row);
      break;
  }
}

}  // namespace

void Reference::prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const {
  float global_scale = form.global_scale;
  if (form.recipe == Recipe::nvfp4 && global_scale == 0) {
    std::vector<float> row_amax(out.rows);
    ctx.threads().run(out.rows, [&](int64_t row, int /*worker*/) {
      row_amax[row] = amax_of(scale_channels(produce(source, row), form.channel_scales, out.dtype).data(), out.cols);
    });
    global_scale = nvfp4_global_scale(amax_of(row_amax.data(), out.rows));
  }
  ctx.threads().run(out.rows, [&](int64_t row, int /*worker*/) {
    const std::vector<float> x = produce(source, row);
    if (out.source) store_row(x, out.source, row);
    for (int p = 0; p < out.partitions.count; ++p) {
      quantize(form.rotations ? rotate_pairs(x, form.rotations, p) : scale_channels(x, form.channel_scales, out.dtype),
               global_scale, out, p * out.rows + row);
    }
  });
}

}  // namespace halfbyte::kernels
