#include "models/h3/time_grid.h"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "core/error.h"
#include "io/tensor_files.h"
#include "models/h3/adaln.h"
#include "models/h3/latents.h"

namespace halfbyte::models::h3 {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kGridTensor = "silu_t_emb_grid";
constexpr int64_t kGridLevels = 1025;

Tensor compute_grid(const io::Checkpoint& checkpoint) {
  Context ctx;
  const Model model(ctx, checkpoint, QkvOrder::banded);  // which the time embedder does not depend on
  require(!model.config().is_pruned(), checkpoint.path(), " is pruned too, and has no tensor named ", kGridTensor);
  std::vector<float> timesteps(kGridLevels);
  for (int64_t level = 0; level < kGridLevels; ++level)
    timesteps[level] = static_cast<float>(level) / (kGridLevels - 1);
  return time_features(model, timesteps).features.clone();
}

bool is_for_references(const fs::path& denoiser) {
  return is_named_for_references(denoiser.parent_path().filename() / denoiser.filename());
}

bool gives_grid(const fs::path& path, const Reader& model, int64_t width) try {
  const io::Checkpoint checkpoint(path);
  if (is_for_references(path) != is_for_references(model.checkpoint().path())) return false;
  if (checkpoint.has(kGridTensor))
    return checkpoint.shape(kGridTensor).size() == 2 && checkpoint.shape(kGridTensor)[1] == width;
  if (!is_h3(checkpoint)) return false;
  const Config config = Reader(checkpoint, QkvOrder::banded).config();
  return !config.is_pruned() && config.basis_inputs == 0 && config.time_width == width &&
         config.hidden == model.config().hidden && config.has_gates == model.config().has_gates;
} catch (const Error&) {
  return false;
}

}  // namespace

Tensor read_time_grid(const std::string& path) {
  const io::Checkpoint checkpoint(path);
  if (!checkpoint.has(kGridTensor) && is_h3(checkpoint)) return compute_grid(checkpoint);
  require(checkpoint.has(kGridTensor), path, " has no tensor named ", kGridTensor, ", and is no full H3 denoiser");
  const io::TensorEntry& entry = checkpoint.entry(kGridTensor);
  require(io::is_wide_float(entry) && entry.shape.size() == 2 && entry.shape[0] >= 2 && entry.shape[1] > 0, path, ": ",
          kGridTensor, " is ", entry.type, " ", entry.shape,
          ", but must be a floating-point matrix of two rows or more");
  Tensor grid = checkpoint.tensor(kGridTensor).to(DType::f32);
  require(is_finite(grid), path, ": ", kGridTensor, " holds NaN or infinity");
  return grid;
}

std::string find_time_grid(const std::vector<std::string>& folders, const Reader& model, int64_t width) {
  for (const std::string& folder : folders) {
    std::vector<fs::path> paths;
    std::error_code problem;
    for (fs::recursive_directory_iterator item(folder, problem), end; !problem && item != end;
         item.increment(problem)) {
      if (item.depth() > 0) item.disable_recursion_pending();
      if (item->path().extension() == ".safetensors") paths.push_back(item->path());
      if (item->path().string().ends_with(".safetensors.index.json")) paths.push_back(item->path().parent_path());
    }
    std::ranges::sort(paths);
    for (const fs::path& path : paths) {
      if (gives_grid(path, model, width)) return path;
    }
  }
  return {};
}

bool is_named_for_references(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name.find("ref2v") != std::string::npos || name.find("transformer_ref") != std::string::npos;
}

}  // namespace halfbyte::models::h3
