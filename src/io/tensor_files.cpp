#include "io/tensor_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <future>
#include <optional>

#include "formats/codecs.h"
#include "io/limits.h"
#include "io/shard_index.h"

namespace halfbyte::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
/// Headers that are parsed at once. Each may take many times its size in memory.
constexpr size_t kMostHeadersAtOnce = 8;
constexpr std::array<std::string_view, 2> kUsualStems{"model", "diffusion_pytorch_model"};

// Hidden files are left out: macOS puts a "._" twin beside each file that it copies.
std::vector<std::string> list_folder(const std::string& folder, std::string_view suffix) {
  std::vector<std::string> paths;
  std::error_code problem;
  for (fs::directory_iterator item(folder, problem), end; !problem && item != end; item.increment(problem)) {
    const std::string name = item->path().filename();
    if (!name.starts_with('.') && name.ends_with(suffix)) paths.push_back(item->path());
  }
  if (problem) fail("cannot read ", folder, ": ", problem.message());
  std::ranges::sort(paths);
  return paths;
}

std::string choose_index(const std::string& folder, const std::vector<std::string>& indexes) {
  for (const std::string_view stem : kUsualStems) {
    const fs::path usual = fs::path(folder) / cat(stem, kIndexSuffix);
    if (path_exists(usual)) return usual;
  }
  if (indexes.size() > 1) fail(folder, " has several indexes, such as ", indexes[0], " and ", indexes[1], "; name one");
  return indexes[0];
}

bool name_matches(const std::string& path, const std::string& pattern) {
  return fnmatch(pattern.c_str(), fs::path(path).filename().c_str(), 0) == 0;
}

/// "model.safetensors" or diffusers' equivalent; empty if neither is among `paths`.
std::string usual_file(const std::vector<std::string>& paths) {
  for (const std::string_view stem : kUsualStems) {
    for (const std::string& path : paths) {
      if (name_matches(path, cat(stem, ".safetensors"))) return path;
    }
  }
  return "";
}

/// "model-00001-of-0000N.safetensors" and the rest, if `paths` hold exactly one such set whole.
std::vector<std::string> numbered_shards(const std::vector<std::string>& paths) {
  constexpr size_t kCountFromEnd = std::string_view("00002.safetensors").size();
  std::map<std::pair<std::string_view, size_t>, std::vector<std::string>> sets;
  for (const std::string_view stem : kUsualStems) {
    for (const std::string& path : paths) {
      if (name_matches(path, cat(stem, "-*-of-[0-9][0-9][0-9][0-9][0-9].safetensors")))
        sets[{stem, std::stoul(path.substr(path.size() - kCountFromEnd))}].push_back(path);
    }
  }
  std::erase_if(sets, [](const auto& set) { return set.second.size() != set.first.second; });
  return sets.size() == 1 ? sets.begin()->second : std::vector<std::string>();
}

/// Saving a model over an older one leaves the older index. transformers prefers model.safetensors to any index, while
/// diffusers prefers the index.
bool is_stale(const ShardIndex& index, const std::vector<std::string>& paths) {
  const std::string single = usual_file(paths);
  if (single.empty() && numbered_shards(paths).empty()) return false;
  if (name_matches(single, "model.safetensors")) return std::ranges::count(index.shards, "model.safetensors") == 0;
  return std::ranges::none_of(
      index.shards, [&](const std::string& shard) { return path_exists(fs::path(index.path).parent_path() / shard); });
}

/// Such as "model_mtp.safetensors": tools put a draft head or a vision tower beside the model so, and vLLM reads it.
bool may_supplement(const std::string& path) {
  return (name_matches(path, "model[-_]*") || name_matches(path, "mtp*")) && !name_matches(path, "*-of-*");
}

[[noreturn]] void fail_no_weights(const std::string& folder) {
  require(list_folder(folder, ".gguf").empty(), folder,
          " holds GGUF files, which are not supported; use a safetensors checkpoint");
  require(!path_exists(folder + "/model_index.json") && !path_exists(folder + "/modular_model_index.json"), folder,
          " is a pipeline of several models; name one of its folders, such as ", folder, "/transformer");
  require(!path_exists(folder + "/diffusion_models"), folder,
          " is a pipeline of several models; name one of its files, such as one in ", folder, "/diffusion_models");
  require(!path_exists(folder + "/snapshots"), folder, " is a Hub cache entry; name a folder under its snapshots/");
  const bool pickled = !list_folder(folder, ".bin").empty() || !list_folder(folder, ".pth").empty();
  fail(folder, " has no .safetensors file", pickled ? "; PyTorch's pickled checkpoints are not supported" : "");
}

/// FastVideo's own export moves the linear layers to this file, which its index leaves out.
void refuse_fastvideo_export(const std::string& folder) {
  const std::string path = fs::path(folder) / "nvfp4_weights.safetensors";
  if (!path_exists(path)) return;
  const SafetensorsFile file(path);
  require(std::ranges::none_of(file.entries(),
                               [](const TensorEntry& one) { return one.name.ends_with("::_nvfp4_weight"); }),
          path,
          " is in FastVideo's packed format, which is not supported. Use the model's NVFP4 release for ComfyUI or "
          "in ModelOpt's format");
}

