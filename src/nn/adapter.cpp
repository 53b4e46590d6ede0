#include "nn/adapter.h"

#include <algorithm>

#include "core/error.h"
#include "core/scalar.h"
#include "io/lora.h"
#include "nn/tensor_table.h"

namespace halfbyte::nn {
namespace {

constexpr int64_t kRankMultiple = 8;

Tensor identity(int64_t size) {
  Tensor matrix = Tensor::zeros({size, size}, DType::bf16);
  for (int64_t i = 0; i < size; ++i) matrix.row<uint16_t>(i)[i] = encode_bf16(1);
  return matrix;
}

/// up down in f32, or `up` alone if `down` is absent. Zeros are skipped, so an identity as `up` costs nothing.
Tensor multiply_out(const Tensor& up, const Tensor& down) {
  Tensor left = up.to(DType::f32);
  if (!down) return left;
  const Tensor right = down.to(DType::f32);
  const int64_t cols = right.cols();
  Tensor product = Tensor::zeros({left.rows(), cols}, DType::f32);
  for (int64_t n = 0; n < left.rows(); ++n) {
    auto* sums = product.row<float>(n);
    for (int64_t r = 0; r < right.rows(); ++r) {
      const float factor = left.row<float>(n)[r];
      const float* row = right.row<float>(r);
      if (factor == 0) continue;
      for (int64_t k = 0; k < cols; ++k) sums[k] += factor * row[k];
    }
  }
  return product;
}

Kronecker kronecker_of(const LowRank& update, DType dtype) {
  Kronecker term{QuantMatrix::dense(update.outer.to(dtype)), {}, update.order, update.first_row};
  std::fill_n(term.outer.global_scales.data<float>(), term.outer.rows, update.scale);
  for (const Tensor* factor : {&update.down, &update.up}) {
    if (*factor) term.inner.push_back(QuantMatrix::dense(factor->to(dtype)));
  }
  if (term.order.empty()) term.order.push_back({0, update.outputs()});
  return term;
}

}  // namespace

int64_t LowRank::inputs() const { return (down ? down.cols() : up.cols()) * (outer ? outer.cols() : 1); }

int64_t LowRank::outputs() const { return up.rows() * (outer ? outer.rows() : 1); }

void LowRank::reorder(const std::vector<RowRun>& runs) {
  HB_ASSERT(order.empty());
  if (outer) {
    order = runs;
  } else {
    up = reorder_rows(up, runs);
  }
}

LowRank update_of(const io::LoraModule& module, double strength) {
  LowRank update{module.down, module.up, static_cast<float>(module.scale * strength)};
  if (module.is_lokr()) update.outer = multiply_out(module.outer_up, module.outer_down);
  return update;
}

LowRank as_low_rank(const Tensor& difference) {
  if (difference.rows() < difference.cols()) return {difference, identity(difference.rows())};
  return {identity(difference.cols()), difference};
}

void merge(const LowRank& update, const Tensor& weight) {
  HB_ASSERT(update.order.empty() && update.inputs() == weight.cols() &&
            update.first_row + update.outputs() <= weight.rows());
  const Tensor inner = multiply_out(update.up, update.down);
  const Tensor outer = update.outer ? update.outer.to(DType::f32) : Tensor::from(std::vector{1.0F});
  for (int64_t n = 0; n < update.outputs(); ++n) {
    const float* row = inner.row<float>(n % inner.rows());
    for (int64_t j = 0; j < outer.cols(); ++j) {
      const float factor = update.scale * outer.row<float>(n / inner.rows())[j];
      float* sums = weight.row<float>(update.first_row + n) + j * inner.cols();
      for (int64_t k = 0; k < inner.cols(); ++k) sums[k] += factor * row[k];
    }
  }
}

int64_t joint_rank(const std::vector<LowRank>& updates) {
  int64_t rank = 0;
  for (const LowRank& update : updates) rank += update.outer ? 0 : update.down.rows();
  return round_up(rank, kRankMultiple);
}

Lora join_loras(const std::vector<LowRank>& updates, int64_t outputs, DType dtype, ThreadPool* threads) {
  constexpr int64_t kBandValues = 1 << 15;
  std::vector<std::pair<Tensor, Tensor>> bands;
  const auto place = [&](const Tensor& factor, const Tensor& target) {
    const int64_t band = ceil_div(kBandValues, std::max<int64_t>(factor.cols(), 1));
    for (int64_t row = 0; row < factor.rows(); row += band) {
      const int64_t end = std::min(row + band, factor.rows());
      bands.emplace_back(factor.slice_rows(row, end), target.slice_rows(row, end));
    }
  };
  Lora lora;
  if (const int64_t rank = joint_rank(updates); rank > 0) {
    lora.down = QuantMatrix::dense(Tensor::zeros({rank, updates[0].inputs()}, dtype));
    lora.up = Tensor::zeros({outputs, rank}, dtype);
  }
  int64_t begin = 0;
  for (const LowRank& update : updates) {
    if (update.outer) {
      lora.kroneckers.push_back(kronecker_of(update, dtype));
      continue;
    }
    const int64_t end = begin + update.down.rows();
    const Tensor rows = lora.up.slice_rows(update.first_row, update.first_row + update.up.rows());
    place(update.down, lora.down.codes.slice_rows(begin, end));
    place(update.up, rows.slice_cols(begin, end));
    std::fill_n(lora.down.global_scales.data<float>() + begin, end - begin, update.scale);
    begin = end;
  }
  ThreadPool calling_thread(1);
  (threads != nullptr ? *threads : calling_thread).run(std::ssize(bands), [&](int64_t index, int /*worker*/) {
    copy(bands[index].first.to(dtype), bands[index].second);
  });
  return lora;
}

int64_t lora_bytes(const std::vector<LowRank>& updates, int64_t outputs, DType dtype, int64_t alignment) {
  const int64_t rank = joint_rank(updates);
  int64_t bytes = rank == 0 ? 0 : rank * ((outputs + updates[0].inputs()) * element_bytes(dtype) + 4) + 3 * alignment;
  for (const LowRank& update : updates) {
    for (const Tensor* factor : {&update.outer, &update.down, &update.up}) {
      if (update.outer && *factor) bytes += factor->size() * element_bytes(dtype) + 4 * factor->rows() + 2 * alignment;
    }
  }
  return bytes;
}

int64_t lora_scratch_bytes(const std::vector<LowRank>& updates, int64_t tokens, DType dtype) {
  int64_t largest = 0;
  for (const LowRank& update : updates) {
    if (!update.outer) continue;
    const int64_t inner = std::max({update.down.cols(), update.up.rows(), update.up.cols()});
    largest = std::max(largest, kronecker_scratch_bytes(update.outer.shape(), inner, tokens, dtype));
  }
  return tokens * joint_rank(updates) * element_bytes(dtype) + largest;
}

std::vector<Tensor*> tensors_of(Lora& lora) {
  std::vector<Tensor*> tensors = lora.down.tensors();
  if (lora.up) tensors.push_back(&lora.up);
  for (Kronecker& term : lora.kroneckers) {
    for (Tensor* tensor : term.outer.tensors()) tensors.push_back(tensor);
    for (QuantMatrix& factor : term.inner) {
      for (Tensor* tensor : factor.tensors()) tensors.push_back(tensor);
    }
  }
  return tensors;
}

}  // namespace halfbyte::nn
