#include "jobs/h3/sample/denoiser_call.h"

#include <algorithm>
#include <utility>

#include "core/arena.h"
#include "core/error.h"

namespace halfbyte::jobs {

DenoiserCall::DenoiserCall(ResidentDenoiser& resident, const SampleRequest& request, const Tensor& position_ids,
                           const Segments& segments, const std::array<int64_t, 3>& latent_shape,
                           const std::vector<Tensor>& conditions)
    : resident_(resident), adapters_(resident.model().adapters()) {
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
  h3::Conditioning conditioning{{runs, prompt.text_tags, positions, target}, prompt.text};
  for (const Tensor& rows : conditions) conditioning.conditions.push_back(host_floats(rows, "a condition"));
  const Sampling sampling = resolve_sampling(resident, request, positions.rows());
  shifts_ = sampling.shifts;

  // The denoiser's tensors are allocated before the workspace, so that other calls and runs can share that whole.
  MemoryPlan plan = plan_run(resident, conditioning.packing, prompt.text, sampling);
  const int64_t work_bytes = std::exchange(plan.work_bytes, 0);
  apply_plan(resident.model(), plan);
  denoiser_ = std::make_unique<h3::Denoiser>(resident.model(), std::move(conditioning),
                                             h3::DenoiserOptions{sampling.attention, sampling.sparse});
  resident.ctx().synchronize();
  resident.ctx().arena().trim();
  resident.ctx().arena().reserve(work_bytes);
  guard_ = std::make_unique<Audit>(runs, resident.may_change_recipes(), /*audits=*/false);
}

void DenoiserCall::begin() const {
  require(resident_.model().adapters() == adapters_,
          "the LoRAs have changed since this call was set up; set it up again");
  resident_.select_device();
}

void DenoiserCall::prepare(const std::vector<double>& sigmas) {
  begin();
  std::vector<runtime::Sigmas> coming;
  coming.reserve(sigmas.size());
  for (const double sigma : sigmas) coming.push_back(runtime::sigmas_at(sigma, shifts_));
  denoiser_->prepare(coming);
}

std::pair<Tensor, Tensor> DenoiserCall::operator()(const Tensor& video, const Tensor& audio, double sigma,
                                                   const Tensor& timesteps, std::optional<double> next_sigma,
                                                   int64_t step) {
  begin();
  require(next_sigma || resident_.model().bank_heads() == 0,
          "a PDD LoRA blends its heads over a step: give next_sigma");
  Context& ctx = resident_.ctx();
  const std::vector<float> row_timesteps =
      timesteps ? host_floats(timesteps, "timesteps").floats() : std::vector<float>();
  require(timesteps.rank() == 0 || !row_timesteps.empty(), "timesteps is empty, but needs a value for each token");
  const models::DiffusionCall call{runtime::sigmas_at(sigma, shifts_),
                                   runtime::sigmas_at(next_sigma.value_or(0), shifts_),
                                   shifts_,
                                   step,
                                   nullptr,
                                   row_timesteps};
  const models::LatentRows noisy{resident_.to_device(video, DType::f32, "video"),
                                 resident_.to_device(audio, DType::f32, "audio")};
  const models::LatentRows velocity = denoiser_->velocity(noisy, call, nn::Probe(*guard_));
  if (video.device().is_gpu()) return {velocity.video, velocity.audio};
  return {ctx.download(velocity.video), ctx.download(velocity.audio)};
}

}  // namespace halfbyte::jobs
