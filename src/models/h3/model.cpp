#include "models/h3/model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/host_memory.h"
#include "core/transfer.h"
#include "ops/attention.h"

namespace halfbyte::models::h3 {
namespace {

using nn::WeightStore;

/// Blocks whose LoRAs are joined on the host at once.
constexpr int kMostParamsAtOnce = 8;

/// The sum of shares[j] * heads[j], as one row of `heads`.
Tensor blend(const Tensor& heads, const std::vector<double>& shares) {
  Tensor sum = Tensor::zeros({heads.shape().begin() + 1, heads.shape().end()}, DType::f32);
  auto* values = sum.data<float>();
  for (int64_t j = 0; j < heads.rows(); ++j) {
    if (shares[j] == 0) continue;
    const auto* head = heads.row<float>(j);
    for (int64_t i = 0; i < heads.cols(); ++i) values[i] += static_cast<float>(shares[j]) * head[i];
  }
  return sum;
}

Tensor with_offsets(const Tensor& base, const std::vector<Offset>& offsets) {
  if (offsets.empty()) return base;
  std::vector<float> values = base.floats();
  for (const Offset& offset : offsets) {
    for (size_t i = 0; i < values.size(); ++i) values[i] += offset.scale * offset.values.data<float>()[i];
  }
  return Tensor::from(values);
}

}  // namespace

Model::Model(Context& ctx, const io::Checkpoint& checkpoint, std::optional<QkvOrder> qkv_order)
    : ctx_(ctx),
      reader_(checkpoint, qkv_order),
      loader_(ctx, checkpoint, tensors_of(reader_.layout()), {nn::Storage::arena}),
      params_(config().blocks) {
  ops::check_attention_mode(ctx, ctx.options().attention, ctx.dtype(), config().head_dim);
  make_store();
}

void Model::make_store() {
  if (store_) store_->unload();
  resident_blocks_.reset();
  store_ = std::make_unique<WeightStore>(
      ctx_, block_bytes(), [this](int64_t index) { return load_block(index); },
      WeightStore::usual_source(ctx_.device()));
}

std::vector<int64_t> Model::block_bytes() const {
  std::vector<int64_t> bytes(config().blocks);
  for (int64_t index = 0; index < config().blocks; ++index) {
    for (const std::string_view layer : kBlockLayers) bytes[index] += weight_bytes(cat(block_prefix(index), layer));
    if (has_gates()) bytes[index] += weight_bytes(cat(block_prefix(index), kGate));
  }
  return bytes;
}

ActiveAdapter Model::gates_adapter() const {
  for (const ActiveAdapter& active : adapters_) {
    if (active.strength != 0 && active.adapter->has_gates()) return active;
  }
  return {};
}

int64_t Model::bank_heads() const { return updates("final_layer.video_out").bank.heads(); }

Module Model::module(std::string_view name) const {
  return !config().has_gates && updates(name).weight ? gate_module(config()) : reader_.module(name);
}

std::vector<io::LayerInfo> Model::infos(std::string_view name) const {
  const std::optional<WholeWeight> whole = updates(name).weight;
  if (!whole) return reader_.infos(name);
  return {{.rows = whole->values.rows(), .cols = whole->values.cols(), .resident_bytes = whole->values.bytes()}};
}

int64_t Model::weight_bytes(std::string_view name) const {
  const Updates changes = updates(name);
  if (!changes.weight && !changes.bank) return reader_.bytes(name);
  const Module layer = module(name);
  const int64_t values = changes.weight ? changes.weight->values.bytes() : 4 * layer.rows * layer.cols;
  return values + 8 * layer.rows + 4 * WeightStore::kAlignment;
}

std::vector<LinearWeights> Model::read_weights(std::string_view name, const std::vector<double>& shares) const {
  const Updates changes = updates(name);
  if (changes.weight) {
    QuantMatrix matrix = QuantMatrix::dense(changes.weight->values);
    matrix.global_scales = Tensor::from(std::vector(matrix.rows, changes.weight->scale));
    return {{matrix}};
  }
  if (!changes.bank) return reader_.linear(name, ctx_.threads());
  require(std::ssize(shares) == changes.bank.heads(), name,
          " is a bank of heads, which only a sampler's step can blend");
  return {{QuantMatrix::dense(blend(changes.bank.weights, shares)), blend(changes.bank.biases, shares)}};
}

void Model::set_adapters(std::vector<ActiveAdapter> adapters) {
  for (const ActiveAdapter& active : adapters)
    require(std::isfinite(active.strength), "a LoRA's strength must be finite");
  check_stack(adapters);
  ctx_.synchronize();
  const ActiveAdapter before = gates_adapter();
  adapters_ = std::move(adapters);
  drop_loras();
  // An adapter's gates are as large as a block's own layers, so they are stored and streamed with them.
  if (gates_adapter() != before) make_store();
}

Updates Model::updates(std::string_view module) const {
  Updates all;
  for (const ActiveAdapter& active : adapters_) active.adapter->add_to(all, module, active.strength);
  return all;
}

int64_t Model::lora_bytes(std::string_view name) const {
  const Module module = this->module(name);
  return nn::lora_bytes(updates(name).pairs, module.rows, dtype_of(module), WeightStore::kAlignment);
}

int64_t Model::layer_bytes(std::string_view name) const { return weight_bytes(name) + lora_bytes(name); }

int64_t Model::param_bytes() const {
  int64_t total = 0;
  for (int64_t index = 0; index < config().blocks; ++index) {
    int64_t bytes = 8 * (config().hidden + config().head_dim) + 4 * WeightStore::kAlignment;
    for (const std::string_view layer : kBlockLayers) bytes += lora_bytes(cat(block_prefix(index), layer));
    if (has_gates()) bytes += lora_bytes(cat(block_prefix(index), kGate));
    total += nn::allocated_bytes(ctx_.device(), bytes);
  }
  return total;
}

Tensor Model::read_gain(std::string_view name) const { return with_offsets(reader_.gain(name), updates(name).offsets); }

nn::Lora Model::read_lora(std::string_view name) const {
  const Module module = this->module(name);
  return nn::join_loras(updates(name).pairs, module.rows, dtype_of(module));
}

BlockLayers Model::read_layers(const std::string& prefix) const {
  const auto read = [&](int layer) { return loader_.linear(cat(prefix, kBlockLayers.at(layer))); };
  BlockLayers layers;
  layers.qkv = read(0);
  layers.out_proj = read(1);
  layers.fc1 = read(2);
  layers.fc2 = read(3);
  if (const std::string gate = cat(prefix, kGate); gates_adapter().adapter && has_gate(prefix)) {
    upload_all(ctx_, layers.gate.emplace(ctx_, read_weights(gate)).tensors());
  } else if (has_gate(prefix)) {
    layers.gate = loader_.linear(gate);
  }
  return layers;
}

BlockParams Model::read_params(const std::string& prefix) const {
  const auto lora = [&](int layer) { return read_lora(cat(prefix, kBlockLayers.at(layer))); };
  return {.norm1 = read_gain(prefix + "norm1"),
          .norm2 = read_gain(prefix + "norm2"),
          .q_norm = read_gain(prefix + "attn.q_norm"),
          .k_norm = read_gain(prefix + "attn.k_norm"),
          .qkv = lora(0),
          .out_proj = lora(1),
          .fc1 = lora(2),
          .fc2 = lora(3),
          .gate = has_gate(prefix) ? read_lora(cat(prefix, kGate)) : nn::Lora{}};
}

std::unique_ptr<nn::Weights> Model::load_block(int64_t index) {
  auto layers = std::make_unique<BlockLayers>(read_layers(block_prefix(index)));
  for (const nn::Linear* layer : {&layers->qkv, &layers->out_proj, &layers->fc1, &layers->fc2}) {
    for (const Recipe recipe : layer->recipes()) {
      if (std::find(recipes_.begin(), recipes_.end(), recipe) == recipes_.end()) recipes_.push_back(recipe);
    }
  }
  return layers;
}

void Model::load_params(int64_t begin, int64_t end) {
  std::vector<BlockParams> made(end - begin);
  ctx_.threads().run(end - begin, [&](int64_t offset, int /*worker*/) {
    if (!params_[begin + offset]) made[offset] = read_params(block_prefix(begin + offset));
  });
  for (int64_t index = begin; index < end; ++index) {
    if (params_[index]) continue;
    param_bytes_held_ += nn::move_together(ctx_, made[index - begin].tensors());
    params_[index] = std::move(made[index - begin]);
  }
}

BlockParams& Model::params(int64_t index) {
  if (!params_[index]) load_params(index, index + 1);
  return params_[index].value();
}

void Model::place(int64_t resident, const Poll& poll) {
  const auto after_block = [&](int64_t /*done*/) {
    if (poll) poll();
  };
  resident_blocks_.reset();
  store_->place(resident, after_block);
  resident_blocks_ = resident;
  const ReusedHostMemory reuse;
  const int64_t at_once = std::min(ctx_.threads().size(), kMostParamsAtOnce);
  for (int64_t begin = 0; begin < config().blocks; begin += at_once) {
    load_params(begin, std::min(begin + at_once, config().blocks));
    after_block(begin);
  }
}

void Model::unload() {
  store_->unload();
  resident_blocks_.reset();
  set_adapters(adapters_);
}

Block Model::block(int64_t index, int64_t next) {
  require(index >= 0 && index < config().blocks, reader_.checkpoint().path(), " has no block ", index, ": its last is ",
          config().blocks - 1);
  const BlockParams& rest = params(index);
  return {config(), dynamic_cast<const BlockLayers&>(store_->borrow(index, next)), rest};
}

void Model::set_lora(int64_t index, size_t layer, const nn::Lora& lora) {
  BlockParams& rest = params(index);
  *std::array{&rest.qkv, &rest.out_proj, &rest.fc1, &rest.fc2}.at(layer) = lora;
}

void Model::drop_loras() {
  std::fill(params_.begin(), params_.end(), std::nullopt);
  param_bytes_held_ = 0;
}

Block Model::refiner_block(int64_t index) const {
  BlockLayers layers = read_layers(refiner_prefix(index));
  BlockParams rest = read_params(refiner_prefix(index));
  upload_all(ctx_, layers.tensors());
  upload_all(ctx_, rest.tensors());
  return {config(), std::move(layers), std::move(rest)};
}

nn::Linear Model::layer(std::string_view name, const std::vector<double>& shares) const {
  require(module(name).kind != Module::Kind::gain, name, " is a norm, not a linear layer");
  std::vector<LinearWeights> parts = read_weights(name, shares);
  parts[0].bias = with_offsets(parts[0].bias, updates(name).offsets);
  nn::Linear linear(ctx_, parts);
  nn::Lora lora = read_lora(name);
  upload_all(ctx_, linear.tensors());
  upload_all(ctx_, nn::tensors_of(lora));
  linear.set_lora(lora);
  return linear;
}

Tensor Model::gain(std::string_view name) const { return ctx_.upload(read_gain(name)); }

}  // namespace halfbyte::models::h3
