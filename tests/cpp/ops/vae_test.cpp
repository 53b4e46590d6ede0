#include "ops/vae.h"

#include <cmath>

#include "nn/convolution.h"
#include "ops/attention.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

class VaeOps : public BackendTest {
 protected:
  static Tensor placed(const Tensor& host) { return host.to(device()); }

  Tensor convolve(const Tensor& kernel, const Tensor& x, const Window& window, const Tensor& base = {}) {
    nn::Linear layer(ctx(), {{QuantMatrix::dense(nn::kernel_matrix(kernel, ctx().threads()))}});
    layer.move_to(device());
    return ctx().download(nn::convolve(ctx(), layer, placed(x), window, placed(base)));
  }
};

/// An f32 result differs by the order of its sums; a bf16 one by its own rounding, at most 2^-8.
double tolerance(DType dtype) { return dtype == DType::f32 ? 2e-6 : 0x1p-8; }

/// The positions of an axis with its padding written out, and -1 for a zero.
std::vector<int> padded(const WindowAxis& axis) {
  std::vector<int> positions;
  for (int i = axis.before; i > 0; --i) positions.push_back(axis.reflects ? i : -1);
  for (int i = 0; i < axis.size; ++i) positions.push_back(i);
  for (int i = 1; i <= axis.after; ++i) positions.push_back(axis.reflects ? axis.size - 1 - i : -1);
  return positions;
}

/// For each output, the position that each tap reads.
std::vector<std::vector<int>> windows_along(const WindowAxis& axis) {
  const std::vector<int> positions = padded(axis);
  std::vector<std::vector<int>> windows;
  for (int first = 0; first + (axis.taps - 1) * axis.dilation < std::ssize(positions); first += axis.stride) {
    windows.emplace_back();
    for (int tap = 0; tap < axis.taps; ++tap) windows.back().push_back(positions[first + tap * axis.dilation]);
  }
  return windows;
}

Tensor convolve_directly(const Tensor& kernel, const Tensor& x, const Window& window) {
  std::vector<float> results;
  const auto add_position = [&](int64_t item, const auto& ts, const auto& ys, const auto& xs) {
    for (int64_t output = 0; output < kernel.rows(); ++output) {
      double sum = 0;
      for (int64_t i = 0; i < kernel.cols(); ++i) {
        const int t = ts[i / xs.size() / ys.size() % ts.size()], y = ys[i / xs.size() % ys.size()],
                  u = xs[i % xs.size()];
        if (t < 0 || y < 0 || u < 0) continue;
        const int64_t row = ((item * window.time.size + t) * window.y.size + y) * window.x.size + u;
        sum += static_cast<double>(kernel.row<float>(output)[i]) * x.row<float>(row)[i / window.taps()];
      }
      results.push_back(static_cast<float>(sum));
    }
  };
  for (int64_t item = 0; item < x.rows() / window.inputs(); ++item) {
    for (const auto& ts : windows_along(window.time)) {
      for (const auto& ys : windows_along(window.y)) {
        for (const auto& xs : windows_along(window.x)) add_position(item, ts, ys, xs);
      }
    }
  }
  return Tensor::from(results);
}

TEST_P(VaeOps, ConvolutionsMatchDirectSumsForEachKindOfPadding) {
  const Window causal{{5, 3, 1, 1, 2}, {4, 3, 1, 1, 1, 1, true}, {7, 3, 1, 1, 1, 1, true}};
  const Window strided{{5, 3, 2, 1, 2}, {4, 3, 2, 1, 0, 1, true}, {6, 3, 2, 1, 0, 1, true}};
  const Window dilated{.x = {13, 7, 1, 5, 15, 15}};
  for (const Window& window : {causal, strided, dilated}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const int64_t inputs : {3, 16}) {
        const Tensor kernel = random_normal({5, inputs, window.taps()}, dtype, 1).to(DType::f32);
        const Tensor x = random_normal({2 * window.inputs(), inputs}, dtype, 2);
        EXPECT_LE(relative_error(convolve(kernel, x, window), convolve_directly(kernel, x.to(DType::f32), window)),
                  tolerance(dtype))
            << window.outputs() << " outputs of " << inputs << " inputs in " << name_of(dtype);
      }
    }
  }
}

