#include "kernels/reference/reference.h"

#include <algorithm>
#include <cstring>

#include "kernels/delta_net.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

int64_t slot_bytes(const DeltaNetCall& call) { return call.qkv.cols() * element_bytes(call.qkv.dtype()); }

void* slot_in(std::byte* history, const DeltaNetCall& call, int position) {
  return history + position % call.weights.sizes.taps * slot_bytes(call);
}

void* history_slot(const DeltaNetCall& call, int64_t row, int position) {
  return slot_in(call.state.history.row<std::byte>(call.places.sequences.data<int32_t>()[row]), call, position);
}

void normalize_keys(const DeltaNetSizes& sizes, float* row) {
  for (float* head = row; head < row + int64_t{2} * sizes.key_channels(); head += sizes.key_dim) {
    const auto inverse = static_cast<float>(1 / std::sqrt(dot(head, head, sizes.key_dim) + kDeltaNormEps));
    for (int i = 0; i < sizes.key_dim; ++i) head[i] *= inverse;
  }
}

/// One column of the matrix meets one row, and goes to `after`. Returns its element of S^T q.
double advance_column(const DeltaNetSizes& sizes, const float* before, float* after, const float* q, const float* k,
                      double value, double strength, double decay) {
  const int64_t stride = sizes.value_dim;
  double remembered = 0;
  for (int i = 0; i < sizes.key_dim; ++i) remembered += decay * before[i * stride] * k[i];
  const double delta = strength * (value - remembered);
  double read = 0;
  for (int i = 0; i < sizes.key_dim; ++i) {
    after[i * stride] = static_cast<float>(decay * before[i * stride] + k[i] * delta);
    read += static_cast<double>(after[i * stride]) * q[i];
  }
  return read;
}

}  // namespace

const void* Reference::earlier_row(const DeltaNetCall& call, int64_t row, int back) {
  const int position = call.places.positions.data<int32_t>()[row] - back;
  if (position < 0) return nullptr;
  return back <= row % call.run_rows() ? call.qkv.row(row - back) : history_slot(call, row, position);
}

void Reference::update_history(const DeltaNetCall& call) {
  const int64_t rows = call.qkv.rows();
  const int taps = call.weights.sizes.taps;
  const int32_t* positions = call.places.positions.data<int32_t>();
  if (!call.is_tentative()) {
    for (int64_t row = call.places.one_run ? std::max<int64_t>(rows - taps, 0) : 0; row < rows; ++row)
      std::memcpy(history_slot(call, row, positions[row]), call.qkv.row(row), slot_bytes(call));
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int back = 0; back < taps && back <= positions[row]; ++back) {
      std::memcpy(slot_in(call.state.history_trail.row<std::byte>(row), call, positions[row] - back),
                  earlier_row(call, row, back), slot_bytes(call));
    }
  }
}

float* Reference::open_matrix(const DeltaNetCall& call, int64_t row, int head) {
  const int64_t size = int64_t{call.weights.sizes.key_dim} * call.weights.sizes.value_dim;
  float* matrix = call.state.matrices.row<float>(call.places.sequences.data<int32_t>()[row]) + head * size;
  if (call.places.positions.data<int32_t>()[row] == 0) std::fill_n(matrix, size, 0.0F);
  return matrix;
}

void Reference::delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const {
  const DeltaNetSizes& sizes = call.weights.sizes;
  ctx.threads().run(call.qkv.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> sums(sizes.channels());
    std::vector<float> values(sizes.channels());
    for (int tap = 0; tap < sizes.taps; ++tap) {
      const void* source = earlier_row(call, row, sizes.taps - 1 - tap);
      if (source == nullptr) continue;
      load_floats(source, call.qkv.dtype(), sizes.channels(), values.data());
      for (int i = 0; i < sizes.channels(); ++i) sums[i] += call.weights.filters.row<float>(tap)[i] * values[i];
    }
    for (float& sum : sums) sum = silu(sum);
    normalize_keys(sizes, sums.data());
    store_row(sums, convolved, row);
  });
  update_history(call);
}

void Reference::delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const {
  ctx.note_use("reference.delta_net");
  const DeltaNetSizes& sizes = call.weights.sizes;
  ctx.threads().run(call.runs() * sizes.value_heads, [&](int64_t task, int /*worker*/) {
    const auto head = static_cast<int>(task % sizes.value_heads);
    const int64_t first = task / sizes.value_heads * call.run_rows();
    float* matrix = open_matrix(call, first, head);
    const Tensor out = call.out.slice_cols(int64_t{head} * sizes.value_dim, int64_t{head + 1} * sizes.value_dim);
    std::vector<float> result(sizes.value_dim);
    for (int64_t row = first; row < first + call.run_rows(); ++row) {
      const std::vector<float> qkv = load_row(convolved, row);
      const float strength = write_strength(gates.row<float>(row)[head]);
      const double decay = std::exp(static_cast<double>(log_decay(gates.row<float>(row)[sizes.value_heads + head],
                                                                  call.weights.decay_rates.data<float>()[head],
                                                                  call.weights.step_biases.data<float>()[head])));
      float* after = call.is_tentative() ? call.matrix_after(row, head) : matrix;
      for (int col = 0; col < sizes.value_dim; ++col) {
        const double read =
            advance_column(sizes, matrix + col, after + col, &qkv[sizes.query_col(head)], &qkv[sizes.key_col(head)],
                           qkv[sizes.value_col(head) + col], strength, decay);
        result[col] = static_cast<float>(read / std::sqrt(sizes.key_dim));
      }
      store_row(result, out, row);
      matrix = after;
    }
  });
}

}  // namespace halfbyte::kernels
