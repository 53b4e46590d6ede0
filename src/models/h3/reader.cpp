#include "models/h3/reader.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
#include "formats/linear_weights.h"
#include "io/survey.h"

namespace halfbyte::models::h3 {

Reader::Reader(io::Checkpoint checkpoint, std::optional<QkvOrder> chosen_order)
    : checkpoint_(std::move(checkpoint)), layout_(find_layout(checkpoint_, chosen_order)) {
  for (const Module& module : modules_of(config())) {
    if (has(module)) {
      for (const nn::TensorSpec& spec : tensors(module)) nn::check_stored(checkpoint_, spec);
    }
    modules_.emplace(module.name, module);
  }
  refuse_unknown_tensors();
}

const Module& Reader::module(std::string_view name) const {
  const auto found = modules_.find(name);
  require(found != modules_.end(), checkpoint_.path(), " has no module named '", name, "'");
  return found->second;
}

bool Reader::has(const Module& module) const {
  return std::ranges::all_of(tensors(module),
                             [&](const nn::TensorSpec& spec) { return nn::is_stored(checkpoint_, spec); });
}

void Reader::refuse_unknown_tensors() const {
  std::set<std::string, std::less<>> known;
  for (const nn::TensorSpec& spec : tensors_of(layout_)) known.insert(spec.stored);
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
    for (const nn::TensorSpec& spec : tensors(module)) {
      if (!nn::is_stored(checkpoint_, spec)) missing.push_back(spec.is_layer() ? spec.stored + ".weight" : spec.stored);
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
  for (const nn::TensorSpec& spec : tensors(module(name))) parts.push_back(checkpoint_.info(spec.stored));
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
  std::vector<LinearWeights> parts;
  for (const nn::TensorSpec& spec : tensors(module(name))) parts.push_back(nn::read_layer(checkpoint_, spec, threads));
  return parts;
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
