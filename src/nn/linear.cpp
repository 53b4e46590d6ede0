#include "nn/linear.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "formats/rotate_pairs.h"
#include "kernels/rotations.h"
#include "nn/fusion.h"
#include "ops/backward.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "ops/vae.h"

namespace halfbyte::nn {
namespace {

InputForm form_of(const Options& options, const LinearWeights& layer) {
  InputForm form{recipe_for(options, layer.matrix, layer.full_precision, static_cast<bool>(layer.rotation)),
                 layer.pre_quant_scale};
  if (form.recipe == Recipe::nvfp4) form.global_scale = layer.input_scale;
  return form;
}

bool same_form(const InputForm& a, const InputForm& b) {
  if (a.recipe != b.recipe || a.global_scale != b.global_scale || !a.channel_scales != !b.channel_scales) return false;
  return !a.channel_scales || a.channel_scales.floats() == b.channel_scales.floats();
}

/// The rotations of the parts of one GEMM, and the output at which each ends.
struct RotationList {
  std::vector<PairRotation> rotations;
  std::vector<int64_t> ends;

  /// False, with nothing changed, if a part with this rotation cannot follow the `rows` outputs so far.
  bool add(const LinearWeights& part, int64_t rows) {
    const PairRotation& next = part.rotation;
    if (rotations.empty() || !same_rotation(rotations.back(), next)) {
      const bool may_follow =
          rotations.empty() || (next && rotations.back() && next.rounds() == rotations.back().rounds() &&
                                rows % kTileRows == 0 && rotations.size() < Partitions::kMost);
      if (!may_follow) return false;
      rotations.push_back(next);
      ends.push_back(0);
    }
    ends.back() = rows + part.matrix.rows;
    return true;
  }
};

Tensor join_biases(const LinearWeights* begin, const LinearWeights* end) {
  if (std::none_of(begin, end, [](const LinearWeights& part) { return static_cast<bool>(part.bias); })) return {};
  std::vector<Tensor> biases;
  for (const LinearWeights* part = begin; part != end; ++part) {
    biases.push_back(part->bias ? part->bias : Tensor::zeros({part->matrix.rows}, DType::f32));
  }
  return join_rows(biases);
}

}  // namespace

Recipe nearest_recipe(const QuantMatrix& w, Recipe wanted) {
  if (wanted == Recipe::int8_block && shares_rotation(w, Recipe::int8_hadamard)) return Recipe::int8_hadamard;
  return takes_recipe(w, wanted) ? wanted : Recipe::wide;
}

Recipe recipe_for(const Options& options, const QuantMatrix& w, bool full_precision, bool has_rotation) {
  if (full_precision || options.precision == Precision::w4a16) return Recipe::wide;
  if (options.precision == Precision::w4a4)
    return nearest_recipe(w, w.format == Format::nvfp4 ? Recipe::nvfp4 : Recipe::mxfp4);
  return nearest_recipe(w, has_rotation ? Recipe::e4m3_token : options.eight_bit_recipe);
}

Linear::Linear(Context& ctx, const std::vector<LinearWeights>& parts) {
  HB_ASSERT(!parts.empty());
  const LinearWeights* last = parts.data() + parts.size();
  for (const LinearWeights* begin = parts.data(); begin != last;) {
    require(begin->matrix.cols == parts[0].matrix.cols, "layers with ", parts[0].matrix.cols, " and ",
            begin->matrix.cols, " inputs cannot read the same rows");
    InputForm form = form_of(ctx.options(), *begin);
    RotationList list;
    list.add(*begin, 0);
    std::vector<RowRange> ranges;
    const LinearWeights* end = begin;
    do {
      ranges.push_back({&end->matrix, 0, end->matrix.rows});
      outputs_ += end->matrix.rows;
      ++end;
    } while (end != last && can_join(begin->matrix, end->matrix) && same_form(form, form_of(ctx.options(), *end)) &&
             list.add(*end, list.ends.back()));
    if (begin->rotation) form.rotations = kernels::pack_rotations(list.rotations, list.ends, ctx.device().is_gpu());
    groups_.push_back(
        {ranges.size() == 1 ? begin->matrix : gather_rows(ranges, ctx.threads()), form, join_biases(begin, end)});
    begin = end;
  }
}

std::vector<Recipe> Linear::recipes() const {
  std::vector<Recipe> found;
  for (const Group& group : groups_) {
    if (std::find(found.begin(), found.end(), group.form.recipe) == found.end()) found.push_back(group.form.recipe);
  }
  return found;
}

int64_t Linear::distinct_rotations() const {
  int64_t count = 0;
  for (const Group& group : groups_) count += group.form.rotations ? group.form.rotations.partitions.count : 0;
  return count;
}

Linear Linear::with_recipe(Recipe recipe) const {
  Linear changed = *this;
  for (Group& group : changed.groups_) {
    if (group.form.recipe != Recipe::wide) group.form.recipe = nearest_recipe(group.matrix, recipe);
  }
  return changed;
}

Linear Linear::watched(std::function<void(const Tensor&)> watch) const {
  Linear changed = *this;
  changed.watch_ = std::move(watch);
  return changed;
}

void Linear::set_lora(const Lora& lora) {
  HB_ASSERT(!lora.up || (lora.down.cols == inputs() && lora.up.rows() == outputs_ && lora.up.cols() == lora.down.rows));
  lora_ = lora;
}

std::vector<Tensor*> Linear::tensors() {
  std::vector<Tensor*> present;
  for (Group& group : groups_) {
    for (Tensor* tensor : group.matrix.tensors()) present.push_back(tensor);
    for (Tensor* table : kernels::tensors_of(group.form.rotations)) present.push_back(table);
    if (group.form.channel_scales) present.push_back(&group.form.channel_scales);
    if (group.bias) present.push_back(&group.bias);
  }
  return present;
}

int64_t Linear::bytes() const {
  Linear handles = *this;
  int64_t total = 0;
  for (const Tensor* tensor : handles.tensors()) total += tensor->bytes();
  return total;
}

void Linear::move_to(Device device) {
  for (Tensor* tensor : tensors()) *tensor = tensor->to(device);
}

bool Linear::reads_rows_as_they_are() const {
  if (!is_one_gemm()) return false;
  const InputForm& form = groups_[0].form;
  return form.recipe == Recipe::wide && !form.channel_scales && !form.rotations;
}

const QuantMatrix* Linear::bare_matrix() const {
  return reads_rows_as_they_are() && !has_lora() && !groups_[0].bias ? &groups_[0].matrix : nullptr;
}

LayerOutput Linear::try_one_launch(Context& ctx, const RowSource& x, Epilogue epilogue, const Tensor& out,
                                   bool keeps_input) const {
  if (!ctx.device().is_gpu() || !reads_rows_as_they_are()) return {};
  const QuantMatrix& w = groups_[0].matrix;
  const DType dtype = x.x.dtype();
  const bool is_plain = x.kind == RowSource::Kind::plain;
  const auto takes_strips = [&](const QuantMatrix& matrix, const Epilogue& after) {
    const LinearPlan plan = ops::plan_linear(ctx, {Recipe::wide, dtype, x.rows(), x.cols()}, matrix, after);
    return plan.kernel == GemmKernel::strips && plan.fuses_epilogue;
  };
  epilogue.bias = groups_[0].bias;
  if (!takes_strips(w, epilogue) || (has_lora() && !takes_strips(lora_.down, {})) ||
      (!is_plain && !take_fusion(ctx, x.kind, has_lora())) ||
      (epilogue.swiglu && !take_fusion(ctx, RowSource::Kind::swiglu, has_lora())))
    return {};
  const Tensor y = out ? out : ctx.empty({x.rows(), epilogue.swiglu ? w.rows / 2 : w.rows}, dtype);
  const Tensor kept = (keeps_input || has_lora()) && !is_plain ? ctx.empty({x.rows(), x.cols()}, dtype) : Tensor();
  const Tensor rows = is_plain ? x.x : kept;
  if (!has_lora()) return ops::try_linear_from(ctx, {x, w, epilogue, y, kept}) ? LayerOutput{y, rows} : LayerOutput{};
  epilogue.lora_input = ctx.empty({x.rows(), lora_.down.rows}, dtype);
  epilogue.lora_weight = lora_.up;
  const bool is_done = ops::try_linear_from(ctx, {x, lora_.down, {}, epilogue.lora_input, kept}) &&
                       ops::try_linear_from(ctx, {RowSource::plain(rows), w, epilogue, y, {}});
  return is_done ? LayerOutput{y, rows} : LayerOutput{};
}

Tensor Linear::operator()(Context& ctx, const RowSource& x, const Tensor& out) const {
  if (Tensor y = try_one_launch(ctx, x, {}, out).y) return y;
  if (!is_one_gemm()) return run_groups(ctx, ops::materialize(ctx, x), out);
  const Call call = begin_gemm(ctx, x);
  return ops::linear(ctx, call.x, groups_[0].matrix, call.epilogue, out);
}

LayerOutput Linear::keeping_input(Context& ctx, const RowSource& x, const Tensor& out) const {
  if (LayerOutput both = try_one_launch(ctx, x, {}, out, /*keeps_input=*/true); both.y) return both;
  if (!is_one_gemm()) {
    const Tensor rows = ops::materialize(ctx, x);
    return {run_groups(ctx, rows, out), rows};
  }
  const Call call = begin_gemm(ctx, x, /*keeps_input=*/true);
  return {ops::linear(ctx, call.x, groups_[0].matrix, call.epilogue, out), call.x.source};
}

std::array<Tensor, 2> Linear::beside(Context& ctx, const Linear& other, const RowSource& x) const {
  // Scales and rotations are on the device by now, where they cannot be compared.
  const auto only_rounds = [](const Linear& layer) {
    return layer.is_one_gemm() && !layer.groups_[0].form.channel_scales && !layer.groups_[0].form.rotations;
  };
  if (!only_rounds(*this) || !only_rounds(other) || !same_form(groups_[0].form, other.groups_[0].form)) {
    const LayerOutput first = keeping_input(ctx, x);
    return {first.y, other(ctx, RowSource::plain(first.input))};
  }
  const Linear& leader = other.has_lora() ? other : *this;
  InputForm form = leader.gemm_form(leader.groups_[0]);
  form.rates_rows = watch_ || other.watch_;
  const Prepared shared = leader.prepare_for(ctx, leader.groups_[0], x, form);
  (other.has_lora() ? *this : other).show_watch(shared);
  return {ops::linear(ctx, shared, groups_[0].matrix, begin_epilogue(ctx, shared)),
          ops::linear(ctx, shared, other.groups_[0].matrix, other.begin_epilogue(ctx, shared))};
}

Tensor Linear::add_to(Context& ctx, const Residual& residual, const RowSource& x, const Tensor& out) const {
  if (Tensor y = try_one_launch(ctx, x, {.residual = residual}, out).y) return y;
  if (!is_one_gemm()) return ops::add_residual(ctx, residual, (*this)(ctx, x), out);
  Call call = begin_gemm(ctx, x);
  call.epilogue.residual = residual;
  return ops::linear(ctx, call.x, groups_[0].matrix, call.epilogue, out);
}

RowSource Linear::swiglu(Context& ctx, const RowSource& x) const {
  if (const Tensor y = try_one_launch(ctx, x, {.swiglu = true}, {}).y) return RowSource::plain(y);
  if (!is_one_gemm()) return RowSource::swiglu((*this)(ctx, x));
  Call call = begin_gemm(ctx, x);
  call.epilogue.swiglu = true;
  call.epilogue.swiglu = ops::plan_linear(ctx, call.x, groups_[0].matrix, call.epilogue).fuses_epilogue &&
                         take_fusion(ctx, RowSource::Kind::swiglu, has_lora());
  const Tensor y = ops::linear(ctx, call.x, groups_[0].matrix, call.epilogue);
  return call.epilogue.swiglu ? RowSource::plain(y) : RowSource::swiglu(y);
}

Tensor Linear::convolve_f16(Context& ctx, const Tensor& x, const Window& window, const Tensor& base) const {
  HB_ASSERT(is_one_gemm() && !has_lora());
  return ops::convolve_f16(ctx, x, groups_[0].matrix, window, {.bias = groups_[0].bias, .residual = {base}});
}

Prepared Linear::prepare(Context& ctx, const RowSource& x) const {
  return prepare_for(ctx, groups_.at(0), x, groups_[0].form);
}

InputForm Linear::gemm_form(const Group& group, bool keeps_input) const {
  InputForm form = group.form;
  form.keep_source = keeps_input || has_lora();
  form.any_order = !has_lora();
  form.rates_rows = static_cast<bool>(watch_);
  return form;
}

Prepared Linear::prepare_for(Context& ctx, const Group& group, const RowSource& x, const InputForm& form) const {
  if (group.rotates_apart()) {
    // The stored weight is W H and H is its own inverse, so rotating the input undoes it.
    const Tensor scaled = ops::prepare(ctx, x, {Recipe::wide, form.channel_scales}).values;
    return ops::prepare(ctx, RowSource::plain(ops::rotate_groups(ctx, scaled, group.matrix.rotation_group)));
  }
  const bool is_two_steps = x.kind != RowSource::Kind::plain && (form.recipe != Recipe::wide || form.rotations);
  const bool is_apart = is_two_steps && !take_fusion(ctx, x.kind, has_lora());
  Prepared prepared = ops::prepare(ctx, is_apart ? RowSource::plain(ops::materialize(ctx, x)) : x, form);
  show_watch(prepared);
  return prepared;
}

void Linear::show_watch(const Prepared& x) const {
  if (watch_ && x.coarseness) watch_(x.coarseness);
}

Epilogue Linear::begin_epilogue(Context& ctx, const Prepared& x) const {
  if (!has_lora()) return {groups_[0].bias};
  return {groups_[0].bias, ops::linear(ctx, ops::prepare(ctx, RowSource::plain(x.source)), lora_.down), lora_.up};
}

Linear::Call Linear::begin_gemm(Context& ctx, const RowSource& x, bool keeps_input) const {
  Call call{prepare_for(ctx, groups_[0], x, gemm_form(groups_[0], keeps_input)), {}};
  call.epilogue = begin_epilogue(ctx, call.x);
  if (!keeps_input) call.x.source = {};
  return call;
}

Tensor Linear::run_groups(Context& ctx, const Tensor& x, Tensor out) const {
  if (!out) out = ctx.empty({x.rows(), outputs_}, x.dtype());
  const RowSource rows = RowSource::plain(x);
  const Tensor lora_input = has_lora() ? ops::linear(ctx, ops::prepare(ctx, rows), lora_.down) : Tensor();
  int64_t begin = 0;
  for (const Group& group : groups_) {
    const int64_t end = begin + group.matrix.rows;
    const Epilogue epilogue{group.bias, lora_input, has_lora() ? lora_.up.slice_rows(begin, end) : Tensor()};
    ops::linear(ctx, prepare_for(ctx, group, rows, gemm_form(group)), group.matrix, epilogue,
                out.slice_cols(begin, end));
    begin = end;
  }
  for (const Kronecker& term : lora_.kroneckers) add_kronecker(ctx, term, x, out);
  return out;
}

Epilogue Linear::lora_backward(Context& ctx, const Tensor& dy, const RowSource& x, const LoraGradient& gradient) const {
  if (!has_lora()) return {};
  QuantMatrix up = ops::transposed(ctx, lora_.up);
  up.global_scales = lora_.down.global_scales;
  const Tensor d_narrow = ops::linear(ctx, ops::prepare(ctx, RowSource::plain(dy)), up);
  if (gradient.down) {
    const Prepared rows = ops::prepare(ctx, x);
    ops::add_outer_products(ctx, d_narrow, rows.values, gradient.down);
    ops::add_outer_products(ctx, dy, ops::linear(ctx, rows, lora_.down), gradient.up);
  }
  return {.lora_input = d_narrow, .lora_weight = ops::transposed(ctx, lora_.down.codes).codes};
}

Tensor Linear::backward(Context& ctx, const Tensor& dy, const RowSource& x, const LoraGradient& gradient) const {
  require(lora_.kroneckers.empty(), "layers with a LoKr cannot be trained");
  Epilogue lora = lora_backward(ctx, dy, x, gradient);
  Tensor dx;
  int64_t begin = 0;
  for (const Group& group : groups_) {
    require(!group.form.rotations, "layers with ParoQuant's rotations cannot be trained");
    const Tensor part = dy.slice_cols(begin, begin + group.matrix.rows);
    begin += group.matrix.rows;
    if (group.matrix.rotation_group == 0 && !group.form.channel_scales) {
      lora.residual = {dx};
      dx = ops::linear_backward(ctx, part, group.matrix, std::exchange(lora, {}), dx);
      continue;
    }
    Tensor share = ops::linear_backward(ctx, part, group.matrix);
    if (group.matrix.rotation_group != 0) share = ops::rotate_groups(ctx, share, group.matrix.rotation_group);
    share = ops::prepare(ctx, RowSource::plain(share), {Recipe::wide, group.form.channel_scales}).values;
    dx = dx ? ops::add_residual(ctx, {dx}, share, dx) : share;
  }
  if (!lora.lora_input) return dx;
  const Prepared narrow = ops::prepare(ctx, RowSource::plain(lora.lora_input));
  return ops::linear(ctx, narrow, ops::transposed(ctx, lora_.down.codes), {.residual = {dx}}, dx);
}

}  // namespace halfbyte::nn
