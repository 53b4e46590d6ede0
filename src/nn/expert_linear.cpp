#include "nn/expert_linear.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/transfer.h"
#include "core/upload_queue.h"
#include "nn/linear.h"
#include "nn/stored_experts.h"
#include "ops/experts.h"
#include "ops/prepare.h"

namespace halfbyte::nn {
namespace {

struct Streamed {
  int64_t bytes = 0;
};

InputForm form_of(const Options& options, const ExpertSource& source) {
  const Recipe recipe = recipe_for(options, {.format = source.format}, source.full_precision);
  // The grouped GEMM takes quantised inputs only with FP4 weights, and lacks int8-hadamard.
  if (!is_fp4(source.format) || recipe == Recipe::int8_hadamard) return {};
  return {.recipe = recipe, .global_scale = recipe == Recipe::nvfp4 ? source.input_scale : 0};
}

}  // namespace

int64_t streamed_expert_bytes(Context& ctx) { return ctx.backend_state<Streamed>().bytes; }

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
  if (cache_) present_ = matrices_;
  ctx.synchronize();
}

std::vector<QuantMatrix> ExpertLinear::read(Context& ctx, const std::vector<ExpertRequest>& requests) const {
  if (source_.stored) return source_.stored->read(ctx, requests, /*again=*/cache_ != nullptr);
  std::vector<QuantMatrix> matrices;
  matrices.reserve(requests.size());
  for (auto [index, slot] : requests)
    matrices.push_back(slot.hold(ctx, source_.read(ctx, index / source_.parts, index % source_.parts)));
  return matrices;
}

void ExpertLinear::read_all(Context& ctx) {
  const int64_t count = std::ssize(matrices_.matrices);
  if (ctx.device().is_gpu() || source_.stored) {
    home_ = Tensor::empty({count, ExpertSlot::bytes_for(source_.matrix_bytes)}, DType::u8, ctx.device());
    std::vector<ExpertRequest> requests;
    for (int64_t index = 0; index < count; ++index) requests.push_back({index, ExpertSlot::in(home_, index)});
    matrices_.matrices = read(ctx, requests);
    UploadQueue::of(ctx).release();
  } else {
    for (int64_t index = 0; index < count; ++index)
      matrices_.matrices[index] = source_.read(ctx, index / source_.parts, index % source_.parts);
  }
  for (const QuantMatrix& matrix : matrices_.matrices) bytes_ += matrix.bytes();
}

ExpertCache::Use ExpertLinear::use_for(const Dispatch& dispatch) const {
  // At this mean, even routing leaves out one expert in fifty.
  constexpr int64_t kPairsOfSweep = 4;
  return dispatch.experts.size() >= kPairsOfSweep * source_.experts ? ExpertCache::Use::sweep : ExpertCache::Use::step;
}

std::vector<int64_t> ExpertLinear::fetch(Context& ctx, std::span<const int32_t> experts, ExpertCache::Use use) const {
  std::vector<int64_t> indices;
  for (const int32_t expert : experts) {
    for (int64_t part = 0; part < source_.parts; ++part) indices.push_back(expert * source_.parts + part);
  }
  cache_->fetch(first_key_, indices, use, [&](const std::vector<ExpertRequest>& requests) {
    ctx.backend_state<Streamed>().bytes += std::ssize(requests) * source_.matrix_bytes;
    return read(ctx, requests);
  });
  return indices;
}

// A sweep will need nearly every expert, so the first few keep the bus busy while the device reaches the routing.
void ExpertLinear::read_ahead(Context& ctx) const {
  const int64_t queued = (UploadQueue::kBuffers - 1) * UploadQueue::kBatchBytes / source_.matrix_bytes;
  const auto most = static_cast<size_t>(std::min(queued, cache_->slots()) / source_.parts);
  std::vector<int32_t> experts;
  for (int32_t expert = 0; expert < source_.experts && experts.size() < most; ++expert) {
    if (!cache_->holds(first_key_ + expert * source_.parts)) experts.push_back(expert);
  }
  fetch(ctx, experts, ExpertCache::Use::sweep);
}

Dispatch ExpertLinear::dispatch(Context& ctx, const Routing& routing) const {
  Dispatch dispatch{ops::group_by_expert(ctx, routing, source_.experts), routing.experts, {}};
  if (!cache_) return dispatch;
  const auto download = [&] {
    if (!ctx.device().is_gpu() || !source_.stored || use_for(dispatch) == ExpertCache::Use::step)
      return ctx.download(routing.experts);
    const Download pending(ctx, routing.experts);
    read_ahead(ctx);
    return pending.fetch();
  };
  const Tensor chosen = download();
  std::vector<uint8_t> is_chosen(static_cast<size_t>(source_.experts));
  for (const int32_t expert : std::span(chosen.data<int32_t>(), chosen.size())) is_chosen.at(expert) = 1;
  for (int32_t expert = 0; expert < source_.experts; ++expert) {
    if (is_chosen[expert] != 0) dispatch.needed.push_back(expert);
  }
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
    // Without its codes a matrix is absent. Its other tensors stay, so that assigning to them allocates nothing.
    for (QuantMatrix& matrix : present_.matrices) {
      if (matrix.codes) matrix.codes = {};
    }
    const auto experts = std::span(needed).subspan(first, std::min(at_once, needed.size() - first));
    for (const int64_t index : fetch(ctx, experts, use_for(dispatch)))
      present_.matrices[index] = cache_->at(first_key_ + index);
    ops::publish(ctx, present_);
    ops::expert_gemm(ctx, {x, dispatch.groups, present_, out});
  }
}

}  // namespace halfbyte::nn