/// The block of a tensor, such as "model.layers.3", or else its layer.
std::string_view owner_of(std::string_view name) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    const size_t end = name.find_first_not_of("0123456789", dot + 1);
    if (end != std::string_view::npos && end > dot + 1 && name[end] == '.') return name.substr(0, end);
  }
  return name.substr(0, name.rfind('.'));
}

}  // namespace

TensorFiles::TensorFiles(const std::string& path, Shards needed) : path_(path), folder_(path), needed_(needed) {
  require(!path.empty(), "the model's path is empty");
  std::error_code problem;
  if (fs::is_directory(path, problem)) {
    open_folder();
  } else {
    folder_ = fs::path(path).has_parent_path() ? fs::path(path).parent_path() : ".";
    is_single_file_ = !path.ends_with(kIndexSuffix);
    if (is_single_file_) {
      add_shards({path});
    } else {
      open_index(ShardIndex(path));
    }
  }
  list_tensors();
}

void TensorFiles::add_shards(const std::vector<std::string>& paths) {
  require(std::ssize(shards_) + std::ssize(paths) <= kMostShards, path_, " has more shards than the limit of ",
          kMostShards);
  for (size_t first = 0; first < paths.size(); first += kMostHeadersAtOnce) {
    std::vector<std::future<SafetensorsFile>> files;
    for (size_t index = first; index < std::min(first + kMostHeadersAtOnce, paths.size()); ++index) {
      // One that gets no thread is read by this one.
      files.push_back(std::async(index == first ? std::launch::deferred : std::launch::async | std::launch::deferred,
                                 [&paths, index] { return SafetensorsFile(paths[index]); }));
    }
    for (auto& file : files) tensor_count_ += std::ssize(shards_.emplace_back(file.get()).entries());
    require(tensor_count_ <= kMostTensors, path_, " has more tensors than the limit of ", kMostTensors);
  }
}

void TensorFiles::open_folder() {
  refuse_fastvideo_export(folder_);
  const std::vector<std::string> paths = list_folder(folder_, ".safetensors");
  if (const std::vector<std::string> indexes = list_folder(folder_, kIndexSuffix); !indexes.empty()) {
    const ShardIndex index(choose_index(folder_, indexes));
    if (!is_stale(index, paths)) {
      open_index(index);
      return;
    }
    notes_.push_back(cat(index.path, " describes another save of the model, and is not used; name it to use it"));
  }
  if (paths.empty()) fail_no_weights(folder_);
  const std::string single = usual_file(paths);
  std::vector<std::string> main = single.empty() ? numbered_shards(paths) : std::vector{single};
  if (main.empty()) {
    std::ranges::remove_copy_if(paths, std::back_inserter(main),
                                [](const std::string& path) { return name_matches(path, "adapter*"); });
  }
  add_shards(main.empty() ? paths : main);
  if (main.empty()) return;
  for (const std::string& path : paths) {
    if (std::ranges::count(main, path) > 0) continue;
    if (may_supplement(path) && !repeats_a_tensor(SafetensorsFile(path))) {
      add_shards({path});
    } else {
      notes_.push_back(cat(path, " is no part of the model, and is not read"));
    }
  }
}

bool TensorFiles::repeats_a_tensor(const SafetensorsFile& other) const {
  return std::ranges::any_of(other.entries(), [&](const TensorEntry& entry) {
    return std::ranges::any_of(shards_, [&](const SafetensorsFile& file) { return file.find(entry.name) != nullptr; });
  });
}

void TensorFiles::open_index(const ShardIndex& index) {
  std::vector<std::string> paths;
  std::vector<std::optional<size_t>> opened;  // where each of the index's shards will be in `shards_`
  for (const std::string& shard : index.shards) {
    const std::string path = fs::path(folder_) / shard;
    const bool exists = path_exists(path);
    require(exists || needed_ == Shards::some, path, " is missing, although ", index.path, " names it; download it");
    opened.push_back(exists ? std::optional(paths.size()) : std::nullopt);
    if (exists) paths.push_back(path);
  }
  add_shards(paths);
  std::vector<std::pair<std::string_view, size_t>> misplaced;
  for (const auto& [tensor, shard] : index.places) {
    if (const std::optional<size_t> file = opened[shard]; !file) {
      left_out_.emplace(owner_of(tensor));
    } else if (shards_[*file].find(tensor) == nullptr) {
      misplaced.emplace_back(tensor, *file);
    }
  }
  if (misplaced.empty()) return;
  // Quantisers and trainers copy the base model's index, of which transformers reads only the shards' names. They
  // move tensors, rename `weight` to `weight_packed`, and drop draft heads and vision towers. Any other absence is
  // damage.
  std::set<std::string_view> stored;
  for (const SafetensorsFile& file : shards_) {
    for (const TensorEntry& entry : file.entries()) stored.insert(entry.name);
  }
  for (const auto& [tensor, shard] : misplaced) {
    const bool is_optional = tensor.find("mtp.") != std::string::npos || tensor.find("visual.") != std::string::npos;
    require(is_optional || stored.contains(tensor) || stored.contains(cat(tensor, "_packed")), shards_[shard].path(),
            ": ", tensor, " is missing, although ", index.path, " puts it there");
  }
  notes_.push_back(cat(index.path, " is out of date: ", misplaced.size(), " tensor(s), such as ", misplaced[0].first,
                       ", are not where it says"));
}

