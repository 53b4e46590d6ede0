#include "io/dialects/dialects.h"

#include <algorithm>

namespace halfbyte::io {

std::vector<Scheme> group_by_scheme(const WrittenLayers& layers, Json (*describe)(const StoredLayer& layer)) {
  std::vector<Scheme> schemes;
  std::map<std::string, size_t> index_of;
  for (const StoredLayer* layer : layers.quantised) {
    Json description = describe(*layer);
    const auto [found, is_new] = index_of.emplace(description.dump(), schemes.size());
    if (is_new) schemes.push_back({std::move(description), {}});
    schemes[found->second].layers.emplace_back(layer->name);
  }
  std::ranges::stable_sort(schemes, std::greater<>(), [](const Scheme& scheme) { return scheme.layers.size(); });
  return schemes;
}

std::optional<std::string> strip_suffix(std::string_view tensor, std::initializer_list<std::string_view> suffixes) {
  for (const std::string_view suffix : suffixes) {
    if (tensor.ends_with(suffix)) return std::string(tensor.substr(0, tensor.size() - suffix.size()));
  }
  return std::nullopt;
}

std::string if_present(const TensorFiles& files, std::string name) { return files.has(name) ? std::move(name) : ""; }

bool holds_codes(const TensorEntry* entry) {
  return entry != nullptr && entry->type != "BOOL" &&
         (entry->dtype == DType::u8 || entry->dtype == DType::i8 || is_fp8(*entry));
}

}  // namespace halfbyte::io
