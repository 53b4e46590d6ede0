#include "kernels/reference/block_sparse.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>

#include "kernels/attention_recipe.h"
#include "kernels/reference/attention_rounding.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::reference {
namespace {

/// One head of q, k or v in f32, cut into blocks.
struct Blocks {
  std::vector<Tensor> blocks;
  Tensor means;
  std::vector<std::vector<float>> scales;  ///< of each row, once it is rounded to int8

  Blocks(const Tensor& x, const BlockSparsity& sparsity)
      : means(Tensor::empty({sparsity.blocks(x.rows()), x.cols()}, DType::f32)) {
    for (int64_t j = 0; j < means.rows(); ++j) {
      std::vector<Tensor> rows;
      for (const int64_t row : block_rows(sparsity, j, x.rows())) rows.push_back(x.slice_rows(row, row + 1));
      blocks.push_back(join_rows(rows).clone());
      scales.emplace_back(rows.size());
      for (int64_t d = 0; d < x.cols(); ++d) {
        double sum = 0;
        for (const Tensor& row : rows) sum += row.data<float>()[d];
        means.row<float>(j)[d] = static_cast<float>(sum / static_cast<double>(rows.size()));
      }
    }
  }
};

/// c_ij for one i.
std::vector<double> coarse_logits(const float* q_mean, const Tensor& k_means) {
  std::vector<double> logits(k_means.rows());
  for (int64_t j = 0; j < k_means.rows(); ++j)
    logits[j] = dot(q_mean, k_means.row<float>(j), k_means.cols()) / std::sqrt(k_means.cols());
  return logits;
}

double sol_threshold(const float* q_mean, const Tensor& k_means, float tau) {
  const auto blocks = static_cast<double>(k_means.rows());
  double centre = 0, variance = 0;
  for (int64_t d = 0; d < k_means.cols(); ++d) {
    double mean = 0, squares = 0;
    for (int64_t j = 0; j < k_means.rows(); ++j) mean += k_means.row<float>(j)[d] / blocks;
    for (int64_t j = 0; j < k_means.rows(); ++j) squares += std::pow(k_means.row<float>(j)[d] - mean, 2);
    centre += q_mean[d] * mean;
    variance += std::pow(q_mean[d], 2) * squares / blocks;
  }
  const auto head_dim = static_cast<double>(k_means.cols());
  return centre / std::sqrt(head_dim) + tau * std::sqrt(variance / head_dim + kSolVarianceFloor);
}

/// Which key blocks query block `i` attends.
std::vector<uint8_t> route(const BlockSparsity& sparsity, int64_t i, const float* q_mean, const Tensor& k_means) {
  const int64_t blocks = k_means.rows(), prefix = std::min(sparsity.prefix_blocks, blocks);
  const std::vector<double> logits = coarse_logits(q_mean, k_means);
  std::vector<uint8_t> listed(blocks);
  std::fill_n(listed.begin(), i < prefix ? blocks : prefix, 1);
  if (sparsity.method == SparseMethod::sol) {
    const double threshold = sol_threshold(q_mean, k_means, sparsity.tau);
    for (int64_t j = 0; j < blocks; ++j) listed[j] |= std::abs(i - j) <= 1 || logits[j] > threshold ? 1 : 0;
    return listed;
  }
  std::vector<int64_t> order(blocks - prefix);
  std::iota(order.begin(), order.end(), prefix);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  for (int64_t rank = 0; rank < std::min(sparsity.top_k, blocks - prefix); ++rank) listed[order[rank]] = 1;
  return listed;
}

/// A key that stands for `weight` * 2^`doublings` copies of itself.
struct Key {
  const float *k, *v;
  float scale = 0;  ///< of its int8 codes
  double weight = 1;
  int doublings = 0;
};

/// 2^logit as `int8-fp8` rounds it, leaving out the limits of E4M3's range.
double e4m3_weight(double logit, double offset) {
  const double byte = std::rint(kBytesPerDoubling * logit), doublings = std::floor(byte / kBytesPerDoubling);
  return (1 + byte / kBytesPerDoubling - doublings) * std::exp2(doublings - offset);
}

/// `q_scale` is given if the weights are rounded to E4M3.
std::vector<float> attend(const float* q, const std::vector<Key>& keys, int64_t head_dim,
                          std::optional<float> q_scale = {}) {
  std::vector<float> out(head_dim);
  if (keys.empty()) return out;
  std::vector<double> logits(keys.size()), sums(head_dim);
  for (size_t t = 0; t < keys.size(); ++t) {
    double factor = std::numbers::log2e / std::sqrt(head_dim);
    if (const float codes = q_scale.value_or(0) * keys[t].scale; codes > 0) {
      const float row = *q_scale * static_cast<float>(factor) * (kBytesPerDoubling * float{kScoreBias});
      factor = static_cast<double>(whole_bias_bytes(row, keys[t].scale)) / kScoreBias / kBytesPerDoubling / codes;
    }
    logits[t] = dot(q, keys[t].k, head_dim) * factor + keys[t].doublings;
  }
  const double largest = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (size_t t = 0; t < keys.size(); ++t) {
    const double weight = keys[t].weight * (q_scale ? e4m3_weight(logits[t], largest) : std::exp2(logits[t] - largest));
    total += weight;
    for (int64_t d = 0; d < head_dim; ++d) sums[d] += weight * keys[t].v[d];
  }
  for (int64_t d = 0; d < head_dim; ++d) out[d] = static_cast<float>(sums[d] / total);
  return out;
}

/// One query head with its keys and values. The means that routing reads are not rounded.
class Head {
 public:
  Head(const Heads& heads, const BlockSparsity& sparsity, AttentionMode mode, int64_t head)
      : sparsity_(sparsity),
        head_(head),
        key_head_(head / (heads.query_heads() / heads.key_heads())),
        head_dim_(heads.head_dim),
        rounds_weights_(mode == AttentionMode::int8_fp8),
        q_(copy_head(heads.q, head, head_dim_), sparsity),
        k_(copy_head(heads.k, key_head_, head_dim_), sparsity),
        v_(copy_head(heads.v, key_head_, head_dim_), sparsity),
        mean_keys_(k_.means.to(heads.k.dtype()).to(DType::f32).clone()),
        mean_values_(v_.means.to(heads.v.dtype()).to(DType::f32).clone()),
        mean_scales_(k_.blocks.size()) {
    for (const Tensor& block : k_.blocks) mean_weights_.push_back(static_cast<float>(block.rows()) / kSparseBlock);
    if (mode != AttentionMode::exact) round_scores(ScoreRounding(heads, key_head_));
    if (rounds_weights_) round_values(ValueRounding(copy_head(heads.v, key_head_, head_dim_)));
  }