void TensorFiles::list_tensors() {
  for (const SafetensorsFile& file : shards_) {
    metadata_.insert(file.metadata().begin(), file.metadata().end());
    for (const TensorEntry& entry : file.entries()) {
      if (!left_out_.contains(owner_of(entry.name))) places_.push_back({&file, &entry});
    }
  }
  require(!places_.empty(), path_,
          left_out_.empty() ? " holds no tensors" : " holds too few of its shards for a whole layer");
  std::ranges::stable_sort(places_, {}, [](const Place& place) { return std::string_view(place.entry->name); });
  for (const Place& place : places_) {
    if (!names_.empty() && names_.back() == place.entry->name) {
      fail(place.entry->name, " is a duplicate: it is in both ", places_[names_.size() - 1].file->path(), " and ",
           place.file->path(), ". If these are different models, name the file that you want");
    }
    names_.push_back(place.entry->name);
  }
}

void TensorFiles::require_unchanged() const {
  for (const SafetensorsFile& file : shards_) file.require_unchanged();
}

int64_t TensorFiles::file_bytes() const {
  int64_t total = 0;
  for (const SafetensorsFile& file : shards_) total += file.file_bytes();
  return total;
}

const TensorFiles::Place* TensorFiles::place_of(std::string_view name) const {
  const auto found = std::lower_bound(names_.begin(), names_.end(), name);
  return found != names_.end() && *found == name ? &places_[static_cast<size_t>(found - names_.begin())] : nullptr;
}

std::vector<std::string> TensorFiles::names_under(std::string_view prefix) const {
  const auto first = std::lower_bound(names_.begin(), names_.end(), prefix);
  return {first, std::find_if(first, names_.end(), [&](const std::string& name) { return !name.starts_with(prefix); })};
}

const TensorEntry* TensorFiles::find(std::string_view name) const {
  const Place* place = place_of(name);
  return place == nullptr ? nullptr : place->entry;
}

const TensorEntry& TensorFiles::entry(std::string_view name) const { return *known_place(name).entry; }

const SafetensorsFile& TensorFiles::file_of(std::string_view name) const { return *known_place(name).file; }

const TensorFiles::Place& TensorFiles::known_place(std::string_view name) const {
  const Place* place = place_of(name);
  if (place == nullptr && left_out_.contains(owner_of(name))) {
    fail(path_, ": ", name, " is missing: the index puts ", owner_of(name),
         " in a shard that is not there; download it");
  }
  if (place == nullptr) refuse(name, " is missing");
  return *place;
}

Tensor TensorFiles::bytes(std::string_view name, int64_t begin, int64_t count) const {
  return file_of(name).bytes(entry(name), begin, count);
}

Tensor TensorFiles::floats(std::string_view name) const {
  const TensorEntry& found = entry(name);
  if (!is_wide_float(found) && !is_fp8(found) && found.dtype != DType::e8m0) {
    refuse(name, " is ", found.type, ", but a floating-point type is needed");
  }
  const Tensor stored = tensor(name);
  Tensor values = Tensor::empty(found.shape, DType::f32);
  decode_floats(stored.data(), stored.dtype(), values.size(), values.data<float>());
  return values;
}

std::string TensorFiles::where(std::string_view name) const {
  const Place* place = place_of(name);
  if (place != nullptr) return cat(place->file->path(), ": ", name);
  return cat(shards_.size() == 1 ? shards_[0].path() : path_, ": ", name);
}

bool is_wide_float(const TensorEntry& entry) {
  return entry.dtype == DType::bf16 || entry.dtype == DType::f16 || entry.dtype == DType::f32 ||
         entry.dtype == DType::f64;
}

bool is_fp8(const TensorEntry& entry) { return entry.dtype == DType::e4m3 || entry.dtype == DType::e5m2; }

std::string describe(const TensorEntry& entry) { return cat(entry.type, " ", entry.shape); }

void decode_floats(const void* source, DType dtype, int64_t count, float* values) {
  const auto* bytes = static_cast<const uint8_t*>(source);
  if (dtype == DType::e4m3) {
    for (int64_t i = 0; i < count; ++i) values[i] = decode_e4m3(bytes[i]);
  } else if (dtype == DType::e5m2) {
    for (int64_t i = 0; i < count; ++i) values[i] = decode_e5m2(bytes[i]);
  } else if (dtype == DType::e8m0) {
    for (int64_t i = 0; i < count; ++i) values[i] = decode_e8m0(bytes[i]);
  } else {
    load_floats(source, dtype, count, values);
  }
}

bool path_exists(const std::string& path) {
  std::error_code problem;
  return fs::exists(fs::symlink_status(path, problem));
}

}  // namespace halfbyte::io
