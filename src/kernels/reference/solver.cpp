#include "kernels/reference/reference.h"
#include "kernels/reference/round_panel.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

constexpr int64_t kRowsPerTask = 16;

/// x[rows[row], cols[j]] for each j. `line` has room for a row of x.
void pick(const Gather& gather, int64_t row, std::vector<float>& line, std::vector<float>& picked) {
  const Tensor& x = gather.x;
  const int64_t source = gather.rows ? gather.rows.data<int32_t>()[row] : row;
  if (source < 0) return std::fill(picked.begin(), picked.end(), 0.0F);
  float* whole = gather.cols ? line.data() : picked.data();
  load_floats(x.row(source), x.dtype(), gather.is_symmetric ? source + 1 : x.cols(), whole);
  for (int64_t col = source + 1; gather.is_symmetric && col < x.cols(); ++col) whole[col] = x.row<float>(col)[source];
  const auto* cols = gather.cols.data<int32_t>();
  for (size_t j = 0; cols != nullptr && j < picked.size(); ++j) picked[j] = whole[cols[j]];
}

}  // namespace

void Reference::multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  const std::vector<float> right = b.floats();
  ctx.threads().run(a.rows(), [&](int64_t i, int /*worker*/) {
    const std::vector<float> left = load_row(a, i);
    for (int64_t j = 0; j < b.rows(); ++j)
      sums.row<float>(i)[j] = static_cast<float>(dot(left.data(), &right[j * b.cols()], b.cols()));
  });
}

void Reference::gather(Context& ctx, const Gather& gather, const Tensor& out) const {
  const int64_t cols = out.cols();
  ctx.threads().run(ceil_div(out.rows(), kRowsPerTask), [&](int64_t task, int /*worker*/) {
    std::vector<float> line(gather.x.cols());
    std::vector<float> picked(cols);
    std::vector<float> base(cols);
    for (int64_t row = task * kRowsPerTask; row < std::min((task + 1) * kRowsPerTask, out.rows()); ++row) {
      pick(gather, row, line, picked);
      if (gather.base) load_floats(gather.base.row(row), gather.base.dtype(), cols, base.data());
      const float scale = gather.scale * (gather.row_scales ? gather.row_scales.data<float>()[row] : 1);
      for (int64_t j = 0; j < cols; ++j) picked[j] = base[j] + scale * picked[j];
      store_row(picked, out, row);
    }
  });
}

void Reference::row_norms(Context& ctx, const Tensor& x, const Tensor& out) const {
  ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    const std::vector<float> values = load_row(x, row);
    out.row<float>(row)[0] = static_cast<float>(dot(values.data(), values.data(), x.cols()));
    out.row<float>(row)[1] = amax_of(values.data(), x.cols());
  });
}

void Reference::round_panel(Context& ctx, const Panel& panel) const { round_rows<float>(ctx, panel); }

}  // namespace halfbyte::kernels
