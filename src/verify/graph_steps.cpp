#include "verify/graph_steps.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/transfer.h"
#include "kernels/recipes.h"
#include "kernels/reference/rows.h"
#include "kernels/rotations.h"
#include "models/layer_runner.h"
#include "nn/linear.h"
#include "ops/attention.h"
#include "ops/delta_net.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"

namespace halfbyte::verify {
namespace {

using enum Mistake;

constexpr int64_t kLinearRows = 4096;

template <class Formula>
Tensor tabulate(Context& ctx, int64_t rows, int64_t cols, const Formula& formula) {
  Tensor out = Tensor::empty({rows, cols}, DType::f32);
  ctx.threads().run(rows, [&](int64_t row, int /*worker*/) {
    for (int64_t col = 0; col < cols; ++col) out.row<float>(row)[col] = formula(row, col);
  });
  return out;
}

using kernels::reference::inverse_rms;

/// One step under one arithmetic.
class Computation {
 public:
  Computation(Context& ctx, const Graph& graph, const Step& step, const Arithmetic& arithmetic, Mistake mistake)
      : ctx_(ctx),
        graph_(graph),
        step_(step),
        arithmetic_(arithmetic),
        mistake_(mistake),
        round_{arithmetic.rounding == Rounding::none ? DType::f32 : DType::bf16} {}

  Tensor norm(const Tensor& x, const Tensor& adaln) const {
    std::vector<float> inverse(x.rows());
    for (int64_t row = 0; row < x.rows(); ++row) inverse[row] = inverse_rms(x.row<float>(row), x.cols(), step_.eps);
    return tabulate(ctx_, x.rows(), x.cols(), [&](int64_t row, int64_t col) {
      const float normed =
          normalize(x.row<float>(row)[col], inverse[row], round_(step_.gain.data<float>()[col]), round_);
      if (!adaln) return normed;
      const float* shift = adaln_vector(adaln, row, x.cols());
      return modulate(normed, shift[x.cols() + col], shift[col], round_);
    });
  }

  Tensor residual(const Tensor& base, const Tensor& y, const Tensor& adaln) const {
    return tabulate(ctx_, y.rows(), y.cols(), [&](int64_t row, int64_t col) {
      const float gate = adaln ? adaln_vector(adaln, row, y.cols())[col] : 1;
      const float first = base.row<float>(row)[col];
      const float second = y.row<float>(row)[col];
      return arithmetic_.rounding == Rounding::comfy ? round_(first + gate * second)
                                                     : add_gated(first, gate, second, round_);
    });
  }

  Tensor band(const Tensor& qkv) const {
    const int64_t begin =
        step_.index == 0 ? 0 : graph_.query_heads + graph_.gate_heads + (step_.index - 1) * graph_.key_heads;
    const int64_t heads = step_.index == 0 ? graph_.query_heads : graph_.key_heads;
    Tensor out = qkv.slice_cols(begin * graph_.head_dim, (begin + heads) * graph_.head_dim).clone();
    if (step_.index == 2) return out;
    ctx_.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
      for (int64_t col = 0; col < out.cols(); col += graph_.head_dim) transform_head(out.row<float>(row) + col, row);
    });
    return out;
  }

  Tensor attention(const std::vector<Tensor>& qkv) const {
    const Heads heads{on_device(qkv[0]), on_device(qkv[1]), on_device(qkv[2]), graph_.head_dim};
    AttentionOptions options{.sparsity = graph_.sparsity};
    options.sparsity.gate = qkv[3];
    if (!graph_.is_causal) return rounded(ctx_.download(ops::attention(ctx_, heads, options)));
    const TokenPositions places = one_run();
    const Shape slots{graph_.key_heads, heads.k.rows(), graph_.head_dim};
    const KvCache cache{ctx_.empty(slots, heads.k.dtype()), ctx_.empty(slots, heads.k.dtype())};
    ops::append_to_cache(ctx_, heads, places, cache);
    return rounded(ctx_.download(ops::cached_attention(ctx_, heads.q, places, cache, graph_.window)));
  }

