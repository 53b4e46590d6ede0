// Which of H3's attention calls are block-sparse, and how the rows are cut into blocks.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kernels/block_sparse.h"
#include "models/h3/packing.h"

namespace halfbyte::models::h3 {

/// "none", "sol" or "vsa".
std::string_view sparse_name(SparseMethod method);
/// "auto", and those.
std::vector<std::string_view> sparse_names();
/// "auto" gives nothing.
std::optional<SparseMethod> parse_sparse(std::string_view text);
/// `asked`, or else what the model at `path` was trained with. Throws unless VSA and gates come together.
SparseMethod sparse_method(std::optional<SparseMethod> asked, bool has_gates, std::string_view path);

struct SparseRecipe {
  SparseMethod method = SparseMethod::none;
  double tau = 1;            ///< Sol's threshold
  double vsa_sparsity = 0;   ///< the share of the video's tiles that a video tile skips
  int64_t dense_steps = 0;   ///< leading ones
  int64_t dense_blocks = 0;  ///< likewise, in every step

  bool covers(int64_t step, int64_t block) const {
    return method != SparseMethod::none && step >= dense_steps && block >= dense_blocks;
  }
};

/// Throws for numbers that are out of range.
void check_recipe(const SparseRecipe& recipe);

/// Where Sol leaves attention dense. The defaults are NVIDIA's.
struct SolRecipe {
  std::optional<int64_t> dense_steps{};  ///< leading ones; absent for a fifth of the run
  int64_t dense_blocks = 2;
  int64_t min_rows = 12288;
};

/// Sol keeps the packed order; the prefix is every block with a row before `video_begin`, the target video's first.
BlockSparsity sol_sparsity(int64_t video_begin, double tau);

/// With `row_map` on the host. VSA cuts the text, all conditions and the audio each into tiles of their own, which are
/// the prefix, and the target video into cubes of 4 x 4 x 4 tokens, ordered by time, y and x.
BlockSparsity sparsity_of(const Packing& packing, const SparseRecipe& recipe);

}  // namespace halfbyte::models::h3
