#include "jobs/sample/memory_plan.h"

#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "kernels/recipes.h"
#include "models/h3/denoiser.h"

namespace halfbyte::jobs {

using namespace h3;

namespace {

/// A context, the kernels' code and cuBLAS, on an H100.
constexpr int64_t kCudaBytes = 600'000'000;
/// What a GPU product may take beside one expanded weight.
constexpr int64_t kGpuProductBytes = int64_t{256} << 20;
/// Small tensors and their alignment.
constexpr int64_t kSlackBytes = int64_t{4} << 20;
/// A model call has the target video's and audio's timesteps, and one for each kind of condition.
constexpr int64_t kMostTimesteps = 4;

/// Bounds the arena. Within half a block it counts on no freed piece being used again, unless it must fit.
class WorkBound {
 public:
  WorkBound(const Model& model, const Workload& workload)
      : model_(model), config_(model.config()), options_(model.context().options()), workload_(workload) {}

  int64_t bytes() const {
    int64_t passing = std::max(making_tables(), tables_of_step() + hidden(workload_.rows) + ends());
    for (int64_t index = 0; index < config_.blocks; ++index) {
      passing =
          std::max(passing, tables_of_step() + hidden(workload_.rows) + block(block_prefix(index), workload_.rows));
    }
    if (workload_.training) passing = kept(*workload_.training) + std::max(passing, backward(*workload_.training));
    if (options_.device.is_gpu()) passing = std::max(passing, loading());
    if (workload_.refines_text) passing = std::max(passing, refining());
    return lasting() + passing + kSlackBytes;
  }

  /// What a run keeps on the host beside the arena: the AdaLN tables, the LoRAs as they were loaded, and six copies
  /// of the latents between the noise and the result.
  int64_t host_bytes() const {
    int64_t bytes = table_timesteps() * tables_of_timestep() + 6 * workload_.rows * config_.video_row_width() * 4;
    for (const ActiveAdapter& active : model_.adapters()) bytes += active.adapter->bytes();
    return bytes;
  }

 private:
  int64_t table_timesteps() const { return 2 * std::min(workload_.steps, kTableSteps) + 2; }
  int64_t tables_of_step() const { return kMostTimesteps * tables_of_timestep(); }
  int64_t tables_of_timestep() const { return config_.blocks * wide(1, config_.adaln_width()) + 8 * config_.hidden; }
  int64_t wide(int64_t rows, int64_t cols) const { return rows * cols * element_bytes(options_.dtype); }
  int64_t hidden(int64_t rows) const { return wide(rows, config_.hidden); }
  bool is_quantised(const io::LayerInfo& part) const {
    return is_fp4(part.format) && !part.full_precision && options_.precision != Precision::w4a16;
  }

  /// What preparing the layer's input takes. `is_fused` is absent when the rows exist already.
  int64_t input(const std::string& layer, int64_t rows, std::optional<bool> is_fused) const {
    const std::vector<io::LayerInfo> parts = model_.reader().infos(layer);
    const std::vector<nn::LowRank> pairs = model_.updates(layer).pairs;
    const int64_t cols = parts[0].cols;
    const bool has_block_scales =
        options_.precision == Precision::w4a8 && options_.eight_bit_recipe == Recipe::int8_block;
    const int64_t quantised = rows * (round_up(cols, kHadamardGroup) + (has_block_scales ? cols / 8 : 0) + 4);
    int64_t largest = 0;
    for (const io::LayerInfo& part : parts) {
      const bool writes_wide = is_fused && (!*is_fused || !is_quantised(part) || !pairs.empty() || parts.size() > 1);
      const int copies = int{writes_wide} + int{part.has_pre_quant_scale} + int{part.rotation_group != 0} +
                         (part.rotation_rounds > 0 ? static_cast<int>(parts.size()) : 0);
      largest = std::max(largest, copies * wide(rows, cols) + (is_quantised(part) ? quantised : 0));
    }
    return largest + nn::branch_scratch_bytes(pairs, rows, options_.dtype);
  }

  int64_t product_scratch(const std::string& layer, int64_t rows) const {
    const Module& module = model_.reader().module(layer);
    if (!options_.device.is_gpu()) return 4 * (rows + kHadamardGroup) * round_up(module.cols, kHadamardGroup);
    const bool is_eight_bit = options_.precision == Precision::w4a8 && is_quantised(model_.reader().infos(layer)[0]);
    return module.rows * round_up(module.cols, kHadamardGroup) * (is_eight_bit ? 1 : 2) + kGpuProductBytes;
  }

  int64_t attention_scratch(int64_t rows) const {
    if (!options_.device.is_gpu()) return 3 * config_.inner() * 4 * (rows + kHadamardGroup);
    return options_.attention == AttentionMode::exact ? 0 : 3 * config_.inner() * (rows + kHadamardGroup);
  }

