#include "jobs/h3/sample/resident_denoiser.h"

#include <algorithm>
#include <cmath>

#include "core/arena.h"
#include "core/error.h"
#include "core/scalar.h"
#include "io/lora.h"
#include "kernels/backend.h"
#include "models/family.h"
#include "nn/fusion.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "runtime/options.h"
#include "selftest/self_check.h"

namespace halfbyte::jobs {
namespace {

Options options_for(const io::Checkpoint& checkpoint, const LoadOptions& asked) {
  h3::require_h3(checkpoint);
  runtime::require_applicable(asked, checkpoint);
  return runtime::resolve(asked, models::family_of(checkpoint).defaults);
}

bool Fusions::*switch_of(std::string_view name) {
  if (name == nn::kModulateFusion) return &Fusions::modulate;
  if (name == nn::kSwigluFusion) return &Fusions::swiglu;
  require(name == nn::kLoraProducerFusion, "unknown fusion '", name, "': expected one of ", nn::kModulateFusion, ", ",
          nn::kSwigluFusion, ", ", nn::kLoraProducerFusion);
  return &Fusions::lora_producer;
}

}  // namespace

Tensor host_floats(const Tensor& tensor, std::string_view what) {
  require(static_cast<bool>(tensor), what, " is missing");
  const DType dtype = tensor.dtype();
  require(dtype != DType::e4m3 && dtype != DType::e5m2 && dtype != DType::e8m0, what, " is ", name_of(dtype),
          ", which means nothing without its scales");
  return tensor.to(Device::cpu()).to(DType::f32).clone();
}

ResidentDenoiser::ResidentDenoiser(const io::Checkpoint& checkpoint, const LoadOptions& asked, gpu::Stream stream)
    : ctx_(options_for(checkpoint, asked), std::move(stream)),
      meter_(ctx_),
      model_(ctx_, checkpoint, runtime::parse_given(asked.qkv_order, io::parse_qkv_order)) {
  may_change_recipes_ = asked.recipe != name_of(Recipe::int8_hadamard);
  is_attention_named_ = !asked.attention.empty();
  max_memory_ = ctx_.options().max_memory_bytes;
}

Json ResidentDenoiser::describe() const {
  const h3::Layout& layout = model_.reader().layout();
  const h3::Config& config = layout.config;
  return Json::Object{{"path", model_.reader().checkpoint().path()},
                      {"names", layout.has_diffusers_names ? "diffusers" : "original"},
                      {"pruned", config.is_pruned()},
                      {"gates", config.has_gates},
                      {"qkv_order", name_of(layout.qkv_order)},
                      {"qkv_evidence", layout.qkv_evidence},
                      {"blocks", config.blocks},
                      {"refiner_blocks", config.refiner_blocks},
                      {"hidden", config.hidden},
                      {"heads", config.heads},
                      {"head_dim", config.head_dim},
                      {"ffn", config.ffn},
                      {"text_width", config.text_width}};
}

Json ResidentDenoiser::describe_run() {
  Json run = runtime::describe_run(ctx_, model_.recipes());
  run.set("attention", name_of(ctx_.options().attention));
  return run;
}

void ResidentDenoiser::set_max_memory(const std::optional<std::string>& size) {
  max_memory_ = size ? parse_bytes(*size) : 0;
}

int64_t ResidentDenoiser::weight_bytes(int64_t resident_blocks) const {
  return model_.store().bytes_needed(resident_blocks) + model_.param_bytes();
}

int64_t ResidentDenoiser::fewest_resident_blocks() const {
  const nn::WeightStore& store = model_.store();
  return store.bytes_needed(store.size()) <= store.bytes_needed(0) ? store.size() : 0;
}

int64_t ResidentDenoiser::most_resident_blocks() const {
  const nn::WeightStore& store = model_.store();
  const int64_t for_blocks = max_weight_bytes_.value_or(INT64_MAX) - model_.param_bytes();
  for (int64_t blocks = store.size(); blocks > 0; --blocks) {
    if (store.bytes_needed(blocks) <= for_blocks) return blocks;
  }
  return fewest_resident_blocks();
}

void ResidentDenoiser::place(std::optional<int64_t> max_weight_bytes, const models::Poll& poll) {
  require(max_weight_bytes.value_or(0) >= 0, "the limit for weights cannot be ", max_weight_bytes.value_or(0),
          " bytes");
  model_.reader().require_whole();
  max_weight_bytes_ = max_weight_bytes;
  release(/*keeps_weights=*/true);
  model_.place(most_resident_blocks(), poll);
  release(/*keeps_weights=*/true);  // what loading took
}

void ResidentDenoiser::release(bool keeps_weights) {
  select_device();
  ctx_.synchronize();
  if (!keeps_weights) model_.unload();
  ctx_.arena().trim();
  call_work_bytes_ = 0;
}

Json ResidentDenoiser::memory(int64_t rows, int64_t text_rows) const {
  require(text_rows >= 0 && text_rows <= rows && rows <= INT32_MAX, "a call cannot have ", text_rows,
          " tokens of text among ", rows);
  int64_t work = 0;
  // `rows` may be an overestimate, and a sequence that just runs whole needs more than a longer one in parts.
  for (const int64_t count : {rows, std::min(rows, h3::Parts::kMostWholeRows)}) {
    const Workload dense{
        .rows = count, .text_rows = text_rows, .refines_text = text_rows > 0, .attention = AttentionMode::int8};
    Workload sparse = dense;
    sparse.sparse_blocks = ceil_div(count + count / 4, kSparseBlock);  // VSA pads the default clip by 13%
    if (count > 0) work = std::max({work, work_bytes(model_, dense), work_bytes(model_, sparse)});
  }
  const std::optional<int64_t> resident = model_.resident_blocks();
  return Json::Object{{"weight_bytes", weight_bytes(model_.config().blocks)},
                      {"least_weight_bytes", weight_bytes(fewest_resident_blocks())},
                      {"placed_weight_bytes", resident ? weight_bytes(*resident) : 0},
                      {"resident_blocks", resident.value_or(0)},
                      {"held_bytes", bytes_held(model_)},
                      {"work_bytes", work}};
}

void ResidentDenoiser::set_attention(std::string_view mode) {
  if (mode == "fastest") {
    is_attention_named_ = false;
    mode = name_of(fastest_attention());
  }
  Options asked = ctx_.options();
  asked.attention = parse_attention_mode(mode);
  ops::check_attention_mode(ctx_, asked.attention, ctx_.dtype(), model_.config().head_dim);
  ctx_.set_attention(selftest::self_check(asked).attention);
  is_attention_named_ = true;
}

AttentionMode ResidentDenoiser::fastest_attention() {
  Options asked = ctx_.options();
  // The CPU has the 8-bit modes only as references.
  if (is_attention_named_ || !ctx_.device().is_gpu()) return asked.attention;
  for (const AttentionMode mode : {AttentionMode::int8_fp8, AttentionMode::int8}) {
    asked.attention = mode;
    if (kernels::backend(ctx_).offers(ctx_, mode, ctx_.dtype(), model_.config().head_dim))
      return selftest::self_check(asked).attention;
  }
  return AttentionMode::exact;
}

// The sparse kernels for tensor cores take the same heads as the 8-bit ones.
bool ResidentDenoiser::has_tuned_sparse_attention() {
  if (!ctx_.device().is_gpu()) return ctx_.options().kernels != KernelSet::reference;
  return kernels::backend(ctx_).offers(ctx_, AttentionMode::int8, ctx_.dtype(), model_.config().head_dim);
}

bool ResidentDenoiser::fusion(std::string_view name) const { return ctx_.options().fusions.*switch_of(name); }

void ResidentDenoiser::set_fusion(std::string_view name, bool is_on) {
  Fusions fusions = ctx_.options().fusions;
  fusions.*switch_of(name) = is_on;
  ctx_.set_fusions(fusions);
}

Json ResidentDenoiser::load_lora(const std::string& name, const std::string& path, double strength,
                                 const h3::AdapterOptions& options) {
  return stack_lora(name, strength, {path, options.time_grid}, [&] {
    return h3::Adapter(io::read_lora(path, ctx_.threads(), options.alpha), model_.reader(), options);
  });
}

Json ResidentDenoiser::load_lora(const std::string& name, const std::map<std::string, Tensor>& tensors, double strength,
                                 const h3::AdapterOptions& options) {
  return stack_lora(name, strength, {options.time_grid}, [&] {
    return h3::Adapter(io::read_lora(name, tensors, ctx_.threads(), options.alpha), model_.reader(), options);
  });
}

Json ResidentDenoiser::stack_lora(const std::string& name, double strength, std::vector<std::string> files,
                                  const std::function<h3::Adapter()>& bind) {
  require(!loaded_.contains(name), "a LoRA named '", name, "' is loaded already; unload it or choose another name");
  loaded_[name] = std::make_shared<const h3::Adapter>(bind());
  LoraStrengths stacked = active_;
  stacked.emplace_back(name, strength);
  try {
    set_loras(stacked);
  } catch (...) {
    loaded_.erase(name);
    throw;
  }
  lora_files_[name] = std::move(files);
  return receipts().array().back();
}

void ResidentDenoiser::unload_lora(const std::string& name) {
  require(loaded_.contains(name), "no LoRA named '", name, "' is loaded");
  LoraStrengths rest = active_;
  std::erase_if(rest, [&](const auto& active) { return active.first == name; });
  set_loras(rest);
  loaded_.erase(name);
  lora_files_.erase(name);
}

void ResidentDenoiser::set_loras(const LoraStrengths& strengths) {
  std::vector<h3::ActiveAdapter> adapters;
  for (const auto& [name, strength] : strengths) {
    require(loaded_.contains(name), "no LoRA named '", name, "' is loaded");
    require(std::abs(strength) < 1e30, "the strength of the LoRA '", name, "' must be finite, not ", strength);
    adapters.push_back({loaded_.at(name), static_cast<float>(strength)});
  }
  if (strengths == active_) return;
  model_.set_adapters(adapters);
  active_ = strengths;
}

Json ResidentDenoiser::receipts() const {
  Json::Array all;
  for (const auto& [name, strength] : active_) {
    Json& receipt = all.emplace_back(loaded_.at(name)->receipt());
    receipt.set("name", name);
    receipt.set("strength", strength);
  }
  return all;
}

std::vector<std::string> ResidentDenoiser::files() const {
  std::vector<std::string> paths{model_.reader().checkpoint().path()};
  for (const auto& [name, own] : lora_files_) std::ranges::copy(own, std::back_inserter(paths));
  return paths;
}

void ResidentDenoiser::select_device() const {
  if (ctx_.device().is_gpu()) gpu::select(ctx_.device().gpu_index);
}

Tensor ResidentDenoiser::to_device(const Tensor& rows, DType dtype, std::string_view what) {
  require(rows.rank() == 2 && (rows.dtype() == DType::f32 || rows.dtype() == DType::bf16), what, " is ",
          name_of(rows.dtype()), " ", rows.shape(), ", but must be a matrix of f32 or bf16");
  const bool is_here = rows.device() == ctx_.device();
  require(is_here || !rows.device().is_gpu(), what, " is on ", name_of(rows.device()), ", but the model is on ",
          name_of(ctx_.device()));
  return ops::cast(ctx_, is_here ? rows : ctx_.upload(rows), dtype);
}

Tensor ResidentDenoiser::linear(std::string_view name, const Tensor& x) {
  const h3::Module module = model_.module(name);
  require(model_.updates(name).grid_pairs.empty(), name, " has a LoRA that reads a time grid, so it needs timesteps");
  select_device();
  const nn::Linear layer = model_.layer(name);
  const Tensor rows = host_floats(x, "x").to(module.runs_in_f32() ? DType::f32 : ctx_.dtype());
  Shape shape = rows.shape();
  require(!shape.empty() && shape.back() == module.cols, "x is ", shape, ", but ", name, " has ", module.cols,
          " inputs");
  const Tensor matrix = ctx_.upload(rows.reshape({rows.size() / module.cols, module.cols}));
  shape.back() = module.rows;
  return ctx_.download(layer(ctx_, RowSource::plain(matrix))).to(DType::f32).reshape(shape);
}

BlockCall::BlockCall(ResidentDenoiser& resident, int64_t index, const Tensor& position_ids, const Tensor& timesteps,
                     const Tensor& segments, std::optional<double> sol_tau)
    : resident_(resident), index_(index) {
  require(!resident.model().has_gates(), "a FastH3 model's blocks cannot run alone, because VSA needs the clip's grid");
  resident.select_device();
  const Tensor positions = host_floats(position_ids, "position_ids");
  const h3::RowTimes times{host_floats(timesteps, "timesteps").floats(),
                           h3::adaln_rows_of(host_floats(segments, "segments"), positions.rows())};
  resident.model().block(index);
  inputs_ = h3::block_inputs(resident.model(), index, positions, times);
  if (sol_tau) {
    h3::check_recipe({.tau = *sol_tau});
    const Tensor runs = host_floats(segments, "segments");
    inputs_.sparsity = h3::sol_sparsity(static_cast<int64_t>(runs.row<float>(runs.rows() - 1)[0]), *sol_tau);
    inputs_.sparsity.pair_count = Tensor::zeros({1}, DType::i64, resident.ctx().device());
  }
  // Out of the arena, where they would keep a later run from having it in one piece.
  for (Tensor* tensor : {&inputs_.adaln, &inputs_.adaln_rows, &inputs_.rotation}) *tensor = tensor->clone();
}

Tensor BlockCall::operator()(const Tensor& hidden, const nn::Probe& probe) const {
  Context& ctx = resident_.ctx();
  const Shape shape{inputs_.adaln_rows.size(), resident_.model().config().hidden};
  require(hidden.shape() == shape, "hidden is ", hidden.shape(), ", but this block takes ", shape);
  resident_.select_device();
  h3::BlockInputs inputs = inputs_;
  inputs.attention = ctx.options().attention;
  if (inputs.sparsity) ctx.fill_zero(inputs.sparsity.pair_count);
  const Tensor x = resident_.to_device(hidden, ctx.dtype(), "hidden");
  const Tensor y = resident_.model().block(index_).forward(ctx, x, inputs, probe.scope("blocks", index_));
  const Tensor out = ops::cast(ctx, y, hidden.dtype());
  return hidden.device() == ctx.device() ? out : ctx.download(out);
}

double BlockCall::density() const {
  if (!inputs_.sparsity) return 1;
  const int64_t blocks = inputs_.sparsity.blocks(inputs_.adaln_rows.size());
  return static_cast<double>(*resident_.ctx().download(inputs_.sparsity.pair_count).data<int64_t>()) /
         static_cast<double>(resident_.model().config().heads * blocks * blocks);
}

Tensor BlockCall::forward_and_backward(const Tensor& hidden, const Tensor& dy,
                                       const std::vector<h3::BlockGradients>& sums) const {
  Context& ctx = resident_.ctx();
  resident_.select_device();
  const h3::Block block = resident_.model().block(index_);
  const h3::KeptStages kept{hidden, h3::room_for_attention(ctx, resident_.model().config(), hidden.rows())};
  block.forward_keeping(ctx, kept, inputs_);
  return block.backward(ctx, kept, inputs_, dy, sums.at(index_));
}

}  // namespace halfbyte::jobs
