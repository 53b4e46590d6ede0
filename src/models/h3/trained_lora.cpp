#include "models/h3/trained_lora.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/transfer.h"
#include "ops/elementwise.h"

namespace halfbyte::models::h3 {
namespace {

Tensor host_zeros(Device device, int64_t count) {
  Tensor zeros = host_memory_for(device, 4 * count).reinterpret(DType::f32, {count});
  std::fill_n(zeros.data<float>(), count, 0.0F);
  return zeros;
}

}  // namespace

std::string LoraTarget::module() const { return cat(block_prefix(block), kBlockLayers.at(layer)); }

std::vector<LoraTarget> whole_layers(const Reader& model, int64_t first_block, int64_t end_block) {
  std::vector<LoraTarget> targets;
  for (int64_t block = first_block; block < end_block; ++block) {
    for (size_t layer = 0; layer < kBlockLayers.size(); ++layer) {
      LoraTarget& target = targets.emplace_back(LoraTarget{block, layer, {}});
      target.rows.end = model.module(target.module()).rows;
    }
  }
  return targets;
}

void require_trainable(const Model& model) {
  require(model.adapters().empty(), "a LoRA cannot be trained while others are active");
  require(!model.has_gates(), model.reader().checkpoint().path(), " is a FastH3 model: its gates (", kGate,
          ") and sparse attention have no backward pass. Train on the base model");
  require(model.context().options().attention == AttentionMode::exact, "training needs --attention exact");
  const Reader& reader = model.reader();
  for (const LoraTarget& target : whole_layers(reader, 0, model.config().blocks)) {
    if (!reader.has(reader.module(target.module()))) continue;
    for (const io::LayerInfo& part : reader.infos(target.module())) {
      require(part.rotation_rounds == 0, reader.checkpoint().path(), ": ", target.module(),
              " has ParoQuant's rotations, which have no backward pass; train on a file without them");
    }
  }
}

TrainedLora::TrainedLora(Model& model, std::vector<LoraTarget> targets, int64_t rank, double alpha)
    : model_(model), targets_(std::move(targets)), rank_(rank), alpha_(alpha), sums_(model.config().blocks) {
  const Reader& reader = model.reader();
  require_trainable(model);
  int64_t count = 0;
  for (const LoraTarget& target : targets_) {
    offsets_.push_back(count);
    count += rank * (reader.module(target.module()).cols + target.rows.end - target.rows.begin);
  }
  model.context().threads().run(2, [&](int64_t index, int /*worker*/) {
    (index == 0 ? values_ : gradients_) = host_zeros(model.context().device(), count);
  });
  make_layers();
}

TrainedLora::~TrainedLora() { model_.drop_loras(); }

void TrainedLora::make_layers() {
  std::map<std::pair<int64_t, size_t>, std::vector<size_t>> by_layer;
  for (size_t index = 0; index < targets_.size(); ++index)
    by_layer[{targets_[index].block, targets_[index].layer}].push_back(index);
  for (const auto& [place, members] : by_layer) layers_.push_back({members});
  model_.context().threads().run(std::ssize(layers_), [&](int64_t index, int /*worker*/) {
    Layer& layer = layers_[index];
    const int64_t outputs = model_.reader().module(targets_[layer.targets[0]].module()).rows;
    layer.lora = nn::join_loras(factors_of(layer, values_), outputs, model_.context().dtype());
    layer.sums = {Tensor::zeros(layer.lora.down.codes.shape(), DType::f32),
                  Tensor::zeros(layer.lora.up.shape(), DType::f32)};
  });
  std::vector<Tensor*> tensors;
  for (Layer& layer : layers_) {
    for (Tensor* tensor : nn::tensors_of(layer.lora)) tensors.push_back(tensor);
    tensors.insert(tensors.end(), {&layer.sums.down, &layer.sums.up});
  }
  nn::move_together(model_.context(), tensors);
  attach();
}

void TrainedLora::attach() {
  for (const Layer& layer : layers_) {
    const LoraTarget& target = targets_[layer.targets[0]];
    model_.set_lora(target.block, target.layer, layer.lora);
    sums_.at(target.block).at(target.layer) = layer.sums;
  }
}

nn::LowRank TrainedLora::factors(const Tensor& all, size_t target) const {
  const RowRun rows = targets_.at(target).rows;
  const int64_t inputs = model_.reader().module(targets_[target].module()).cols;
  const int64_t middle = offsets_[target] + rank_ * inputs;
  return {all.slice_rows(offsets_[target], middle).reshape({rank_, inputs}),
          all.slice_rows(middle, middle + rank_ * (rows.end - rows.begin)).reshape({rows.end - rows.begin, rank_}),
          static_cast<float>(alpha_ / static_cast<double>(rank_)), rows.begin};
}

std::vector<nn::LowRank> TrainedLora::factors_of(const Layer& layer, const Tensor& all) const {
  std::vector<nn::LowRank> pairs;
  pairs.reserve(layer.targets.size());
  for (const size_t target : layer.targets) pairs.push_back(factors(all, target));
  return pairs;
}

std::vector<Tensor> TrainedLora::split(const Tensor& all) const {
  std::vector<Tensor> parts;
  for (size_t target = 0; target < targets_.size(); ++target) {
    const nn::LowRank pair = factors(all, target);
    parts.insert(parts.end(), {pair.down, pair.up});
  }
  return parts;
}

template <class Visit>
void TrainedLora::for_each_factor(const Layer& layer, const Tensor& all, const Tensor& down, const Tensor& up,
                                  const Visit& visit) const {
  int64_t begin = 0;
  for (const nn::LowRank& pair : factors_of(layer, all)) {
    visit(pair.down, down.slice_rows(begin, begin + rank_));
    visit(pair.up, up.slice_rows(pair.first_row, pair.first_row + pair.up.rows()).slice_cols(begin, begin + rank_));
    begin += rank_;
  }
}

void TrainedLora::send_values() {
  Context& ctx = model_.context();
  for (const Layer& layer : layers_) {
    for_each_factor(layer, values_, layer.lora.down.codes, layer.lora.up, [&](const Tensor& host, const Tensor& place) {
      ctx.copy(ops::cast(ctx, ctx.upload(host), place.dtype()), place);
    });
  }
  ctx.synchronize();
}

void TrainedLora::collect_gradients() {
  Context& ctx = model_.context();
  for (const Layer& layer : layers_) {
    for_each_factor(layer, gradients_, layer.sums.down, layer.sums.up,
                    [&](const Tensor& host, const Tensor& place) { ctx.copy(place, host); });
    ctx.fill_zero(layer.sums.down);
    ctx.fill_zero(layer.sums.up);
  }
  ctx.synchronize();
}

void TrainedLora::save_for_comfyui(const std::string& path, const io::Metadata& metadata) const {
  constexpr int64_t kTensorsOfLayer = 3;
  std::vector<io::NamedTensor> tensors(kTensorsOfLayer * layers_.size());
  model_.context().threads().run(std::ssize(layers_), [&](int64_t index, int /*worker*/) {
    const Layer& layer = layers_[index];
    const int64_t pairs = std::ssize(layer.targets);
    const Tensor down = Tensor::zeros({pairs * rank_, layer.lora.down.cols}, DType::f32);
    const Tensor up = Tensor::zeros({layer.lora.up.rows(), pairs * rank_}, DType::f32);
    for_each_factor(layer, values_, down, up, [](const Tensor& host, const Tensor& place) { copy(host, place); });
    const std::string name = "diffusion_model." + targets_[layer.targets[0]].module();
    const auto alpha = static_cast<float>(alpha_ * static_cast<double>(pairs));
    io::NamedTensor* own = &tensors[kTensorsOfLayer * index];
    own[0] = {name + ".lora_A.weight", down};
    own[1] = {name + ".lora_B.weight", up};
    own[2] = {name + ".alpha", Tensor::from(std::vector{alpha}).reshape({})};
  });
  io::write_safetensors(path, tensors, metadata);
}

void TrainedLora::save_for_diffusers(const std::string& path, io::Metadata metadata) const {
  std::vector<io::NamedTensor> tensors;
  Json::Array modules;
  for (size_t index = 0; index < targets_.size(); ++index) {
    const Module& module = model_.reader().module(targets_[index].module());
    const nn::LowRank pair = factors(values_, index);
    // Swapping fc1's halves is its own inverse.
    const Tensor up = nn::reorder_rows(pair.up, reordering(module, model_.config(), true, QkvOrder::banded));
    const int64_t part_rows = module.rows / std::ssize(module.diffusers_names);
    for (int64_t row = 0; row < up.rows(); row += part_rows) {
      const std::string& name = module.diffusers_names.at((pair.first_row + row) / part_rows);
      modules.emplace_back(name);
      tensors.push_back({cat("transformer.", name, ".lora_A.weight"), pair.down});
      tensors.push_back({cat("transformer.", name, ".lora_B.weight"), up.slice_rows(row, row + part_rows)});
    }
  }
  const Json::Object config{
      {"transformer.r", rank_}, {"transformer.lora_alpha", alpha_}, {"transformer.target_modules", modules}};
  metadata["lora_adapter_metadata"] = Json(config).dump();
  metadata["format"] = "pt";
  io::write_safetensors(path, tensors, metadata);
}

}  // namespace halfbyte::models::h3
