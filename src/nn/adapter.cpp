#include "nn/adapter.h"

#include <algorithm>

#include "core/error.h"

namespace halfbyte::nn {
namespace {

constexpr int64_t kRankMultiple = 8;

Tensor identity(int64_t size) {
  Tensor matrix = Tensor::zeros({size, size}, DType::bf16);
  for (int64_t i = 0; i < size; ++i) matrix.row<uint16_t>(i)[i] = encode_bf16(1);
  return matrix;
}

}  // namespace

LowRank as_low_rank(const Tensor& difference) {
  if (difference.rows() < difference.cols()) return {difference, identity(difference.rows())};
  return {identity(difference.cols()), difference};
}

int64_t joint_rank(const std::vector<LowRank>& updates) {
  int64_t rank = 0;
  for (const LowRank& update : updates) rank += update.down.rows();
  return round_up(rank, kRankMultiple);
}

Branch join_branch(const std::vector<LowRank>& updates, int64_t outputs, DType dtype) {
  if (updates.empty()) return {};
  const int64_t rank = joint_rank(updates);
  Branch branch{QuantMatrix::dense(Tensor::zeros({rank, updates[0].down.cols()}, dtype)),
                Tensor::zeros({outputs, rank}, dtype)};
  int64_t begin = 0;
  for (const LowRank& update : updates) {
    const int64_t end = begin + update.down.rows();
    const Tensor rows = branch.up.slice_rows(update.first_row, update.first_row + update.up.rows());
    copy(update.down.to(dtype), branch.down.codes.slice_rows(begin, end));
    copy(update.up.to(dtype), rows.slice_cols(begin, end));
    std::fill_n(branch.down.global_scales.data<float>() + begin, end - begin, update.scale);
    begin = end;
  }
  return branch;
}

std::vector<Tensor*> tensors_of(Branch& branch) {
  std::vector<Tensor*> tensors = branch.down.tensors();
  if (branch.up) tensors.push_back(&branch.up);
  return tensors;
}

}  // namespace halfbyte::nn
