#include "nn/loader.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "core/error.h"
#include "core/transfer.h"
#include "formats/linear_weights.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"
#include "nn/stored_fp4.h"
#include "nn/weight_store.h"

namespace halfbyte::nn {
namespace {

Tensor to_bf16(const Tensor& matrix, ThreadPool& threads) {
  Tensor rounded = Tensor::empty(matrix.shape(), DType::bf16);
  threads.run(matrix.rows(), [&](int64_t row, int /*worker*/) {
    copy(matrix.slice_rows(row, row + 1).to(DType::bf16), rounded.slice_rows(row, row + 1));
  });
  return rounded;
}

bool is_same_dense_matrix(const io::Checkpoint& checkpoint, const std::string& a, const std::string& b) {
  const auto is_dense = [&](const std::string& name) { return checkpoint.stored(name).tensors().size() == 1; };
  if (!is_dense(a) || !is_dense(b)) return false;
  const io::TensorEntry& first = checkpoint.entry(checkpoint.stored(a).codes);
  const io::TensorEntry& second = checkpoint.entry(checkpoint.stored(b).codes);
  if (first.dtype != second.dtype || first.shape != second.shape) return false;
  const auto bytes = [&](const io::TensorEntry& entry) { return checkpoint.files().bytes(entry.name, 0, entry.bytes); };
  return std::memcmp(bytes(first).data(), bytes(second).data(), static_cast<size_t>(first.bytes)) == 0;
}

}  // namespace

struct Loader::State {
  Context& ctx;
  io::Checkpoint checkpoint;
  TensorTable table;
  LoaderOptions options;
  std::map<std::string_view, const TensorSpec*> by_name{};
  std::map<std::string_view, Specs> by_group{};
  Footprint footprint{};
  int64_t reached = 0;
  std::optional<LinearWeights> embedding{};

  const TensorSpec& with_role(TensorRole role) const {
    const auto found = std::ranges::find(table, role, &TensorSpec::role);
    HB_ASSERT(found != table.end());
    return *found;
  }

