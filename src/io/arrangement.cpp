#include "io/arrangement.h"

#include <algorithm>

#include "io/tensor_files.h"

namespace halfbyte::io {

std::vector<const StoredLayer*> SourceLayer::parts() const {
  if (pieces.empty()) return {stored};
  std::vector<const StoredLayer*> all;
  for (const RowPiece& piece : pieces) {
    if (std::ranges::count(all, piece.layer) == 0) all.push_back(piece.layer);
  }
  return all;
}

Arrangement::Arrangement(const Checkpoint& source) : source_(source) {
  for (const std::string& name : source.layers())
    layers_.emplace(name, SourceLayer{source.stored(name), &source.stored(name)});
}

std::string Arrangement::name_in_output(const std::string& tensor) const {
  for (size_t end = tensor.size(); end != std::string::npos && end > 0; end = tensor.rfind('.', end - 1)) {
    const auto found = names_.find(tensor.substr(0, end));
    if (found == names_.end()) continue;
    return found->second.empty() ? tensor.substr(std::min(end + 1, tensor.size())) : found->second + tensor.substr(end);
  }
  return tensor;
}

void Arrangement::rename(std::map<std::string, std::string> names) {
  names_ = std::move(names);
  std::map<std::string, SourceLayer> renamed;
  for (auto& [name, layer] : layers_) {
    layer.name = name_in_output(name);
    require(renamed.emplace(layer.name, layer).second, source_.path(), ": two layers would be named ", layer.name);
  }
  layers_ = std::move(renamed);
}

void Arrangement::assemble(const std::string& name, const std::vector<RowPiece>& pieces) {
  SourceLayer whole{*pieces.at(0).layer, pieces[0].layer, pieces};
  const std::vector<const StoredLayer*> parts = whole.parts();
  whole.name = name;
  whole.info.rows = 0;
  whole.part_rows.clear();
  for (const StoredLayer* part : parts) {
    const LayerInfo& info = part->info;
    const bool is_alike = part->format_name() == whole.format_name() && part->code_dtype == whole.code_dtype &&
                          part->block_cols == whole.block_cols && info.rotation_group == whole.info.rotation_group &&
                          part->group_scale_dtype == whole.group_scale_dtype;
    const bool has_own_input = info.has_pre_quant_scale || info.rotation_rounds > 0;
    require(!info.has_bias && info.experts == 0, source_.files().where(part->codes),
            " has a bias or is a stack, so its rows cannot be put in the order of ", name);
    require(parts.size() == 1 || (is_alike && !has_own_input), source_.files().where(part->codes),
            " cannot be joined into ", name,
            ", as the parts differ in format or each transform their input. Convert --to bf16, and quantise that");
    whole.info.rows += info.rows;
    whole.info.full_precision |= info.full_precision;
    std::ranges::copy(part->part_rows, std::back_inserter(whole.part_rows));
    if (part != parts[0]) std::ranges::copy(part->tensors(), std::back_inserter(whole.others));
    layers_.erase(part->name);
  }
  layers_.emplace(name, std::move(whole));
}

bool Arrangement::split_experts(const std::string& experts, int64_t block_cols) {
  const TensorEntry* gate_up = source_.files().find(experts + ".gate_up_proj");
  const TensorEntry* down = source_.files().find(experts + ".down_proj");
  if (gate_up == nullptr || down == nullptr || source_.files().names_under(experts + ".").size() != 2) return false;
  if (!is_wide_float(*gate_up) || !is_wide_float(*down) || down->shape.size() != 3 || down->bytes == 0) return false;
  const int64_t count = down->shape[0];
  const int64_t hidden = down->shape[1];
  const int64_t width = down->shape[2];
  if (gate_up->shape != Shape{count, 2 * width, hidden} || hidden % block_cols != 0 || width % block_cols != 0)
    return false;

  const auto split = [&](const TensorEntry& entry, std::initializer_list<const char*> names) {
    const int64_t cols = entry.shape[2];
    const int64_t rows = entry.shape[1] / std::ssize(names);
    const StoredLayer& stack = stacks_.emplace_back(StoredLayer{.name = entry.name,
                                                                .info = {.rows = rows, .cols = cols},
                                                                .codes = entry.name,
                                                                .code_dtype = entry.dtype.value_or(DType::f32),
                                                                .stored_rows = count * entry.shape[1],
                                                                .stored_cols = cols});
    for (int64_t expert = 0, row = 0; expert < count; ++expert) {
      for (const char* name : names) {
        SourceLayer layer{stack, &stack, {{&stack, row, row + rows}}};
        layer.name = cat(experts, ".", expert, ".", name);
        layers_.emplace(layer.name, layer);
        row += rows;
      }
    }
  };
  split(*gate_up, {"gate_proj", "up_proj"});
  split(*down, {"down_proj"});
  return true;
}

}  // namespace halfbyte::io