  Tensor delta(const Tensor& qkvz, const Tensor& x) const {
    const auto& [sizes, filters, gates, decay_rates, step_biases] = graph_.delta;
    const DeltaNetWeights weights{sizes, on_device(filters), gates.to(ctx_.device()), on_device(decay_rates),
                                  on_device(step_biases)};
    const DeltaNetState state{ctx_.empty({1, sizes.value_heads, sizes.key_dim, sizes.value_dim}, DType::f32),
                              ctx_.empty({1, sizes.taps, sizes.channels()}, DType::f32)};
    const Tensor qkv = on_device(qkvz).slice_cols(0, sizes.channels());
    return rounded(ctx_.download(ops::delta_net(ctx_, qkv, on_device(x), weights, one_run(), state)));
  }

  Tensor gate(const Tensor& x, const Tensor& gates) const {
    const int64_t width = step_.gain ? step_.gain.size() : x.cols();
    const Tensor inverse = tabulate(ctx_, x.rows(), x.cols() / width, [&](int64_t row, int64_t head) {
      return inverse_rms(x.row<float>(row) + head * width, width, step_.eps);
    });
    return tabulate(ctx_, x.rows(), x.cols(), [&](int64_t row, int64_t col) {
      const float value = x.row<float>(row)[col];
      const float z = gates.row<float>(row)[step_.index + col];
      if (!step_.gain) return sigmoid_gate(value, z, round_);
      return normalize_gated(value, inverse.row<float>(row)[col / width], step_.gain.data<float>()[col % width], z,
                             round_);
    });
  }

  Tensor linear(const Tensor& x, float nudge) const {
    int64_t outputs = 0;
    for (const LinearWeights& part : step_.parts) outputs += part.matrix.rows;
    Tensor y = Tensor::empty({x.rows(), outputs}, DType::f32);
    int64_t first = 0;
    for (const LinearWeights& part : misread(mistake_, step_.parts, ctx_.threads())) {
      const Tensor columns = y.slice_cols(first, first + part.matrix.rows);
      const QuantMatrix matrix = decoded(part).to(ctx_.device());
      for (int64_t begin = 0; const int64_t end : graph_.call_ends) {
        const int64_t last = end == graph_.rows() ? x.rows() : end;  // AdaLN's input has a row for each timestep
        multiply(part, matrix, x.slice_rows(begin, last), columns.slice_rows(begin, last), nudge);
        begin = last;
      }
      first += part.matrix.rows;
    }
    y = rounded(y);
    if (mistake_ == halves_swapped) return swap_halves(y);
    const bool is_order = mistake_ == qkv_read_as_banded || mistake_ == qkv_read_as_interleaved;
    return is_order ? misorder_heads(mistake_, y, graph_.head_dim) : y;
  }