TEST_P(VaeOps, UnfoldingInPiecesGivesTheSameRows) {
  const Window window{{3, 3, 1, 1, 2}, {5, 3, 1, 1, 1, 1, true}, {4, 3, 1, 1, 1, 1, true}};
  const Tensor x = placed(random_normal({2 * window.inputs(), 8}));
  const Tensor whole = ctx().download(ops::unfold(ctx(), x, window, 0, 120));
  EXPECT_TRUE(same_bits(ctx().download(ops::unfold(ctx(), x, window, 37, 101)), whole.slice_rows(37, 101)));
}

TEST_P(VaeOps, AnOrdinaryKernelStandsInForATransposedOne) {
  constexpr int kLength = 6, kInputs = 4, kOutputs = 3;
  for (const auto& [stride, taps] : {std::pair{5, 9}, {2, 4}, {2, 2}, {2, 12}}) {
    const Tensor kernel = random_normal({kInputs, kOutputs, taps}, DType::f32, 1);
    const Tensor x = random_normal({kLength, kInputs}, DType::f32, 2);
    std::vector<float> expected(static_cast<size_t>(kLength * stride * kOutputs));
    for (int64_t i = 0; i < kLength * kernel.size(); ++i) {
      const int64_t position = i / kernel.size(), input = i / kernel.cols() % kInputs, output = i / taps % kOutputs;
      const int64_t target = position * stride + i % taps - (taps - stride) / 2;
      if (target >= 0 && target < kLength * stride)
        expected[target * kOutputs + output] += x.row<float>(position)[input] * kernel.data<float>()[i % kernel.size()];
    }
    const Tensor plain = nn::untransposed_kernel(kernel, stride, ctx().threads());
    const auto width = static_cast<int>(plain.dim(2));
    const Tensor actual = convolve(plain, x, {.x = {kLength, width, 1, 1, width / 2, width / 2}});
    EXPECT_LE(relative_error(actual, Tensor::from(expected)), tolerance(DType::f32)) << stride << " " << taps;
  }
}

TEST_P(VaeOps, GroupNormTakesEachFrameAloneAndSurvivesALargeMean) {
  constexpr int64_t kFrameRows = 333, kCols = 12, kGroupCols = 3;
  const Tensor x = random_normal({2 * kFrameRows, kCols}, DType::f32, 1, /*mean=*/100);
  for (int64_t i = 0; i < kFrameRows * kCols; ++i) x.data<float>()[i] *= 3;
  const Tensor gain = random_normal({kCols}, DType::f32, 2), bias = random_normal({kCols}, DType::f32, 3);
  const Tensor expected = Tensor::empty(x.shape(), DType::f32);
  for (int64_t part = 0; part < 2 * kCols / kGroupCols; ++part) {
    const int64_t row = part % 2 * kFrameRows, col = part / 2 * kGroupCols;
    const std::vector<float> group = x.slice_rows(row, row + kFrameRows).slice_cols(col, col + kGroupCols).floats();
    double mean = 0, variance = 0;
    for (const float value : group) mean += value / static_cast<double>(group.size());
    for (const float value : group) variance += (value - mean) * (value - mean) / static_cast<double>(group.size());
    for (int64_t i = 0; i < std::ssize(group); ++i) {
      const int64_t channel = col + i % kGroupCols;
      const double y =
          (group[i] - mean) / std::sqrt(variance + 0.01) * gain.data<float>()[channel] + bias.data<float>()[channel];
      expected.row<float>(row + i / kGroupCols)[channel] = static_cast<float>(y / (1 + std::exp(-y)));
    }
  }
  const Tensor actual = ops::group_norm_silu(ctx(), placed(x), kFrameRows, {placed(gain), placed(bias), 4, 0.01F});
  // A mean of 100 deviations is itself rounded to some 1e-5 of one. The mean of squares would lose 1e-3.
  EXPECT_LE(relative_error(ctx().download(actual), expected), 3e-5);
}

TEST_P(VaeOps, TheStreamKeepsUpdatesThatBf16WouldLose) {
  for (const int64_t cols : {7, 48, 2048}) {
    const Tensor start = random_normal({5, cols}, DType::f32, 1, /*mean=*/300),
                 y = random_normal({5, cols}, DType::bf16, 2);
    const Tensor scales = random_normal({cols}, DType::f32, 3), gain = random_normal({cols}, DType::f32, 4);
    std::vector<float> sums = start.floats(), normed(sums.size());
    const std::vector<float> updates = y.floats();
    std::vector<double> squares(5);
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i] += scales.data<float>()[i % cols] * updates[i];
      squares[i / cols] += static_cast<double>(sums[i]) * sums[i] / static_cast<double>(cols);
    }
    for (size_t i = 0; i < sums.size(); ++i)
      normed[i] = static_cast<float>(sums[i] / std::sqrt(squares[i / cols] + 100) * gain.data<float>()[i % cols]);
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor stream = placed(start.clone());
      const Tensor actual = ops::update_and_norm(ctx(), stream, {placed(y), placed(scales)}, placed(gain), 100, dtype);
      EXPECT_LE(relative_error(ctx().download(actual), Tensor::from(normed)), tolerance(dtype)) << cols;
      EXPECT_LE(relative_error(ctx().download(stream), Tensor::from(sums)), 1e-7) << cols;
    }
  }
}