  /// A bf16 GEMM would round f16 weights on every call, so those that stay are rounded once.
  bool rounds(const TensorSpec& spec) const {
    return options.storage == Storage::resident && ctx.dtype() == DType::bf16 && !spec.full_precision &&
           checkpoint.stored(spec.stored_name()).code_dtype == DType::f16;
  }
};

Loader::Loader(Context& ctx, io::Checkpoint checkpoint, TensorTable table, LoaderOptions options)
    : state_(std::make_shared<State>(State{ctx, std::move(checkpoint), std::move(table), std::move(options)})) {
  for (const TensorSpec& spec : state_->table) {
    state_->by_name.emplace(spec.name, &spec);
    if (!spec.group.empty()) state_->by_group[spec.group].push_back(&spec);
  }
}

Loader Loader::under(std::string_view prefix) const {
  Loader inner = *this;
  inner.prefix_ += prefix;
  return inner;
}

Context& Loader::context() const { return state_->ctx; }
const io::Checkpoint& Loader::checkpoint() const { return state_->checkpoint; }
const Footprint& Loader::footprint() const { return state_->footprint; }
bool Loader::quantizes() const { return state_->options.quantizes; }

bool Loader::has(std::string_view name) const { return state_->by_name.contains(cat(prefix_, name)); }

const TensorSpec& Loader::spec(std::string_view name) const {
  const auto found = state_->by_name.find(cat(prefix_, name));
  require(found != state_->by_name.end(), checkpoint().path(), ": the model's table has no tensor named '", prefix_,
          name, "'");
  return *found->second;
}

Loader::Specs Loader::group(std::string_view name) const {
  const auto found = state_->by_group.find(cat(prefix_, name));
  return found == state_->by_group.end() ? Specs{&spec(name)} : found->second;
}

const TensorSpec& Loader::reach(const TensorSpec& spec) const {
  state_->reached = std::max<int64_t>(state_->reached, &spec - state_->table.data());
  if (state_->options.progress) state_->options.progress(state_->reached, std::ssize(state_->table));
  return spec;  // NOLINT(bugprone-return-const-ref-from-parameter): it lies in the table
}

Tensor Loader::read_floats(std::string_view name) const {
  const TensorSpec& entry = reach(spec(name));
  Tensor values = checkpoint().floats(entry.stored_name(), entry.shape);
  if (entry.offset == 0) return values;
  for (int64_t i = 0; i < values.size(); ++i) values.data<float>()[i] += entry.offset;
  return values;
}

LinearWeights Loader::read(const TensorSpec& spec) const {
  LinearWeights layer = nn::read_layer(checkpoint(), spec, context().threads());
  if (state_->rounds(spec)) layer.matrix.codes = to_bf16(layer.matrix.codes, context().threads());
  return layer;
}

LinearWeights Loader::read_layer(std::string_view name) const { return read(reach(spec(name))); }

std::vector<LinearWeights> Loader::read_group(std::string_view name) const {
  std::vector<LinearWeights> layers;
  for (const TensorSpec* spec : group(name)) layers.push_back(read(reach(*spec)));
  return layers;
}

Tensor Loader::read_dense(std::string_view name) const {
  Tensor weight = effective_weight(read_layer(name), context().threads());
  for (const LowRank& update : take_loras(name, weight.shape())) merge(update, weight);
  return weight;
}

std::vector<LowRank> Loader::take_loras(std::string_view name, const Shape& shape) const {
  LoraSet* loras = state_->options.loras;
  return loras == nullptr ? std::vector<LowRank>() : loras->take(cat(prefix_, name), shape);
}

std::vector<LinearWeights> Loader::fetch(const Specs& specs) const {
  const auto runs_as_stored = [&](const TensorSpec* spec) {
    return spec->row_order.empty() && !spec->full_precision && !state_->rounds(*spec);
  };
  const bool may_quantize = quantizes() && specs[0]->role == TensorRole::projection;
  if (context().device().is_gpu() && !may_quantize && std::ranges::all_of(specs, runs_as_stored)) {
    std::vector<StoredPart> parts;
    for (const TensorSpec* spec : specs) parts.push_back({spec->stored_name(), spec->shape[0]});
    if (auto joined = read_to_device(context(), checkpoint(), parts, specs[0]->shape[1], state_->options.storage)) {
      for (const TensorSpec* spec : specs) check_stored(checkpoint(), *spec);
      return {std::move(*joined)};
    }
  }
  std::vector<LinearWeights> layers;
  for (const TensorSpec* spec : specs) layers.push_back(read(*spec));
  const auto is_bare = [&](const LinearWeights& layer) {
    return layer.matrix.format == Format::dense && can_join(layers[0].matrix, layer.matrix) && !layer.bias &&
           !layer.pre_quant_scale && !layer.rotation;
  };
  if (!may_quantize || !std::ranges::all_of(layers, is_bare)) return layers;
  std::vector<RowRange> ranges;
  ranges.reserve(layers.size());
  for (const LinearWeights& layer : layers) ranges.push_back({&layer.matrix, 0, layer.matrix.rows});
  return {quantize_if_asked({gather_rows(ranges, context().threads())})};
}

LinearWeights Loader::quantize_if_asked(LinearWeights layer) const {
  if (quantizes() && layer.matrix.format == Format::dense && has_whole_tiles(layer.matrix.rows, layer.matrix.cols))
    layer.matrix = quantize_on_device(context(), layer.matrix, state_->options.storage);
  return layer;
}

Linear Loader::linear_of(const std::vector<std::string_view>& names) const {
  Specs specs;
  for (const std::string_view name : names) {
    for (const TensorSpec* spec : group(name)) specs.push_back(&reach(*spec));
  }
  Linear layer = with_loras(place(Linear(context(), fetch(specs))), specs);
  const auto entries = std::make_shared<TensorTable>();
  for (const TensorSpec* spec : specs) entries->push_back(*spec);
  layer.set_specs(entries);
  return layer;
}

Linear Loader::with_loras(Linear layer, const Specs& specs) const {
  if (state_->options.loras == nullptr) return layer;
  std::vector<LowRank> updates;
  int64_t first_row = 0;
  for (const TensorSpec* spec : specs) {
    for (LowRank& update : state_->options.loras->take(spec->name, spec->shape)) {
      update.reorder(spec->row_order);
      update.first_row = first_row;
      updates.push_back(std::move(update));
    }
    first_row += spec->shape[0];
  }
  if (updates.empty()) return layer;
  Lora lora = join_loras(updates, layer.outputs(), context().dtype(), &context().threads());
  move_to_device(tensors_of(lora));
  layer.set_lora(lora);
  return layer;
}

// A tied model stores the matrix under either name or under both. If the two differ, as when only the head is
// quantised, each is used for its own job, as in transformers.
QuantMatrix Loader::embedding() const {
  if (!state_->embedding) {
    TensorSpec table = reach(state_->with_role(TensorRole::embedding));
    const TensorSpec& head = state_->with_role(TensorRole::head);
    if (head.tied && !is_stored(checkpoint(), table) && is_stored(checkpoint(), head))
      table.stored = head.stored_name();
    state_->embedding = fetch({&table})[0];
    state_->embedding->matrix = place(state_->embedding->matrix);
  }
  return state_->embedding.value().matrix;
}

Linear Loader::head() const {
  const TensorSpec& head = reach(state_->with_role(TensorRole::head));
  const TensorSpec& table = state_->with_role(TensorRole::embedding);
  const bool is_shared = head.tied && (!is_stored(checkpoint(), head) || !is_stored(checkpoint(), table) ||
                                       is_same_dense_matrix(checkpoint(), head.stored_name(), table.stored_name()));
  if (!is_shared) return with_loras(place(Linear(context(), fetch({&head}))), {&head});
  const int64_t counted = embedding().bytes();
  Linear layer = place(Linear(context(), {state_->embedding.value()}));
  state_->footprint.bytes -= counted;
  return with_loras(std::move(layer), {&head});
}

void Loader::move_to_device(std::vector<Tensor*> tensors) const {
  if (state_->options.storage == Storage::arena) return upload_all(context(), std::move(tensors));
  std::erase_if(tensors, [&](const Tensor* tensor) { return !*tensor || tensor->device() == context().device(); });
  move_together(context(), tensors);
}

Tensor Loader::place(Tensor tensor) const {
  move_to_device({&tensor});
  count({tensor.bytes()});
  return tensor;
}

QuantMatrix Loader::place(QuantMatrix matrix) const {
  move_to_device(matrix.tensors());
  count({matrix.bytes()});
  return matrix;
}

Linear Loader::place(Linear layer) const {
  move_to_device(layer.tensors());
  const std::vector<Recipe> recipes = layer.recipes();
  count({layer.bytes(), {recipes.begin(), recipes.end()}});
  return layer;
}

void Loader::count(const Footprint& more) const {
  state_->footprint.bytes += more.bytes;
  state_->footprint.recipes.insert(more.recipes.begin(), more.recipes.end());
}

void Loader::require_no_others(const std::function<bool(std::string_view name)>& may_ignore) const {
  // The checkpoint does not see layers that go straight to the device, nor experts that stream.
  std::set<std::string, std::less<>> known;
  for (const TensorSpec& spec : state_->table) {
    if (spec.is_stack()) known.insert(spec.stored_name());
    if (!spec.is_layer() || !checkpoint().has_layer(spec.stored_name())) continue;
    for (std::string& name : checkpoint().stored(spec.stored_name()).tensors()) known.insert(std::move(name));
  }
  checkpoint().require_all_used([&](std::string_view name) { return known.contains(name) || may_ignore(name); });
}

}  // namespace halfbyte::nn