  int64_t block(const std::string& prefix, int64_t rows) const {
    const auto name = [&](int layer) { return cat(prefix, kBlockLayers.at(layer)); };
    const auto scratch = [&](int layer) { return product_scratch(name(layer), rows); };
    // A residual that is not fused needs the product's result first; that fits where the half's input was, or not.
    const auto with_result = [&](int64_t first_input) {
      return first_input + (first_input >= hidden(rows) ? 0 : hidden(rows));
    };
    const Fusions& fusions = options_.fusions;
    const int64_t attention = with_result(input(name(0), rows, fusions.modulate)) + wide(rows, 4 * config_.inner()) +
                              std::max({scratch(0), attention_scratch(rows), input(name(1), rows, {}) + scratch(1)});
    const int64_t mlp = with_result(input(name(2), rows, fusions.modulate)) + wide(rows, 2 * config_.ffn) +
                        std::max(scratch(2), input(name(3), rows, fusions.swiglu) + scratch(3));
    return std::max(attention, mlp);
  }

  /// A block passes through the arena, beside one layer in its file's order.
  int64_t loading() const {
    int64_t largest = 0;
    for (int64_t index = 0; index < config_.blocks; ++index) {
      int64_t bytes = 0;
      for (const std::string_view layer : kBlockLayers) bytes += model_.reader().bytes(cat(block_prefix(index), layer));
      largest = std::max(largest, bytes);
    }
    return largest * 7 / 4;
  }

  int64_t kept(const Workload::Training& training) const {
    const int64_t attention = wide(workload_.rows, config_.inner()) + 4 * workload_.rows * config_.heads;
    return config_.blocks * (hidden(workload_.rows) + (training.keeps_attention ? attention : 0));
  }

  int64_t backward(const Workload::Training& training) const {
    const int64_t rows = workload_.rows;
    const int64_t inner = config_.inner();
    const int64_t widest = std::max(2 * config_.ffn, 3 * inner);
    // q and k twice, and v; then their gradients, that of attention's output, and dq in f32.
    const int64_t heads = wide(rows, (training.keeps_attention ? 5 : 6) * inner);
    const int64_t attention = heads + wide(rows, 4 * inner) + 4 * rows * (inner + 3 * config_.heads);
    const int64_t mlp = (training.keeps_attention ? 0 : heads) + wide(rows, 4 * config_.ffn);
    const int64_t weight = wide(widest, config_.hidden);
    const int64_t scratch = options_.device.is_gpu() ? kGpuProductBytes : 12 * (rows + kHadamardGroup) * widest;
    return tables_of_step() + 6 * hidden(rows) + std::max({attention, mlp, ends()}) + weight + scratch;
  }

  int64_t refining() const {
    const int64_t rows = workload_.text_rows;
    int64_t largest = model_.layer_bytes("condition_proj") + 3 * wide(rows, config_.text_width) +
                      product_scratch("condition_proj", rows);
    for (int64_t index = 0; index < config_.refiner_blocks; ++index) {
      int64_t bytes = block(refiner_prefix(index), rows);
      for (const std::string_view layer : kBlockLayers) bytes += model_.layer_bytes(cat(refiner_prefix(index), layer));
      largest = std::max(largest, bytes);
    }
    return largest;
  }

  int64_t making_tables() const {
    int64_t largest = 0;
    for (const auto& [name, module] : model_.reader().modules()) {
      if (!module.runs_in_f32()) continue;
      int64_t bytes = model_.layer_bytes(name) + 3 * table_timesteps() * 4 * (module.rows + module.cols);
      for (const GridPair& update : model_.updates(name).grid_pairs) {
        bytes += 4 * (nn::joint_rank({update.pair}) + table_timesteps()) * (module.rows + update.grid.cols());
      }
      largest = std::max(largest, bytes);
    }
    return largest + (options_.device.is_gpu() ? kGpuProductBytes : 0);
  }

  /// The patch projections and the heads: all latent rows, and a chunk of hidden rows twice over, in f32.
  int64_t ends() const {
    const int64_t chunk = std::min(workload_.rows, kChunkRows);
    return 4 * (workload_.rows * config_.video_row_width() + 2 * chunk * config_.hidden) +
           product_scratch("final_layer.video_out", chunk);
  }

  int64_t lasting() const {
    int64_t bytes = workload_.rows * 4 * (6 * config_.rope_frequencies + 1) + hidden(workload_.text_rows);
    for (const char* layer : {"video_patch_proj", "audio_patch_proj", "final_layer.video_out", "final_layer.audio_out"})
      bytes += model_.layer_bytes(layer);
    return bytes;
  }

