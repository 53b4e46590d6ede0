#include "nn/expert_linear.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "nn/linear.h"
#include "ops/experts.h"
#include "ops/prepare.h"

namespace halfbyte::nn {
namespace {

InputForm form_of(const Options& options, const ExpertSource& source) {
  const Recipe recipe = recipe_for(options, {.format = source.format}, source.full_precision);
  // The grouped GEMM takes quantised inputs only with FP4 weights, and lacks int8-hadamard.
  if (!is_fp4(source.format) || recipe == Recipe::int8_hadamard) return {};
  return {.recipe = recipe, .global_scale = recipe == Recipe::nvfp4 ? source.input_scale : 0};
}

}  // namespace

ExpertLinear::ExpertLinear(Context& ctx, ExpertSource source, std::shared_ptr<ExpertCache> cache)
    : source_(std::move(source)),
      form_(form_of(ctx.options(), source_)),
      matrices_{source_.parts, source_.rows, source_.cols, source_.format},
      cache_(std::move(cache)) {
  matrices_.matrices.resize(static_cast<size_t>(source_.experts * source_.parts));
  if (cache_) {
    HB_ASSERT(cache_->slots() >= source_.parts);
    first_key_ = cache_->take_keys(std::ssize(matrices_.matrices));
  } else {
    read_all(ctx);
  }
  if (source_.biases) matrices_.biases = source_.biases.to(ctx.device());
  bytes_ += source_.biases ? source_.biases.bytes() : 0;
  ops::publish(ctx, matrices_);
  ctx.synchronize();
}

void ExpertLinear::read_all(Context& ctx) {
  const int64_t count = std::ssize(matrices_.matrices);
  if (ctx.device().is_gpu())
    home_ = std::make_unique<ExpertCache>(ctx, count, ExpertCache::slot_bytes_for(source_.matrix_bytes));
  for (int64_t index = 0; index < count; ++index) {
    const auto read = [&] { return source_.read(ctx, index / source_.parts, index % source_.parts); };
    matrices_.matrices[index] = home_ ? home_->fetch(ctx, index, read) : read();
    bytes_ += matrices_.matrices[index].bytes();
  }
}

Dispatch ExpertLinear::dispatch(Context& ctx, const Routing& routing) const {
  Dispatch dispatch{ops::group_by_expert(ctx, routing, source_.experts), routing.experts, {}};
  if (!cache_) return dispatch;
  const Tensor chosen = ctx.download(routing.experts);
  std::vector<int32_t>& needed = dispatch.needed;
  needed.assign(chosen.data<int32_t>(), chosen.data<int32_t>() + chosen.size());
  std::ranges::sort(needed);
  needed.erase(std::unique(needed.begin(), needed.end()), needed.end());
  return dispatch;
}

Tensor ExpertLinear::operator()(Context& ctx, const Tensor& x, const Dispatch& dispatch) const {
  if (form_.recipe == Recipe::wide && !source_.full_precision && ctx.options().precision != Precision::w4a16)
    ctx.note_use("experts_in_w4a16");
  const Prepared prepared = ops::prepare(ctx, RowSource::plain(x), form_);
  Tensor out = ctx.empty({dispatch.groups.pairs.size(), source_.parts * source_.rows}, x.dtype());
  if (cache_) {
    stream(ctx, prepared, dispatch, out);
  } else {
    ops::expert_gemm(ctx, {prepared, dispatch.groups, matrices_, out});
  }
  return out;
}

void ExpertLinear::stream(Context& ctx, const Prepared& x, const Dispatch& dispatch, const Tensor& out) const {
  ctx.note_use("streamed_experts");
  const int64_t parts = source_.parts;
  // Those that are held go first, before the others can push them out.
  std::vector<int32_t> needed = dispatch.needed;
  std::ranges::stable_partition(needed, [&](int32_t expert) { return cache_->holds(first_key_ + expert * parts); });
  const auto at_once = static_cast<size_t>(cache_->slots() / parts);
  for (size_t first = 0; first < needed.size(); first += at_once) {
    ExpertMatrices present = matrices_;
    for (const int32_t expert : std::span(needed).subspan(first, std::min(at_once, needed.size() - first))) {
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t index = expert * parts + part;
        present.matrices[index] =
            cache_->fetch(ctx, first_key_ + index, [&] { return source_.read(ctx, expert, part); });
      }
    }
    ops::publish(ctx, present);
    ops::expert_gemm(ctx, {x, dispatch.groups, present, out});
  }
}

}  // namespace halfbyte::nn