  /// Writes query block `i`, and returns the number of blocks that it lists.
  int64_t attend_block(int64_t i, const Tensor& out) const {
    const std::vector<uint8_t> listed = list_blocks(sparsity_, head_, i, q_.means, k_.means);
    std::vector<Key> keys, coarse_keys;
    for (int64_t j = 0; j < std::ssize(listed); ++j) {
      for (int64_t t = 0; listed[j] != 0 && t < k_.blocks[j].rows(); ++t)
        keys.push_back({k_.blocks[j].row<float>(t), v_.blocks[j].row<float>(t), k_.scales[j][t]});
      if (listed[j] == 0 && sparsity_.method == SparseMethod::sol)
        keys.push_back({mean_keys_.row<float>(j), mean_values_.row<float>(j), mean_scales_[j], mean_weights_[j],
                        kSparseBlockDoublings});
      if (sparsity_.gate) coarse_keys.push_back({k_.means.row<float>(j), v_.means.row<float>(j)});
    }
    const std::vector<float> coarse = attend(q_.means.row<float>(i), coarse_keys, head_dim_);
    const std::vector<int64_t> rows = block_rows(sparsity_, i, out.rows());
    for (int64_t t = 0; t < std::ssize(rows); ++t) {
      std::vector<float> row = attend(q_.blocks[i].row<float>(t), keys, head_dim_,
                                      rounds_weights_ ? std::optional(q_.scales[i][t]) : std::nullopt);
      const std::vector<float> gate = sparsity_.gate ? load_row(own(sparsity_.gate), rows[t]) : std::vector<float>();
      for (size_t d = 0; d < gate.size(); ++d) row[d] += gate[d] * coarse[d];
      store_row(row, own(out), rows[t]);
    }
    return std::count_if(listed.begin(), listed.end(), [](uint8_t flag) { return flag != 0; });
  }

