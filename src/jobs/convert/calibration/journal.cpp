#include "jobs/convert/calibration/journal.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "core/error.h"
#include "io/tensor_files.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRunFile = "calibration-run.json";
constexpr const char* kSuffix = ".safetensors";

/// Calls `visit(suffix, tensor)` for each tensor of a layer.
template <class Layer, class Visit>
void for_each_tensor(Layer& layer, const Visit& visit) {
  visit(".codes", layer.rows.codes);
  visit(".block_scales", layer.rows.block_scales);
  visit(".global_scales", layer.rows.global_scales);
  visit(".pairs", layer.rotation.pairs);
  visit(".theta", layer.rotation.theta);
  visit(".channel_scales", layer.rotation.channel_scales);
}

std::vector<fs::path> files_of_work(const std::string& folder) {
  std::vector<fs::path> files;
  std::error_code problem;
  for (fs::directory_iterator item(folder, problem), end; !problem && item != end; item.increment(problem)) {
    if (item->path().extension() == kSuffix) files.push_back(item->path());
  }
  return files;
}

bool describes(const std::string& path, const Json& run) {
  try {
    return Json::read_file(path).dump() == run.dump();
  } catch (const Error&) {  // a power cut can leave it empty
    return false;
  }
}

}  // namespace

Journal::Journal(const std::string& output, const Json& run) : folder_(output + ".calibrating") {
  const std::string run_path = cat(folder_, "/", kRunFile);
  if (!io::path_exists(folder_)) {
    io::Staging made(folder_, io::Staging::Kind::folder);
    io::write_text_file(cat(made.path(), "/", kRunFile), run.dump());
    made.publish(io::Replace::no);
  }
  std::error_code problem;
  require(io::path_exists(run_path) || (fs::is_directory(folder_, problem) && fs::is_empty(folder_, problem)), folder_,
          " is in the way of calibration's own folder; move it, or choose another output");
  lock_ = open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  try {
    // Where there are no locks, the run goes on without one.
    require(flock(lock_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK, "another run is calibrating in ", folder_,
            "; wait for it, or choose another output");
    if (describes(run_path, run)) return;
    has_dropped_other_run_ = !files_of_work(folder_).empty();
    clear();
    io::write_text_file(run_path, run.dump());
  } catch (...) {
    close(lock_);
    throw;
  }
}

Journal::~Journal() {
  if (lock_ >= 0 && files_of_work(folder_).empty()) remove_empty_folder();
  close(lock_);
}

void Journal::remove() {
  clear();
  remove_empty_folder();
  close(std::exchange(lock_, -1));
}

void Journal::remove_empty_folder() const noexcept {
  try {
    // Writing once more sweeps away what a killed run has half written.
    { const io::Staging sweep(path_of("sweep"), io::Staging::Kind::file); }
    // Beside other files the run's own stays, so that the next run still knows the folder.
    if (std::distance(fs::directory_iterator(folder_), {}) > 1) return;
    fs::remove(fs::path(folder_) / kRunFile);
    fs::remove(folder_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then the folder stays
  }
}

std::string Journal::path_of(const std::string& name) const { return cat(folder_, "/", name, kSuffix); }

void Journal::write(const std::string& name, const NamedTensors& tensors) const {
  std::vector<io::NamedTensor> list;
  for (const auto& [key, tensor] : tensors) {
    if (tensor) list.push_back({key, tensor});
  }
  io::write_safetensors(path_of(name), list);
}

NamedTensors Journal::read(const std::string& name) const {
  NamedTensors tensors;
  if (!io::path_exists(path_of(name))) return tensors;
  const io::SafetensorsFile file(path_of(name));
  for (const io::TensorEntry& entry : file.entries()) tensors[entry.name] = file.tensor(entry.name);
  return tensors;
}

void Journal::write_block(int64_t index, const SolvedLayers& layers) const {
  NamedTensors tensors;
  for (const auto& entry : layers) {
    const SolvedLayer& layer = entry.second;
    for_each_tensor(layer, [&](const char* suffix, const Tensor& tensor) { tensors[entry.first + suffix] = tensor; });
    tensors[entry.first] = Tensor::from(
        std::vector{layer.largest_input, static_cast<float>(layer.input_rows), layer.error_before, layer.error_after});
  }
  write(cat("block-", index), tensors);
}

void Journal::require_blocks(int64_t count) const {
  for (int64_t index = 0; index < count; ++index) {
    const io::SafetensorsFile opened(path_of(cat("block-", index)));
  }
}

void Journal::open_blocks(int64_t count) {
  while (std::ssize(blocks_) < count) blocks_.emplace_back(path_of(cat("block-", blocks_.size())));
}

const io::SafetensorsFile* Journal::block_with(const std::string& layer) const {
  const auto file = std::ranges::find_if(blocks_, [&](const auto& block) { return block.find(layer) != nullptr; });
  return file == blocks_.end() ? nullptr : &*file;
}

SolvedLayer Journal::summary(const std::string& name) const {
  const io::SafetensorsFile* file = block_with(name);
  if (file == nullptr) return {};
  const std::vector<float> numbers = file->tensor(name).floats();
  return {{}, numbers.at(0), static_cast<int64_t>(numbers.at(1)), {}, numbers.at(2), numbers.at(3)};
}

SolvedLayer Journal::layer(const std::string& name) const {
  const io::SafetensorsFile* file = block_with(name);
  SolvedLayer layer = summary(name);
  for_each_tensor(layer, [&](const char* suffix, Tensor& tensor) {
    if (file != nullptr && file->find(name + suffix) != nullptr) tensor = file->tensor(name + suffix);
  });
  layer.rows.format = layer.rows.block_scales.dtype() == DType::e4m3 ? Format::nvfp4 : Format::mxfp4;
  return layer;
}

void Journal::clear() {
  blocks_.clear();
  for (const fs::path& file : files_of_work(folder_)) {
    std::error_code problem;
    fs::remove(file, problem);
    require(!problem, "cannot remove ", file.string(), ": ", problem.message());
  }
}

}  // namespace halfbyte::jobs
