#include "kernels/reference/reference.h"

#include <algorithm>
#include <cmath>

#include "kernels/backend.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

/// Turns the gradient of x / rms(x) into that of x.
void undo_norm(const float* x, int64_t count, float eps, float* gradient) {
  const double inverse = inverse_rms(x, count, eps);
  const double along = dot(gradient, x, count) / static_cast<double>(count) * inverse * inverse;
  for (int64_t i = 0; i < count; ++i) gradient[i] = static_cast<float>(inverse * (gradient[i] - x[i] * along));
}

/// One head of a matrix, as contiguous f32.
struct Head {
  Head(const Tensor& all, int64_t index, int64_t head_dim)
      : place(all.slice_cols(index * head_dim, (index + 1) * head_dim)), values(place.floats()) {}

  const float* row(int64_t index) const { return &values[index * place.cols()]; }

  Tensor place;
  std::vector<float> values;
};

/// Row i of `target` becomes the sum of weight(i, j) * row j of `source`.
template <class Weight>
void mix(Context& ctx, const Head& source, const Tensor& target, const Weight& weight) {
  ctx.threads().run(target.rows(), [&](int64_t i, int /*worker*/) {
    std::vector<double> sums(target.cols());
    for (int64_t j = 0; j < source.place.rows(); ++j) {
      const double share = weight(i, j);
      for (int64_t d = 0; d < target.cols(); ++d) sums[d] += share * source.row(j)[d];
    }
    store_row({sums.begin(), sums.end()}, target, i);
  });
}

}  // namespace

void Reference::transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const {
  const MatrixView view = w.view();
  ctx.threads().run(out.rows, [&](int64_t k, int /*worker*/) {
    std::vector<float> column(w.rows);
    for (int64_t n = 0; n < w.rows; ++n)
      column[n] = view.unscaled(n, first_col + k) * (w.global_scales ? view.global_scales[n] : 1);
    store_row(column, out.codes, k);
    out.global_scales.data<float>()[k] = 1;
  });
}

void Reference::add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  const std::vector<float> left = a.floats();
  const std::vector<float> right = b.floats();
  ctx.threads().run(a.cols(), [&](int64_t i, int /*worker*/) {
    for (int64_t j = 0; j < b.cols(); ++j) {
      double sum = 0;
      for (int64_t m = 0; m < a.rows(); ++m) sum += double{left[m * a.cols() + i]} * right[m * b.cols() + j];
      sums.row<float>(i)[j] += static_cast<float>(sum);
    }
  });
}

void Reference::gate_backward(Context& ctx, const Residual& residual, const Tensor& dy, const Tensor& out) const {
  ctx.threads().run(dy.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> gradient = load_row(dy, row);
    const std::vector<float> gate = load_row(residual.gate, residual.table_rows.data<int32_t>()[row]);
    for (size_t k = 0; k < gate.size(); ++k) gradient[k] *= gate[k];
    store_row(gradient, out, row);
  });
}

void Reference::norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base,
                              const Tensor& out) const {
  const Modulation& modulation = norm.modulation;
  const std::vector<float> zeros(dy.cols());
  ctx.threads().run(dy.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> gradient = load_row(dy, row);
    const std::vector<float> scale =
        modulation.scale ? load_row(modulation.scale, modulation.table_rows.data<int32_t>()[row]) : zeros;
    for (int64_t k = 0; k < dy.cols(); ++k) gradient[k] *= (1 + scale[k]) * norm.gain.data<float>()[k];
    undo_norm(load_row(norm.x, row).data(), dy.cols(), norm.eps, gradient.data());
    const std::vector<float> other = base ? load_row(base, row) : zeros;
    for (int64_t k = 0; k < dy.cols(); ++k) gradient[k] += other[k];
    store_row(gradient, out, row);
  });
}

void Reference::swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy) const {
  ctx.threads().run(dy.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> both = load_row(x, row);
    const std::vector<float> gradient = load_row(dy, row);
    for (int64_t k = 0; k < dy.cols(); ++k) {
      const float gate = both[k];
      const float open = sigmoid(gate);
      both[k] = gradient[k] * both[dy.cols() + k] * open * (1 + gate * (1 - open));
      both[dy.cols() + k] = gradient[k] * gate * open;
    }
    store_row(both, x, row);
  });
}

void Reference::transform_backward(Context& ctx, const Tensor& x, int64_t head_dim, const Tensor& gain,
                                   const HeadTransform& transform, const Tensor& gradient) const {
  const int64_t pairs = transform.rotation.cols() / 2;
  ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    const std::vector<float> inputs = load_row(x, row);
    std::vector<float> values = load_row(gradient, row);
    for (int64_t first = 0; first < x.cols(); first += head_dim) {
      float* head = &values[first];
      for (int64_t j = 0; j < pairs; ++j) {
        const float* turn = transform.rotation.row<float>(row) + 2 * j;
        turn_pair(head[j], head[j + pairs], turn[0], turn[1]);  // this is RoPE's inverse
      }
      if (!gain) continue;
      for (int64_t d = 0; d < head_dim; ++d) head[d] *= gain.data<float>()[d];
      undo_norm(&inputs[first], head_dim, transform.eps, head);
    }
    store_row(values, gradient, row);
  });
}

void Reference::log_sum_exp(Context& ctx, const Heads& heads, const Tensor& log_sums) const {
  const int64_t head_dim = heads.head_dim;
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const Head q(heads.q, head, head_dim);
    const Head k(heads.k, head, head_dim);
    ctx.threads().run(heads.q.rows(), [&](int64_t i, int /*worker*/) {
      std::vector<double> logits(heads.k.rows());
      for (int64_t j = 0; j < heads.k.rows(); ++j) logits[j] = dot(q.row(i), k.row(j), head_dim) / std::sqrt(head_dim);
      const double largest = *std::max_element(logits.begin(), logits.end());
      double total = 0;
      for (const double logit : logits) total += std::exp(logit - largest);
      log_sums.row<float>(head)[i] = static_cast<float>(largest + std::log(total));
    });
  }
}

void Reference::attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended,
                                   const Tensor& d_out, const Heads& gradients) const {
  ctx.note_use("reference.attention_backward");
  const int64_t head_dim = heads.head_dim;
  const double scale = 1 / std::sqrt(head_dim);
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const auto of = [&](const Tensor& all) { return Head(all, head, head_dim); };
    const Head q = of(heads.q);
    const Head k = of(heads.k);
    const Head v = of(heads.v);
    const Head out = of(attended.out);
    const Head dy = of(d_out);
    const auto weight = [&](int64_t query, int64_t key) {
      return std::exp(dot(q.row(query), k.row(key), head_dim) * scale - attended.log_sums.row<float>(head)[query]);
    };
    const auto d_score = [&](int64_t query, int64_t key) {
      const double advantage = dot(dy.row(query), v.row(key), head_dim) - dot(dy.row(query), out.row(query), head_dim);
      return weight(query, key) * advantage * scale;
    };
    mix(ctx, k, of(gradients.q).place, d_score);
    mix(ctx, q, of(gradients.k).place, [&](int64_t key, int64_t query) { return d_score(query, key); });
    mix(ctx, dy, of(gradients.v).place, [&](int64_t key, int64_t query) { return weight(query, key); });
  }
}

}  // namespace halfbyte::kernels