 private:
  Tensor own(const Tensor& x) const { return x.slice_cols(head_ * head_dim_, (head_ + 1) * head_dim_); }

  void round_scores(const ScoreRounding& rounding) {
    for (size_t i = 0; i < q_.blocks.size(); ++i) q_.scales[i] = rounding.round_queries(q_.blocks[i]);
    for (size_t j = 0; j < k_.blocks.size(); ++j) k_.scales[j] = rounding.round_keys(k_.blocks[j], kSparseBlock);
    mean_scales_ = rounding.round_keys(mean_keys_, kSparseBlock);
  }

  void round_values(const ValueRounding& rounding) {
    for (int64_t j = 0; j < mean_values_.rows(); ++j) {
      rounding.round(v_.blocks[j]);
      mean_weights_[j] = decode_e4m3(encode_e4m3(mean_weights_[j]));
      rounding.round(mean_values_.slice_rows(j, j + 1), mean_weights_[j]);
    }
  }

  const BlockSparsity& sparsity_;
  int64_t head_, key_head_, head_dim_;
  bool rounds_weights_;
  Blocks q_, k_, v_;
  Tensor mean_keys_, mean_values_;
  std::vector<float> mean_scales_, mean_weights_;
};

}  // namespace

std::vector<int64_t> block_rows(const BlockSparsity& sparsity, int64_t index, int64_t rows) {
  std::vector<int64_t> found;
  for (int64_t slot = index * kSparseBlock; slot < (index + 1) * kSparseBlock; ++slot) {
    const int64_t row = sparsity.row_map ? sparsity.row_map.data<int32_t>()[slot] : slot;
    if (row >= 0 && row < rows) found.push_back(row);
  }
  return found;
}

std::vector<uint8_t> list_blocks(const BlockSparsity& sparsity, int64_t head, int64_t i, const Tensor& q_means,
                                 const Tensor& k_means) {
  const int64_t blocks = k_means.rows();
  const auto in = [&](const Tensor& mask) { return mask.row<uint8_t>(head) + i * blocks; };
  std::vector<uint8_t> listed = sparsity.block_mask
                                    ? std::vector<uint8_t>(in(sparsity.block_mask), in(sparsity.block_mask) + blocks)
                                    : route(sparsity, i, q_means.row<float>(i), k_means);
  if (sparsity.chosen_blocks) std::copy(listed.begin(), listed.end(), in(sparsity.chosen_blocks));
  return listed;
}

void block_sparse_attention(Context& ctx, const Heads& heads, const BlockSparsity& sparsity, AttentionMode mode,
                            const Tensor& out) {
  ctx.note_use("reference.block_sparse_attention");
  std::vector<int64_t> pairs(sparsity.blocks(out.rows()));
  for (int64_t index = 0; index < heads.query_heads(); ++index) {
    const Head head(heads, sparsity, mode, index);
    ctx.threads().run(std::ssize(pairs), [&](int64_t i, int /*worker*/) { pairs[i] += head.attend_block(i, out); });
  }
  if (sparsity.pair_count) *sparsity.pair_count.data<int64_t>() += std::reduce(pairs.begin(), pairs.end());
}

}  // namespace halfbyte::kernels::reference
