#include "jobs/h3/sample/h3_memory.h"

#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "jobs/h3/sample/audit.h"
#include "kernels/recipes.h"
#include "models/h3/denoiser.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "runtime/diffusion/step_cache.h"

namespace halfbyte::jobs {

using namespace h3;

namespace {

/// What a GEMM of the backward pass may take on a GPU, beside one expanded weight.
constexpr int64_t kBackwardScratchBytes = int64_t{256} << 20;
/// Small tensors and their alignment.
constexpr int64_t kSlackBytes = int64_t{4} << 20;
/// A model call has the target video's and audio's timesteps, and one for each kind of condition.
constexpr int64_t kMostTimesteps = 4;

/// An upper bound on the arena: what stays for the whole run, plus the largest phase. A freed tensor may leave a hole
/// too small for the next, so within attention or the MLP all tensors are added up as if none were freed.
class WorkBound {
 public:
  WorkBound(const Model& model, const Workload& workload)
      : model_(model), config_(model.config()), options_(model.context().options()), workload_(workload) {}

  int64_t bytes() const {
    int64_t transient = tables_of_step() + std::max(adaln_scratch(), hidden(workload_.rows) + projections());
    const Parts parts = workload_.training || !workload_.takes_parts ? Parts{} : Parts::of(workload_.rows);
    for (int64_t index = 0; index < config_.blocks; ++index) {
      transient = std::max(
          transient, tables_of_step() + hidden(workload_.rows) + block(block_prefix(index), workload_.rows, parts));
    }
    if (workload_.training)
      transient = saved_activations(*workload_.training) + std::max(transient, backward(*workload_.training));
    if (options_.device.is_gpu()) transient = std::max(transient, loading());
    if (workload_.refines_text) transient = std::max(transient, refining());
    return persistent() + transient + kSlackBytes;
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
  /// A layer that is not FP4 may run in `wide` too, by its shape or the guard's choice, and its GEMM then needs the
  /// most.
  Recipe recipe_of(const io::LayerInfo& part) const {
    if (!is_fp4(part.format)) return Recipe::wide;
    return nn::recipe_for(options_, {.format = part.format}, part.full_precision, part.rotation_rounds > 0);
  }

  /// The bytes of the layer's prepared input. `is_fused` is the producer's fusion, or absent for a plain input.
  int64_t input(const std::string& layer, int64_t rows, std::optional<bool> is_fused) const {
    const std::vector<io::LayerInfo> parts = model_.infos(layer);
    const std::vector<nn::LowRank> pairs = model_.updates(layer).pairs;
    const int64_t cols = parts[0].cols;
    int64_t largest = 0;
    for (const io::LayerInfo& part : parts) {
      const Recipe recipe = recipe_of(part);
      const int64_t block_scales = recipe == Recipe::int8_block ? cols / 8 : 0;
      const bool is_fully_fused = is_fused && *is_fused && pairs.empty() && parts.size() == 1;
      const bool may_quantise = part.format != Format::dense && options_.precision == Precision::w4a8;
      const int64_t quantised = recipe != Recipe::wide || (may_quantise && !is_fully_fused)
                                    ? rows * (round_up(cols, kHadamardGroup) + block_scales + 8)
                                    : 0;
      const bool writes_wide = is_fused && (!is_fully_fused || recipe == Recipe::wide);
      const int copies = int{writes_wide} + int{part.has_pre_quant_scale} + int{part.rotation_group != 0} +
                         (part.rotation_rounds > 0 ? static_cast<int>(parts.size()) : 0);
      largest = std::max(largest, copies * wide(rows, cols) + quantised);
    }
    return largest + nn::lora_scratch_bytes(pairs, rows, options_.dtype);
  }

  int64_t gemm_scratch(const std::string& layer, int64_t rows) const {
    const Module module = model_.module(layer);
    int64_t largest = 0;
    for (const io::LayerInfo& part : model_.infos(layer)) {
      const Prepared x{module.runs_in_f32() ? Recipe::wide : recipe_of(part),
                       module.runs_in_f32() ? DType::f32 : options_.dtype, rows, module.cols};
      QuantMatrix w;
      w.format = part.format;
      w.rows = module.rows;
      w.cols = module.cols;
      largest = std::max(largest, ops::plan_linear(model_.context(), x, w).scratch_bytes);
    }
    return largest;
  }

  int64_t attention_scratch(int64_t rows, int64_t heads) const {
    const int64_t padded = std::max(rows, workload_.sparse_blocks * kSparseBlock) + kHadamardGroup;
    const bool is_exact = workload_.attention == AttentionMode::exact;
    // The guard's copies of q and k, and its result.
    const int64_t guard = is_exact ? 0 : 3 * wide(rows, std::min(config_.heads, kGuardedHeads) * config_.head_dim);
    if (!options_.device.is_gpu()) return guard + 3 * heads * config_.head_dim * 4 * padded;
    if (workload_.sparse_blocks == 0) return is_exact ? 0 : guard + 3 * heads * config_.head_dim * padded;
    // The guard may move a block to the exact mode, which needs the most.
    return ops::block_sparse_scratch_bytes(heads, config_.head_dim, workload_.sparse_blocks, AttentionMode::exact) +
           guard;
  }

  int64_t block(const std::string& prefix, int64_t rows, const Parts& parts = {}) const {
    const auto name = [&](int layer) { return cat(prefix, kBlockLayers.at(layer)); };
    const auto scratch = [&](int layer) { return gemm_scratch(name(layer), rows); };
    // An unfused residual needs a buffer for the GEMM's result. It reuses that of the first input if that is as large.
    const auto with_result = [&](int64_t first_input) {
      return first_input + (first_input >= hidden(rows) ? 0 : hidden(rows));
    };
    const Fusions& fusions = options_.fusions;
    const std::string gate = cat(prefix, kGate);
    const bool is_gated = model_.has_gate(prefix);
    const int64_t first_input = input(name(0), rows, fusions.modulate);
    const int64_t heads = wide(rows, (is_gated ? 4 : 3) * config_.inner());
    const int64_t projecting =
        std::max(scratch(0), is_gated ? input(gate, rows, /*is_fused=*/false) + gemm_scratch(gate, rows) : 0);
    if (parts) {
      const int64_t count = std::min(parts.heads, config_.heads);
      const int64_t attending = wide(rows, count * config_.head_dim) + attention_scratch(rows, count);
      return first_input + heads + std::max({projecting, attending, block(prefix, parts.rows)});
    }
    const int64_t attention =
        with_result(first_input) + heads + wide(rows, config_.inner()) +
        std::max({projecting, attention_scratch(rows, config_.heads), input(name(1), rows, {}) + scratch(1)});
    const int64_t mlp = with_result(input(name(2), rows, fusions.modulate)) + wide(rows, 2 * config_.ffn) +
                        std::max(scratch(2), input(name(3), rows, fusions.swiglu) + scratch(3));
    return std::max(attention, mlp);
  }

  /// A block is loaded into the arena, beside the largest of its layers before repacking.
  int64_t loading() const {
    int64_t largest = 0;
    for (const int64_t bytes : model_.block_bytes()) largest = std::max(largest, bytes);
    return largest * 7 / 4;
  }

  int64_t saved_activations(const Workload::Training& training) const {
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
    const int64_t scratch = options_.device.is_gpu() ? kBackwardScratchBytes : 12 * (rows + kHadamardGroup) * widest;
    return tables_of_step() + 6 * hidden(rows) + std::max({attention, mlp, projections()}) + weight + scratch;
  }

  int64_t refining() const {
    const int64_t rows = workload_.text_rows;
    int64_t largest = model_.layer_bytes("condition_proj") + 3 * wide(rows, config_.text_width) +
                      gemm_scratch("condition_proj", rows);
    for (int64_t index = 0; index < config_.refiner_blocks; ++index) {
      int64_t bytes = block(refiner_prefix(index), rows);
      for (const std::string_view layer : kBlockLayers) bytes += model_.layer_bytes(cat(refiner_prefix(index), layer));
      largest = std::max(largest, bytes);
    }
    return largest;
  }

  int64_t adaln_scratch() const {
    int64_t largest = 0;
    for (const auto& [name, module] : model_.reader().modules()) {
      if (!module.runs_in_f32()) continue;
      int64_t bytes = model_.layer_bytes(name) + 3 * table_timesteps() * 4 * (module.rows + module.cols) +
                      gemm_scratch(name, table_timesteps());
      for (const GridPair& update : model_.updates(name).grid_pairs) {
        bytes += 4 * (nn::joint_rank({update.pair}) + table_timesteps()) * (module.rows + update.grid.cols());
      }
      largest = std::max(largest, bytes);
    }
    return largest;
  }

  /// The patch projections and the heads: all latent rows, and a chunk of hidden rows twice over, in f32.
  int64_t projections() const {
    const int64_t chunk = std::min(workload_.rows, kChunkRows);
    return 4 * (workload_.rows * config_.video_row_width() + 2 * chunk * config_.hidden) +
           gemm_scratch("final_layer.video_out", chunk);
  }

  /// For each row RoPE's table, three indices and, at most, a condition's latents.
  int64_t persistent() const {
    int64_t bytes = workload_.rows * 4 * (6 * config_.rope_frequencies + 3 + config_.video_row_width()) +
                    hidden(workload_.text_rows) + 4 * workload_.sparse_blocks * kSparseBlock;
    if (workload_.has_step_cache) bytes += runtime::StepCache::kCopies * hidden(workload_.rows);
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

int64_t work_bytes(const Model& model, const Workload& workload) {
  return round_up(WorkBound(model, workload).bytes(), kSlackBytes);
}

int64_t bytes_held(const Model& model) {
  return model.store().bytes_held() + model.param_bytes_held() + model.context().arena().reserved_bytes();
}

MemoryPlan plan_memory(const Model& model, const Workload& workload, int64_t max_bytes, int64_t leaving_bytes) {
  return runtime::plan_memory(model.context().device(), model.store(),
                              {.rows = workload.rows,
                               .adapter_bytes = model.param_bytes() + trained_bytes(model, workload),
                               .work_bytes = work_bytes(model, workload),
                               .host_bytes = WorkBound(model, workload).host_bytes(),
                               .held_bytes = bytes_held(model) + leaving_bytes},
                              max_bytes);
}

void apply_plan(Model& model, const MemoryPlan& plan, const models::Poll& poll) {
  runtime::apply_plan(model.context(), plan, [&] { model.place(plan.resident_blocks, poll); });
}

}  // namespace halfbyte::jobs