  const Model& model_;
  const Config& config_;
  const Options& options_;
  Workload workload_;
};

/// The factors of a LoRA in training and their gradients. On the CPU, also what a GPU run would keep on the host.
int64_t trained_bytes(const Model& model, const Workload& workload) {
  if (!workload.training) return 0;
  const Context& ctx = model.context();
  const Config& config = model.config();
  const int64_t values =
      config.blocks * round_up(workload.training->rank, 8) * (4 * config.hidden + 4 * config.inner() + 3 * config.ffn);
  return values * (element_bytes(ctx.dtype()) + (ctx.device().is_gpu() ? 4 : 20)) + kSlackBytes;
}

}  // namespace

int64_t bytes_held(const Model& model) {
  return model.store().bytes_held() + model.fitting_bytes_held() + model.context().arena().reserved_bytes();
}

int64_t runtime_bytes(Device device) { return device.is_gpu() ? kCudaBytes : 0; }

int64_t available_bytes(Device device, int64_t held_bytes) {
  // CUDA has taken about half of its share by now, and takes the rest as kernels are first used.
  return halfbyte::available_bytes(device) + (device.is_gpu() ? held_bytes + kCudaBytes / 2 : 0);
}

std::string as_limit(int64_t bytes) {
  if (bytes < 1'000'000'000) return cat(ceil_div(bytes, 1'000'000), "M");
  return cat(static_cast<double>(ceil_div(bytes, 100'000'000)) / 10, "G");
}

Json MemoryPlan::to_json() const {
  return Json::Object{{"rows", rows},
                      {"blocks", blocks},
                      {"resident_blocks", resident_blocks},
                      {"weight_bytes", weight_bytes},
                      {"adapter_bytes", adapter_bytes},
                      {"work_bytes", work_bytes},
                      {"runtime_bytes", runtime_bytes},
                      {"total_bytes", total_bytes()},
                      {"limit_bytes", limit_bytes},
                      {"pinned_bytes", pinned_bytes}};
}

MemoryPlan plan_memory(const Model& model, const Workload& workload, int64_t max_bytes, int64_t leaving_bytes) {
  const Device device = model.context().device();
  const nn::WeightStore& store = model.store();
  const WorkBound work(model, workload);
  const int64_t available = available_bytes(device, bytes_held(model) + leaving_bytes);
  MemoryPlan plan{.rows = workload.rows,
                  .blocks = store.size(),
                  .adapter_bytes = model.fitting_bytes() + trained_bytes(model, workload),
                  .work_bytes = round_up(work.bytes(), kSlackBytes),
                  .runtime_bytes = device.is_gpu() ? kCudaBytes : work.host_bytes(),
                  .limit_bytes = max_bytes > 0 ? std::min(max_bytes, available) : available};
  int64_t least = INT64_MAX;
  for (plan.resident_blocks = plan.blocks; plan.resident_blocks >= 0; --plan.resident_blocks) {
    plan.weight_bytes = store.bytes_needed(plan.resident_blocks);
    plan.pinned_bytes = device.is_gpu() ? store.streamed_bytes(plan.resident_blocks) : 0;
    if (plan.total_bytes() <= plan.limit_bytes) return plan;
    least = std::min(least, plan.total_bytes());
  }
  const std::string need =
      cat(workload.rows, " rows need ", format_bytes(least), " on ", name_of(device),
          " even with the blocks streamed (", format_bytes(plan.work_bytes), " for activations), ");
  if (least > available) fail(need, "but it has ", format_bytes(available), ". Ask for a smaller or shorter clip");
  fail(need, "but the limit is ", format_bytes(max_bytes), ". It fits with --max-memory ", as_limit(least));
}

void apply_plan(Model& model, const MemoryPlan& plan, const Poll& poll) {
  Context& ctx = model.context();
  if (ctx.device().is_gpu()) gpu::select(ctx.device().gpu_index);
  ctx.synchronize();
  const auto fit_arena = [&] {
    if (ctx.arena().reserved_bytes() != plan.work_bytes) ctx.arena().trim();
  };
  fit_arena();
  model.place(plan.resident_blocks, poll);
  fit_arena();
  ctx.arena().reserve(plan.work_bytes);
}

MemoryMeter::MemoryMeter(const Context& ctx)
    : free_at_start_(ctx.device().is_gpu() ? gpu::free_bytes(ctx.device().gpu_index) : 0) {}

int64_t MemoryMeter::bytes_in_use(const Model& model, const MemoryPlan& plan) const {
  const Context& ctx = model.context();
  if (!ctx.device().is_gpu()) return bytes_held(model) + plan.runtime_bytes;
  // What was taken before the start is CUDA's, unless it is too much for that and so includes other programs'.
  const int64_t at_start = std::min(ctx.gpu().memory_bytes - free_at_start_, kCudaBytes);
  return at_start + std::max(free_at_start_ - gpu::free_bytes(ctx.device().gpu_index), int64_t{0});
}

}  // namespace halfbyte::jobs