  Tensor swiglu(const Tensor& x) const {
    Tensor out = Tensor::empty({x.rows(), x.cols() / 2}, DType::f32);
    ctx_.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
      copy(activate(mistake_, x.slice_rows(row, row + 1), round_.dtype), out.slice_rows(row, row + 1));
    });
    return out;
  }

 private:
  Tensor on_device(const Tensor& x) const { return x.to(ctx_.device()); }

  TokenPositions one_run() const { return models::consecutive_positions(0, graph_.rows(), ctx_.device()); }

  Tensor rounded(const Tensor& x) const { return x.to(round_.dtype).to(DType::f32); }

  const float* adaln_vector(const Tensor& adaln, int64_t row, int64_t width) const {
    constexpr int64_t kVectors = 6;
    return adaln.data<float>() + (graph_.adaln_rows[row] * kVectors + step_.index) * width;
  }

  void transform_head(float* head, int64_t row) const {
    if (step_.gain) {
      const float inverse = inverse_rms(head, graph_.head_dim, step_.eps);
      for (int64_t d = 0; d < graph_.head_dim; ++d)
        head[d] = normalize(head[d], inverse, round_(step_.gain.data<float>()[d]), round_);
    }
    const int64_t pairs = mistake_ == rope_dropped ? 0 : graph_.rotation.cols() / 2;
    const auto* turns = graph_.rotation.row<float>(row);
    for (int64_t j = 0; j < pairs; ++j) {
      const float cosine = round_(turns[2 * j]);
      const float sine = round_(mistake_ == rope_reversed ? -turns[2 * j + 1] : turns[2 * j + 1]);
      float& first = head[mistake_ == rope_on_neighbours ? 2 * j : j];
      float& second = head[mistake_ == rope_on_neighbours ? 2 * j + 1 : j + pairs];
      const float a = first;
      first = round_(round_(a * cosine) - round_(second * sine));
      second = round_(round_(second * cosine) + round_(a * sine));
    }
  }

  /// The weights as the runtime multiplies by them.
  QuantMatrix decoded(const LinearWeights& part) const {
    const QuantMatrix& matrix = part.matrix;
    if (arithmetic_.rounding == Rounding::none || matrix.rotation_group != 0 ||
        recipe_of(part, arithmetic_.numbers, mistake_) != Recipe::wide) {
      return matrix;
    }
    if (arithmetic_.rounding == Rounding::diffusers || matrix.format != Format::nvfp4)
      return QuantMatrix::dense(matrix.dequantize(ctx_.threads()).to(DType::bf16));
    const Fp4Rows rows = matrix.unpack(ctx_.threads());
    const Tensor weights = tabulate(ctx_, matrix.rows, matrix.cols, [&](int64_t row, int64_t col) {
      const float scale = decode_e4m3(rows.block_scales.row<uint8_t>(row)[col / kNvfp4Block]);
      const float code = decode_e2m1(rows.codes.row<uint8_t>(row)[col / 2] >> (col % 2 * 4));
      return code * round_(round_(rows.global_scales.data<float>()[row]) * scale);
    });
    return QuantMatrix::dense(weights.to(DType::bf16));
  }

  float global_scale(const LinearWeights& part, const Tensor& x) const {
    if (part.input_scale != 0) return part.input_scale;
    float amax = 0;
    for (int64_t row = 0; row < x.rows(); ++row)
      amax = std::accumulate(x.row<float>(row), x.row<float>(row) + x.cols(), amax, grow_amax);
    return Round{arithmetic_.rounds_global_scale ? DType::bf16 : DType::f32}(nvfp4_global_scale(amax));
  }

  /// The rows are f32. A run that rotates before it quantises to FP4 rounds to its own dtype between the two.
  Prepared prepared(Tensor rows, const InputForm& form) const {
    if (form.rotations && form.recipe == Recipe::mxfp4) {
      rows = ops::prepare(ctx_, RowSource::plain(rows), {.rotations = form.rotations}).values;
      rows = ops::cast(ctx_, ops::cast(ctx_, rows, arithmetic_.numbers.dtype), DType::f32);
      return ops::prepare(ctx_, RowSource::plain(rows), {form.recipe});
    }
    return ops::prepare(ctx_, RowSource::plain(rows), form);
  }

  Rotations rotations_of(const LinearWeights& part) const {
    Rotations packed = kernels::pack_rotations({part.rotation}, {part.matrix.rows}, ctx_.device().is_gpu());
    for (Tensor* table : kernels::tensors_of(packed)) *table = table->to(ctx_.device());
    return packed;
  }

  void multiply(const LinearWeights& part, const QuantMatrix& matrix, Tensor x, const Tensor& y, float nudge) const {
    InputForm form{recipe_of(part, arithmetic_.numbers, mistake_)};
    if (part.pre_quant_scale) {
      // The run's rounding of this product decides codes, so it cannot be left to the floor.
      const Round round = form.recipe == Recipe::wide ? round_ : Round{arithmetic_.numbers.dtype};
      x = tabulate(ctx_, x.rows(), x.cols(), [&](int64_t row, int64_t col) {
        return round(x.row<float>(row)[col] * part.pre_quant_scale.data<float>()[col]);
      });
    }
    if (form.recipe == Recipe::nvfp4) form.global_scale = global_scale(part, x) * nudge;
    if (part.rotation) form.rotations = rotations_of(part);
    const Epilogue epilogue{on_device(part.bias ? rounded(part.bias) : Tensor())};
    for (int64_t begin = 0; begin < x.rows(); begin += kLinearRows) {
      const int64_t end = std::min(begin + kLinearRows, x.rows());
      Tensor rows = upload(ctx_, x.slice_rows(begin, end));
      if (matrix.rotation_group != 0 && !shares_rotation(matrix, form.recipe))
        rows = ops::rotate_groups(ctx_, rows, matrix.rotation_group);
      const Tensor target = y.slice_rows(begin, end);
      const bool is_gpu = ctx_.device().is_gpu();
      const Tensor result = ops::linear(ctx_, prepared(rows, form), matrix, epilogue, is_gpu ? Tensor() : target);
      if (is_gpu) copy(ctx_.download(result), target);
    }
  }

  Context& ctx_;
  const Graph& graph_;
  const Step& step_;
  const Arithmetic& arithmetic_;
  Mistake mistake_;
  Round round_;
};

}  // namespace