TEST_P(VaeOps, SequencesOfABatchDoNotSeeEachOther) {
  for (const auto& [head_dim, rows] : {std::pair<int64_t, int64_t>{64, 389}, {64, 5}, {128, 133}, {24, 21}}) {
    const int64_t width = 2 * head_dim;
    const Tensor qkv = random_normal({3 * rows, 3 * width}, DType::bf16);
    const auto heads_of = [&, dim = head_dim](const Tensor& all) {
      return Heads{all.slice_cols(0, width), all.slice_cols(width, 2 * width), all.slice_cols(2 * width, 3 * width),
                   dim};
    };
    const Tensor actual = ctx().download(ops::attention(ctx(), heads_of(placed(qkv)), {.sequence_rows = rows}));
    for (int64_t first = 0; first < qkv.rows(); first += rows) {
      const Tensor expected = ops::attention(reference(), heads_of(qkv.slice_rows(first, first + rows).to(DType::f32)));
      // Tensor cores round the weights to bf16 as well as the result.
      EXPECT_LE(relative_error(actual.slice_rows(first, first + rows), expected), tolerance(DType::bf16))
          << rows << " rows in heads of " << head_dim;
    }
  }
}

TEST_P(VaeOps, FinishedFramesAreRoundedAndClampedAndTheirFaultsKept) {
  const Tensor frames = Tensor::from(std::vector<float>{-9, 0.25F, 9, 0, NAN, 0, 0, 0, INFINITY}, {1, 3, 1, 3});
  const ops::FinishedFrames finished =
      ops::finish_frames(ctx(), placed(frames), {}, {{0, 0.1F, 0}, {1, 2, 1}}, DType::u8);
  EXPECT_EQ(ctx().download(finished.pixels).reshape({3, 3}).slice_rows(0, 1).floats(),
            (std::vector<float>{0, 153, 255}));
  EXPECT_EQ(ctx().download(finished.faults).floats(), (std::vector<float>{0, 1, 1}));
}

TEST_P(VaeOps, AConvolutionInF16MatchesTheFormula) {
  Context& side = device().is_gpu() ? ctx() : reference();
  if (!ops::offers_f16(side)) GTEST_SKIP() << "these kernels have no f16";
  const Window same{{4, 3, 1, 1, 2}, {7, 3, 1, 1, 1, 1, true}, {9, 3, 1, 1, 1, 1, true}};
  const Window halved{{5, 3, 2, 1, 2}, {8, 3, 2, 1, 0, 1, true}, {6, 3, 2, 1, 0, 1, true}};
  const Window pointwise{.x = {.size = 150}};
  for (const auto& [window, inputs, outputs] :
       {std::tuple{same, 8, 24}, {same, 40, 136}, {halved, 64, 264}, {pointwise, 8, 8}, {pointwise, 200, 264}}) {
    const Tensor x = random_normal({2 * window.inputs(), inputs}, DType::f16);
    const Tensor kernel = random_normal({outputs, inputs, window.taps()}, DType::f16, 1).to(DType::f32);
    const QuantMatrix w = QuantMatrix::dense(nn::kernel_matrix(kernel, side.threads()).to(DType::f16));
    const Tensor actual = side.download(ops::convolve_f16(side, placed(x), w.to(device()), window, {}));
    // The result's own rounding.
    EXPECT_LE(relative_error(actual, convolve_directly(kernel, x.to(DType::f32), window)), 0x1p-11) << inputs;
  }
}

TEST_P(VaeOps, F16IsRefusedWhereNoKernelTakesIt) {
  if (ops::offers_f16(ctx())) GTEST_SKIP() << "these kernels have f16";
  const Tensor x = placed(random_normal({3, 64}, DType::f16));
  EXPECT_TRUE(fails_with([&] { ops::attention(ctx(), {x, x, x, 64}); }, {"f16", "f32 or bf16"}));
}

HB_TEST_ON_EVERY_BACKEND(VaeOps);

}  // namespace
}  // namespace halfbyte::test
