#include "models/h3/sparsity.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/scalar.h"
#include "models/h3/modules.h"

namespace halfbyte::models::h3 {
namespace {

constexpr auto kMethods = {SparseMethod::none, SparseMethod::sol, SparseMethod::vsa};

constexpr int64_t kCubeSide = 4;
static_assert(kCubeSide * kCubeSide * kCubeSide == kSparseBlock);

using RowMap = std::vector<int32_t>;

void end_tile(RowMap& map) { map.resize(round_up(std::ssize(map), kSparseBlock), -1); }

void add_run(RowMap& map, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) map.push_back(static_cast<int32_t>(row));
  end_tile(map);
}

void add_cubes(RowMap& map, int64_t first_row, const LatentSize& video) {
  const int64_t height = video.height / kPatch;
  const int64_t width = video.width / kPatch;
  const auto add_cube = [&](int64_t t0, int64_t y0, int64_t x0) {
    for (int64_t t = t0; t < std::min(t0 + kCubeSide, video.frames); ++t) {
      for (int64_t y = y0; y < std::min(y0 + kCubeSide, height); ++y) {
        for (int64_t x = x0; x < std::min(x0 + kCubeSide, width); ++x)
          map.push_back(static_cast<int32_t>(first_row + (t * height + y) * width + x));
      }
    }
    end_tile(map);
  };
  for (int64_t t = 0; t < video.frames; t += kCubeSide) {
    for (int64_t y = 0; y < height; y += kCubeSide) {
      for (int64_t x = 0; x < width; x += kCubeSide) add_cube(t, y, x);
    }
  }
}

BlockSparsity vsa_sparsity(const Packing& packing, double sparsity) {
  const int64_t text_end = packing.segment(Role::text).end;
  const Segment& audio = packing.segment(Role::audio);
  RowMap map;
  add_run(map, 0, text_end);
  add_run(map, text_end, audio.begin);
  add_run(map, audio.begin, audio.end);
  const int64_t prefix = std::ssize(map) / kSparseBlock;
  add_cubes(map, audio.end, packing.target());
  const int64_t tiles = std::ssize(map) / kSparseBlock;
  const auto kept = static_cast<int64_t>(std::ceil((1 - sparsity) * static_cast<double>(tiles - prefix)));
  return {.method = SparseMethod::vsa,
          .prefix_blocks = prefix,
          .top_k = kept,
          .row_map = Tensor::from(map, {tiles, kSparseBlock})};
}

}  // namespace

std::string_view sparse_name(SparseMethod method) {
  return method == SparseMethod::sol ? "sol" : method == SparseMethod::vsa ? "vsa" : "none";
}

std::vector<std::string_view> sparse_names() {
  std::vector<std::string_view> names{"auto"};
  for (const SparseMethod method : kMethods) names.push_back(sparse_name(method));
  return names;
}

std::optional<SparseMethod> parse_sparse(std::string_view text) {
  for (const SparseMethod method : kMethods) {
    if (text == sparse_name(method)) return method;
  }
  require(text == "auto", "unknown sparse attention '", text, "': expected one of auto, none, sol, vsa");
  return {};
}

SparseMethod sparse_method(std::optional<SparseMethod> asked, bool has_gates, std::string_view path) {
  const SparseMethod method = asked.value_or(has_gates ? SparseMethod::vsa : SparseMethod::none);
  require(
      method == SparseMethod::vsa || !has_gates, "--sparse ", sparse_name(method),
      " cannot apply to a FastH3 model, which was trained with VSA and its gates. --vsa-sparsity 0 keeps every tile");
  require(method != SparseMethod::vsa || has_gates, "--sparse vsa needs FastH3's gates (", kGate, "), which neither ",
          path, " nor an active LoRA has. --sparse sol needs none");
  return method;
}

void check_recipe(const SparseRecipe& recipe) {
  require(std::abs(recipe.tau) <= 100, "Sol's tau is a number of standard deviations, usually 1, and cannot be ",
          recipe.tau);
  require(recipe.vsa_sparsity >= 0 && recipe.vsa_sparsity < 1,
          "VSA's sparsity is the share of tiles to skip, at least 0 and under 1, not ", recipe.vsa_sparsity);
}

BlockSparsity sol_sparsity(int64_t video_begin, double tau) {
  return {.method = SparseMethod::sol,
          .prefix_blocks = ceil_div(video_begin, kSparseBlock),
          .tau = static_cast<float>(tau)};
}

BlockSparsity sparsity_of(const Packing& packing, const SparseRecipe& recipe) {
  check_recipe(recipe);
  if (recipe.method == SparseMethod::none) return {};
  if (recipe.method == SparseMethod::sol) return sol_sparsity(packing.segment(Role::video).begin, recipe.tau);
  return vsa_sparsity(packing, recipe.vsa_sparsity);
}

}  // namespace halfbyte::models::h3
