#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jobs/h3/sample/h3_memory.h"
#include "models/h3/denoiser.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;

/// Names of loaded LoRAs with their strengths, in the order in which they are stacked.
using LoraStrengths = std::vector<std::pair<std::string, double>>;

/// An H3 denoiser with its context and its LoRAs, ready for any number of jobs, one at a time. Blocks reach the device
/// when a job first needs them, and stay.
class ResidentDenoiser {
 public:
  /// Work goes on `stream` if one is given.
  ResidentDenoiser(const io::Checkpoint& checkpoint, const LoadOptions& asked, gpu::Stream stream = {});

  Context& ctx() { return ctx_; }
  h3::Model& model() { return model_; }
  const runtime::MemoryMeter& meter() const { return meter_; }
  /// The layout, the sizes, and the QKV order with its evidence.
  Json describe() const;
  /// See `runtime::describe_run`; it also has the `attention` mode.
  Json describe_run();

  /// False if the user insists on `int8-hadamard`.
  bool may_change_recipes() const { return may_change_recipes_; }
  /// 0 for as much as the device has.
  int64_t max_memory() const { return max_memory_; }
  void set_max_memory(const std::optional<std::string>& size);

  /// Frees the workspace, and loads as many blocks as fit in `max_weight_bytes` beside the LoRAs. The others stream.
  /// `DenoiserCall`s keep to that limit from now on.
  void place(std::optional<int64_t> max_weight_bytes, const models::Poll& poll = {});
  /// How many blocks that limit lets stay on the device.
  int64_t most_resident_blocks() const;
  /// Gives the workspace back to the device, and the weights too unless `keeps_weights`. LoRAs stay bound.
  void release(bool keeps_weights);
  /// `weight_bytes` with every block resident, `least_weight_bytes` with the most streamed, `placed_weight_bytes` and
  /// `resident_blocks` as they are now, all `held_bytes`, and a bound on the `work_bytes` of a call with any attention.
  Json memory(int64_t rows, int64_t text_rows) const;
  /// The workspace that `DenoiserCall`s have reserved and share.
  int64_t call_work_bytes() const { return call_work_bytes_; }
  void set_call_work_bytes(int64_t bytes) { call_work_bytes_ = bytes; }

  /// A mode's name, or "fastest".
  void set_attention(std::string_view mode);
  /// The user's mode if one was named, and otherwise the fastest that this device has and passes.
  AttentionMode fastest_attention();
  /// False where sparse attention is slower than dense.
  bool has_tuned_sparse_attention();
  bool fusion(std::string_view name) const;
  void set_fusion(std::string_view name, bool is_on);

  /// Binds a LoRA under a new name, stacks it on the active ones and returns its receipt.
  Json load_lora(const std::string& name, const std::string& path, double strength, const h3::AdapterOptions& options);
  /// The same from tensors under a file's keys, which are copied.
  Json load_lora(const std::string& name, const std::map<std::string, Tensor>& tensors, double strength,
                 const h3::AdapterOptions& options);
  void unload_lora(const std::string& name);
  /// Makes exactly these active.
  void set_loras(const LoraStrengths& strengths);
  const LoraStrengths& loras() const { return active_; }
  /// The receipts of the active LoRAs, each with its `name` and `strength`.
  Json receipts() const;
  /// The paths of the model, and of the loaded LoRAs with their time grids.
  std::vector<std::string> files() const;

  /// Makes the model's GPU this thread's.
  void select_device() const;
  /// A caller's matrix of f32 or bf16, from the host or the model's device, in `dtype` on the latter.
  Tensor to_device(const Tensor& rows, DType dtype, std::string_view what);

  /// A linear layer with its LoRAs on x [..., inputs], from any device, as host f32.
  Tensor linear(std::string_view name, const Tensor& x);

 private:
  /// `files` are those that `bind` reads.
  Json stack_lora(const std::string& name, double strength, std::vector<std::string> files,
                  const std::function<h3::Adapter()>& bind);
  int64_t weight_bytes(int64_t resident_blocks) const;
  /// All blocks, if they take less than the slots would.
  int64_t fewest_resident_blocks() const;

  Context ctx_;
  runtime::MemoryMeter meter_;
  h3::Model model_;
  bool may_change_recipes_ = true;
  bool is_attention_named_ = false;
  int64_t max_memory_ = 0;
  std::optional<int64_t> max_weight_bytes_;
  int64_t call_work_bytes_ = 0;
  std::map<std::string, std::shared_ptr<const h3::Adapter>> loaded_;
  std::map<std::string, std::vector<std::string>> lora_files_;
  LoraStrengths active_;
};

/// One block on given hidden rows, with AdaLN and RoPE worked out beforehand. LoRAs on AdaLN count as they are then.
class BlockCall {
 public:
  /// position_ids: [rows, 3]   timesteps: [count]   segments: [runs, 3] of (start, stop, AdaLN row)
  /// With `sol_tau`, attention is Sol's, and the last segment is the target video.
  BlockCall(ResidentDenoiser& resident, int64_t index, const Tensor& position_ids, const Tensor& timesteps,
            const Tensor& segments, std::optional<double> sol_tau = {});

  /// The block's output, queued on the context's stream, in the dtype and on the device of `hidden`, which is left as
  /// it is. Its stages are under "blocks.N".
  Tensor operator()(const Tensor& hidden, const nn::Probe& probe = {}) const;
  /// Pairs of blocks that the last call computed, over those of dense attention. Waits for that call.
  double density() const;
  /// A forward pass that keeps attention's results, then the backward pass of `dy`. Returns the gradient of `hidden`.
  /// Both are on the device in the context's dtype. `sums` has an entry for each block of the model.
  Tensor forward_and_backward(const Tensor& hidden, const Tensor& dy,
                              const std::vector<h3::BlockGradients>& sums) const;

 private:
  ResidentDenoiser& resident_;
  int64_t index_;
  h3::BlockInputs inputs_;
};

/// A contiguous f32 copy on the host of a tensor of numbers. `what` names it in errors.
Tensor host_floats(const Tensor& tensor, std::string_view what);

}  // namespace halfbyte::jobs
