#include "models/h3/reader.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/transfer.h"
#include "formats/linear_weights.h"
#include "io/survey.h"
#include "nn/load_linear.h"

namespace halfbyte::models::h3 {
namespace {

/// ComfyUI pads FP4 matrices to multiples of this.
constexpr int64_t kPadding = 16;

}  // namespace

LinearWeights reordered(LinearWeights layer, const std::vector<RowRun>& runs, ThreadPool& threads) {
  if (runs.empty()) return layer;
  std::vector<RowRange> ranges;
  ranges.reserve(runs.size());
  for (const RowRun& run : runs) ranges.push_back({&layer.matrix, run.begin, run.end});
  layer.matrix = gather_rows(ranges, threads);
  layer.bias = reorder_rows(layer.bias, runs);
  return layer;
}

Tensor reorder_rows(const Tensor& tensor, const std::vector<RowRun>& runs) {
  if (!tensor || runs.empty()) return tensor;
  std::vector<Tensor> parts;
  parts.reserve(runs.size());
  for (const RowRun& run : runs) parts.push_back(tensor.slice_rows(run.begin, run.end));
  return join_rows(parts);
}

Reader::Reader(io::Checkpoint checkpoint, std::optional<QkvOrder> chosen_order)
    : checkpoint_(std::move(checkpoint)), layout_(find_layout(checkpoint_, chosen_order)) {
  for (const Module& module : modules_of(config())) {
    if (has(module)) check_shapes(module);
    modules_.emplace(module.name, module);
  }
  refuse_strangers();
}

const Module& Reader::module(std::string_view name) const {
  const auto found = modules_.find(name);
  require(found != modules_.end(), checkpoint_.path(), " has no module named '", name, "'");
  return found->second;
}

std::vector<std::string> Reader::stored_names(const Module& module) const {
  std::vector<std::string> names = layout_.has_diffusers_names ? module.diffusers_names : std::vector{module.name};
  for (std::string& name : names) name.insert(0, layout_.prefix);
  return names;
}

bool Reader::has(const Module& module) const {
  const std::vector<std::string> names = stored_names(module);
  return std::all_of(names.begin(), names.end(), [&](const std::string& name) {
    return checkpoint_.has_layer(name) || checkpoint_.has(name + ".weight");
  });
}

void Reader::check_shapes(const Module& module) const {
  const std::vector<std::string> names = stored_names(module);
  const int64_t rows = module.rows / std::ssize(names);
  for (const std::string& name : names) {
    const bool is_gain = module.kind == Module::Kind::gain;
    const bool is_layer = checkpoint_.has_layer(name);
    const Shape expected = is_gain ? Shape{rows} : Shape{rows, module.cols};
    const Shape found = is_layer ? Shape{checkpoint_.info(name).rows, checkpoint_.info(name).cols}
                                 : checkpoint_.shape(name + ".weight");
    const bool is_padded = is_layer && is_fp4(checkpoint_.info(name).format) &&
                           found == Shape{round_up(rows, kPadding), round_up(module.cols, kPadding)};
    require(found == expected || is_padded, checkpoint_.path(), ": ", name, ".weight is ", found,
            ", but the model's other tensors need ", expected);
    if (is_gain) continue;
    require(is_layer, checkpoint_.path(), ": ", name, ".weight is neither floating-point nor quantised with scales");
    require(!module.has_bias() || checkpoint_.info(name).has_bias, checkpoint_.path(), ": ", name, ".bias is missing");
  }
}

void Reader::refuse_strangers() const {
  std::set<std::string, std::less<>> known;
  for (const auto& [name, module] : modules_) {
    for (const std::string& stored : stored_names(module))
      known.insert(module.kind == Module::Kind::gain ? stored + ".weight" : stored);
  }
  for (const std::string_view name : {kTimeTable, kRopeFrequencies}) known.insert(cat(layout_.prefix, name));
  // Records of how a pruned model's table was made, which play no part in a run.
  for (const std::string_view name : {"adaln_basis", "adaln_mean", "silu_t_emb_grid", "time_embedder"}) {
    if (config().is_pruned()) known.insert(cat(layout_.prefix, name));
  }
  for (const std::string_view key : checkpoint_.names()) {
    if (!key.starts_with(layout_.prefix) || known.contains(key) || io::is_file_marker(key) ||
        io::is_calibration_record(key))
      continue;
    bool has_owner = false;
    for (size_t dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.', dot + 1))
      has_owner |= known.contains(key.substr(0, dot));
    require(has_owner && key.find(".lora_") == std::string_view::npos, checkpoint_.path(), ": ", key,
            " is no tensor of an H3 denoiser. Running without it would not be this model");
  }
}

void Reader::require_whole() const {
  std::vector<std::string> missing;
  for (const auto& [name, module] : modules_) {
    if (has(module)) continue;
    for (const std::string& stored : stored_names(module)) {
      if (!checkpoint_.has_layer(stored)) missing.push_back(stored + ".weight");
    }
  }
  if (!missing.empty()) {
    fail(checkpoint_.path(), " is not a whole H3 denoiser: ", missing[0],
         missing.size() > 1 ? cat(" and ", missing.size() - 1, " more weights are") : " is", " missing");
  }
  const Json& json = checkpoint_.config();
  if (!json["_class_name"].string_or("").starts_with("MiniMaxH3") || checkpoint_.is_single_file()) return;
  const int64_t promised = json["num_layers"].integer_or(config().blocks);
  require(promised == config().blocks, checkpoint_.path(), " holds ", config().blocks,
          " blocks, but its config.json has num_layers ", promised);
}

std::vector<io::LayerInfo> Reader::infos(std::string_view name) const {
  std::vector<io::LayerInfo> parts;
  for (const std::string& stored : stored_names(module(name))) parts.push_back(checkpoint_.info(stored));
  return parts;
}

int64_t Reader::bytes(std::string_view name) const {
  if (!has(module(name))) return 0;
  // Beside the codes and block scales: up to three f32 for each row, one for each column, and alignment.
  constexpr int64_t kAlignmentBytes = 2048;
  int64_t total = 0;
  for (const io::LayerInfo& part : infos(name))
    total += part.resident_bytes + 4 * (3 * part.rows + part.cols) + kAlignmentBytes;
  return total;
}

std::vector<LinearWeights> Reader::linear(std::string_view name, ThreadPool& threads) const {
  const Module& layer = module(name);
  const std::vector<std::string> names = stored_names(layer);
  const std::vector<RowRun> runs = reordering(layer, config(), layout_.has_diffusers_names, layout_.qkv_order);
  std::vector<LinearWeights> parts;
  for (const std::string& stored : names) {
    const io::LayerRequest size{layer.rows / std::ssize(names), layer.cols};
    parts.push_back(reordered(checkpoint_.linear(stored, threads, size), runs, threads));
    parts.back().full_precision |= layer.runs_in_f32();
  }
  return parts;
}

nn::Linear Reader::load(Context& ctx, std::string_view name) const {
  const Module& layer = module(name);
  if (layer.runs_in_f32() || !reordering(layer, config(), layout_.has_diffusers_names, layout_.qkv_order).empty()) {
    nn::Linear changed(ctx, linear(name, ctx.threads()));
    upload_all(ctx, changed.tensors());
    return changed;
  }
  const std::vector<std::string> names = stored_names(layer);
  std::vector<nn::StoredPart> parts;
  parts.reserve(names.size());
  for (const std::string& stored : names) parts.push_back({stored, layer.rows / std::ssize(names)});
  return nn::load_linear(ctx, checkpoint_, parts, layer.cols);
}

Tensor Reader::gain(std::string_view name) const {
  const Module& norm = module(name);
  return checkpoint_.floats(stored_names(norm)[0] + ".weight", {norm.rows});
}

Tensor Reader::time_table() const {
  return checkpoint_.floats(cat(layout_.prefix, kTimeTable), {config().time_table_rows, config().time_width});
}

std::vector<float> Reader::rope_frequencies() const {
  const int64_t count = config().rope_frequencies;
  const std::string name = cat(layout_.prefix, kRopeFrequencies);
  if (checkpoint_.has(name)) return checkpoint_.floats(name, {count}).floats();
  return usual_rope_frequencies(config());
}

Tensor Reader::dense(std::string_view name, ThreadPool& threads) const {
  if (name == kTimeTable) return time_table();
  if (name == kRopeFrequencies) return Tensor::from(rope_frequencies());
  const bool is_bias = name.ends_with(".bias");
  require(is_bias || name.ends_with(".weight"), checkpoint_.path(), " has no tensor named '", name, "'");
  const Module& owner = module(name.substr(0, name.rfind('.')));
  require(!is_bias || owner.has_bias(), checkpoint_.path(), ": ", owner.name, " has no bias");
  if (owner.kind == Module::Kind::gain) return gain(owner.name);
  std::vector<Tensor> parts;
  for (const LinearWeights& part : linear(owner.name, threads))
    parts.push_back(is_bias ? part.bias.clone() : effective_weight(part, threads));
  return join_rows(parts);
}

}  // namespace halfbyte::models::h3
