#include "models/h3/adapter_settings.h"

#include <algorithm>
#include <functional>

#include "core/error.h"
#include "io/lora_settings.h"

namespace halfbyte::models::h3 {
namespace {

using Keys = std::initializer_list<std::string_view>;

/// Writers fill the keys that they have no value for with "None" or "".
std::optional<io::LoraSetting> find(const io::LoraSettings& settings, Keys keys) {
  for (const io::LoraSetting& setting : settings.find_all(keys)) {
    if (setting.is_set() || setting.as_number()) return setting;
  }
  return {};
}

std::vector<double> read_levels(const io::LoraSettings& settings) {
  const auto schedule = find(settings, {"base_schedule", "dmd_denoising_steps"});
  if (!schedule) return {};
  std::vector<double> levels = schedule->numbers();
  const double top = schedule->key == "base_schedule" ? 1 : 1000;
  if (levels.back() == 0) levels.pop_back();
  if (levels.empty() || levels.front() > top || levels.back() <= 0 ||
      std::ranges::adjacent_find(levels, std::less_equal()) != levels.end())
    schedule->refuse(cat("but noise levels must fall from at most ", top, " towards 0"));
  for (double& level : levels) level /= top;
  return levels;
}

std::optional<double> read_shift(const io::LoraSettings& settings, Keys keys) {
  const auto shift = find(settings, keys);
  if (!shift) return {};
  if (shift->number() <= 0) shift->refuse("but a shift must be positive");
  return shift->number();
}

/// PDD's `pdd_num_steps` counts heads, of which each step blends `pdd_block_size`.
std::optional<int64_t> read_bank_steps(const io::LoraSettings& settings, int64_t heads) {
  if (const auto grid = find(settings, {"sglang_pdd_config", "pdd_sigmas"}))
    grid->refuse("but only banks whose heads divide the noise levels evenly can run");
  if (const auto count = find(settings, {"pdd_num_steps"}); count && count->count() != heads)
    count->refuse(heads == 0 ? "but no bank of output heads" : cat("but banks of ", heads, " heads"));
  const auto block = find(settings, {"pdd_block_size"});
  if (!block) return {};
  if (heads == 0 || heads % block->count() != 0) block->refuse(cat("but banks of ", heads, " heads"));
  return heads / block->count();
}

std::optional<double> read_sparsity(const io::LoraSettings& settings) {
  if (const auto tile = find(settings, {"vsa_tile_size"}); tile && tile->as_number() != 64)
    tile->refuse("but only tiles of 64 tokens can run");
  const auto sparsity = find(settings, {"vsa_sparsity"});
  if (!sparsity) return {};
  if (sparsity->number() < 0 || sparsity->number() >= 1) sparsity->refuse("but it must be at least 0 and under 1");
  return sparsity->number();
}

}  // namespace

DeclaredSampling declared_sampling(const io::LoraSettings& settings, int64_t heads) {
  DeclaredSampling declared{
      .levels = read_levels(settings),
      .steps = read_bank_steps(settings, heads),
      .shift_video = read_shift(settings, {"video_shift", "shift_video", "flow_shift", "video_scheduler_shift"}),
      .shift_audio = read_shift(settings, {"audio_shift", "shift_audio", "audio_flow_shift", "audio_scheduler_shift"}),
      .vsa_sparsity = read_sparsity(settings)};
  if (!declared.levels.empty()) declared.steps = std::ssize(declared.levels);
  // Some files give a range, such as "4-8", which leaves the choice to the user.
  const auto steps = find(settings, {"sampler_steps"});
  if (!declared.steps && steps && steps->as_number()) declared.steps = steps->count();
  return declared;
}

std::optional<QkvOrder> declared_qkv_order(const io::LoraSettings& settings) {
  const auto layout = find(settings, {"qkv_layout", "qkv_order"});
  if (!layout) return {};
  const std::string name = layout->text();
  if (name == "grouped" || name == "interleaved") return QkvOrder::interleaved;
  if (name != "banded" && name != "contiguous" && name != "stacked" && name != "global-qkv-slabs")
    layout->refuse("which is unknown here. Say banded or interleaved with --lora-qkv-order");
  return QkvOrder::banded;
}

bool declares_gate_first(const io::LoraSettings& settings) {
  const auto gate_first = settings.find({"swiglu_gate_first"});
  return gate_first && gate_first->boolean();
}

}  // namespace halfbyte::models::h3
