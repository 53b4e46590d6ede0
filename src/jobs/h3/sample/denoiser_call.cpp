#include "jobs/h3/sample/denoiser_call.h"

#include <algorithm>
#include <utility>

#include "core/arena.h"
#include "core/error.h"
#include "kernels/borrowed_stream.h"
#include "ops/elementwise.h"

namespace halfbyte::jobs {
namespace {

gpu::Stream borrowed(const Context& ctx, DenoiserCall::CallerStream stream) {
  if (!stream || !ctx.device().is_gpu()) return {};
  gpu::Stream caller = kernels::borrow_stream(*stream);
  require(!kernels::is_recording(caller), "an H3 model call cannot be captured in a graph, as its guard reads results");
  return caller;
}

/// Calls `work`, which queues on `inner`, as if it queued on `outer`. If either is absent, nothing needs ordering.
void in_order(const gpu::Stream& outer, const gpu::Stream& inner, const std::function<void()>& work) {
  if (!outer || !inner) return work();
  gpu::wait(inner, gpu::record(outer));
  try {
    work();
  } catch (...) {
    gpu::wait(outer, gpu::record(inner));  // the operands may be freed next
    throw;
  }
  gpu::wait(outer, gpu::record(inner));
}

}  // namespace

DenoiserCall::DenoiserCall(ResidentDenoiser& resident, SampleRequest request, const Tensor& position_ids,
                           const Segments& segments, const std::array<int64_t, 3>& latent_shape,
                           const std::optional<std::vector<Tensor>>& conditions, CallerStream stream)
    : resident_(resident),
      adapters_(resident.model().adapters()),
      results_(std::make_shared<Arena>(resident.ctx().device())) {
  resident.select_device();
  if (const gpu::Stream caller = borrowed(resident.ctx(), stream)) gpu::synchronize(caller);
  const Tensor positions = host_floats(position_ids, "position_ids");
  const auto [frames, height, width] = latent_shape;
  require(std::ranges::min(latent_shape) > 0 && std::ranges::max(latent_shape) < 1 << 20 && height % h3::kPatch == 0 &&
              width % h3::kPatch == 0,
          "latent_shape is ", Shape{frames, height, width}, ", but must be frames with an even height and width");
  h3::LatentSize target{frames, height, width};
  std::vector<h3::Segment> runs;
  for (const auto& [begin, end, role] : segments) {
    runs.push_back({h3::parse_role(role), begin, end});
    if (runs.back().role == h3::Role::audio) target.audio_steps = end / 2 - begin / 2;
  }
  const h3::Prompt prompt = make_prompt(request.text, request.text_tags, {}, resident.model().config());
  text_ = prompt.text;
  h3::Conditioning conditioning{
      .packing = {runs, prompt.text_tags, positions, target}, .text = text_, .calls_hold_conditions = !conditions};
  for (const Tensor& rows : conditions.value_or(std::vector<Tensor>()))
    conditioning.conditions.push_back(host_floats(rows, "a condition"));
  request.sampler = runtime::Sampler::euler;  // the caller has its own, whichever the model's folder names
  sampling_ = resolve_sampling(resident, request, positions.rows());

  // The denoiser's tensors are allocated before the workspace, so that other calls and runs can share that whole.
  const MemoryPlan whole = plan(conditioning.packing);
  MemoryPlan weights = whole;
  weights.work_bytes = 0;
  reserve(weights);
  denoiser_ = std::make_unique<h3::Denoiser>(resident.model(), std::move(conditioning),
                                             h3::DenoiserOptions{sampling_.attention, sampling_.sparse});
  reserve(whole);
  guard_ = std::make_unique<Audit>(runs, resident.may_change_recipes(), /*audits=*/false);
}

MemoryPlan DenoiserCall::plan(const h3::Packing& packing) const {
  MemoryPlan plan = plan_run(resident_, packing, text_, sampling_);
  plan.resident_blocks = std::min(plan.resident_blocks, resident_.most_resident_blocks());
  return plan;
}

void DenoiserCall::reserve(const MemoryPlan& plan) {
  resident_.set_call_work_bytes(0);
  apply_plan(resident_.model(), plan);
  work_bytes_ = plan.work_bytes;
  resident_.set_call_work_bytes(work_bytes_);
}

void DenoiserCall::begin() {
  require(resident_.model().adapters() == adapters_,
          "the LoRAs have changed since this call was set up; set it up again");
  resident_.select_device();
  if (resident_.call_work_bytes() < work_bytes_) reserve(plan(denoiser_->packing()));
}

void DenoiserCall::prepare(const std::vector<double>& sigmas, const std::vector<float>& timesteps) {
  begin();
  std::vector<runtime::Sigmas> coming;
  coming.reserve(sigmas.size());
  for (const double sigma : sigmas) coming.push_back(runtime::sigmas_at(sigma, sampling_.shifts));
  denoiser_->prepare(coming, timesteps);
}

h3::CallExtras DenoiserCall::extras_of(const Step& step, const gpu::Stream& caller) {
  Context& ctx = resident_.ctx();
  const int64_t blocks = resident_.model().config().blocks;
  const Shape shape{denoiser_->packing().rows(), resident_.model().config().hidden};
  for (const auto& [index, rows] : step.additions) {
    require(index >= 0 && index < blocks, "there is an addition for block ", index, ", but the last is ", blocks - 1);
    require(rows.shape() == shape, "the addition for block ", index, " is ", rows.shape(), ", but its output is ",
            shape);
  }
  h3::CallExtras extras;
  extras.wrap_block = [&](int64_t index, const Tensor& hidden, const std::function<void()>& run) {
    const auto for_caller = [&] { in_order(caller, ctx.stream(), run); };
    step.wrap_block ? in_order(ctx.stream(), caller, [&] { step.wrap_block(index, hidden, for_caller); }) : run();
    if (const auto found = step.additions.find(index); found != step.additions.end())
      ops::add_residual(ctx, {hidden}, resident_.to_device(found->second, hidden.dtype(), "an addition"), hidden);
  };
  if (step.on_block) extras.poll = [&step, blocks, done = int64_t{0}]() mutable { step.on_block(++done, blocks); };
  if (step.block_adaln || step.final_adaln) {
    const Tensor all = resident_.to_device(step.block_adaln, ctx.dtype(), "the blocks' AdaLN table");
    require(all.is_contiguous() && all.rows() % blocks == 0, "the blocks' AdaLN table is ", all.shape(),
            ", but must be contiguous, with as many rows for each of ", blocks, " blocks");
    extras.adaln = {all.reshape({blocks, all.rows() / blocks, all.cols()}),
                    resident_.to_device(step.final_adaln, DType::f32, "the final AdaLN table")};
  }
  return extras;
}

Tensor DenoiserCall::hand_over(const Tensor& result, Device device) {
  if (!device.is_gpu()) return resident_.ctx().download(result);
  const std::shared_ptr<void> memory = results_->take(result.bytes());
  Tensor own = Tensor::wrap(memory.get(), result.shape(), result.dtype(), device, memory);
  resident_.ctx().copy(result, own);
  return own;
}

std::pair<Tensor, Tensor> DenoiserCall::operator()(const Tensor& video, const Tensor& audio, const Step& step) {
  begin();
  require(step.next_sigma || resident_.model().bank_heads() == 0,
          "a PDD LoRA blends its heads over a step: give next_sigma");
  const gpu::Stream caller = borrowed(resident_.ctx(), step.stream);
  const Tensor& timesteps = step.timesteps;
  if (caller && timesteps.device().is_gpu()) gpu::synchronize(caller);
  const std::vector<float> row_timesteps =
      timesteps ? host_floats(timesteps, "timesteps").floats() : std::vector<float>();
  require(timesteps.rank() == 0 || !row_timesteps.empty(), "timesteps is empty, but needs a value for each token");
  const models::DiffusionCall call{.sigmas = runtime::sigmas_at(step.sigma, sampling_.shifts),
                                   .next = runtime::sigmas_at(step.next_sigma.value_or(0), sampling_.shifts),
                                   .shifts = sampling_.shifts,
                                   .step = step.index,
                                   .row_timesteps = row_timesteps};
  std::pair<Tensor, Tensor> results;
  in_order(caller, resident_.ctx().stream(), [&] {
    const models::LatentRows noisy{resident_.to_device(video, DType::f32, "video"),
                                   resident_.to_device(audio, DType::f32, "audio")};
    const models::LatentRows velocity = denoiser_->velocity(noisy, call, nn::Probe(*guard_), extras_of(step, caller));
    results = {hand_over(velocity.video, video.device()), hand_over(velocity.audio, video.device())};
  });
  return results;
}

Json DenoiserCall::report() const {
  Json::Array guarded;
  for (const GuardedStage& stage : guard_->guarded()) guarded.push_back(stage.to_json());
  return Json::Object{{"rows", denoiser_->packing().rows()},
                      {"attention", name_of(sampling_.attention)},
                      {"sparse", h3::sparse_name(sampling_.sparse.method)},
                      {"resident_blocks", resident_.model().resident_blocks().value_or(0)},
                      {"notes", Json::Array(sampling_.notes.begin(), sampling_.notes.end())},
                      {"guarded", guarded}};
}

}  // namespace halfbyte::jobs