std::string_view name_of(Rounding rounding) {
  return rounding == Rounding::comfy ? "comfy" : rounding == Rounding::diffusers ? "diffusers" : "none";
}

bool can_quantize(const LinearWeights& part, const Numbers& numbers) {
  return (!part.full_precision && is_fp4(part.matrix.format)) || recipe_of(part, numbers, none) != Recipe::wide;
}

Recipe recipe_of(const LinearWeights& part, const Numbers& numbers, Mistake mistake) {
  if (part.full_precision || mistake == wide_input) return Recipe::wide;
  const auto mistaken = [&](Recipe recipe) {
    return takes_recipe(part.matrix, recipe) ? recipe : recipe_of(part, numbers, none);
  };
  if (mistake == int8_block_input) return mistaken(Recipe::int8_block);
  if (mistake == int8_hadamard_input) return mistaken(Recipe::int8_hadamard);
  if (mistake == e4m3_input) return mistaken(Recipe::e4m3_token);
  if (mistake == fp4_input) return mistaken(part.matrix.format == Format::nvfp4 ? Recipe::nvfp4 : Recipe::mxfp4);
  Options options;
  options.precision = numbers.precision;
  options.eight_bit_recipe = numbers.recipe.value_or(Recipe::wide);
  return nn::recipe_for(options, part.matrix, part.full_precision, static_cast<bool>(part.rotation));
}

bool can_happen(Mistake mistake, const Graph& graph, const Step& step, const Numbers& numbers) {
  if (step.kind == Step::Kind::swiglu) return is_activation_mistake(mistake);
  if (step.kind == Step::Kind::band) return step.index < 2 && mistake >= rope_on_neighbours && mistake <= rope_dropped;
  if (step.kind != Step::Kind::linear) return false;
  if (mistake == halves_swapped) return step.name == "fc1";
  if (mistake == qkv_read_as_banded || mistake == qkv_read_as_interleaved)
    return step.name == "qkv" && graph.query_heads == graph.key_heads && graph.gate_heads == 0;
  return alters_weights(mistake, step.parts) || std::ranges::any_of(step.parts, [&](const LinearWeights& part) {
           return recipe_of(part, numbers, mistake) != recipe_of(part, numbers, none);
         });
}

Tensor compute(Context& ctx, const Graph& graph, const Step& step, std::vector<Tensor> inputs,
               const Arithmetic& arithmetic, Mistake mistake, float nudge) {
  const Computation how(ctx, graph, step, arithmetic, mistake);
  inputs.resize(4);  // those that a step may lack are absent
  switch (step.kind) {
    case Step::Kind::norm:
      return how.norm(inputs[0], inputs[1]);
    case Step::Kind::linear:
      return how.linear(inputs[0], nudge);
    case Step::Kind::band:
      return how.band(inputs[0]);
    case Step::Kind::attention:
      return how.attention(inputs);
    case Step::Kind::delta:
      return how.delta(inputs[0], inputs[1]);
    case Step::Kind::gate:
      return how.gate(inputs[0], inputs[1]);
    case Step::Kind::residual:
      return how.residual(inputs[0], inputs[1], inputs[2]);
    default:
      return how.swiglu(inputs[0]);
  }
}

}  // namespace halfbyte::verify
