// The tuned delta nets against the recurrent reference. The Python tests compare that with transformers.
#include "ops/delta_net.h"

#include <cmath>
#include <numeric>

#include "core/error.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

constexpr int64_t kSequences = 3;
constexpr DeltaNetSizes kRealHeads{1, 3, 128, 128, 4};

// In bf16 tensor cores round the state and four more operands, and both sides round the result: 1.7e-3 each.
double tolerance(DType dtype) { return dtype == DType::f32 ? 1e-5 : 6e-3; }

Tensor filled(const Shape& shape, float value) { return Tensor::from(std::vector(element_count(shape), value), shape); }

/// One layer and its state, which starts as NaN so that none of it may be read.
class Net {
 public:
  Net(Context& ctx, const DeltaNetSizes& sizes, DType dtype, int64_t hidden = 40)
      : ctx_(ctx), dtype_(dtype), hidden_(hidden) {
    const Device place = ctx.device();
    // From heads that remember everything to heads whose decay over one chunk underflows.
    std::vector<float> rates(sizes.value_heads);
    for (size_t head = 0; head < rates.size(); ++head) rates[head] = std::array{0.002F, 0.1F, 30.0F}[head % 3];
    std::vector<float> gates = random_normal({2L * sizes.value_heads, hidden}, DType::f32, 1).floats();
    for (float& weight : gates) weight *= 2 / std::sqrt(static_cast<float>(hidden));
    weights_ = {sizes, random_normal({sizes.taps, sizes.channels()}, DType::f32, 2).to(place),
                QuantMatrix::dense(Tensor::from(gates, {2L * sizes.value_heads, hidden}).to(dtype)).to(place),
                Tensor::from(rates).to(place), random_normal({sizes.value_heads}, DType::f32, 3).to(place)};
    state_ = {filled({kSequences, sizes.value_heads, sizes.key_dim, sizes.value_dim}, NAN).to(place),
              filled({kSequences, sizes.taps, sizes.channels()}, NAN).to(dtype).to(place)};
  }

  Tensor run(int32_t sequence, int32_t first_position, int64_t rows) {
    std::vector<int32_t> positions(rows);
    std::iota(positions.begin(), positions.end(), first_position);
    return add(std::vector(rows, sequence), positions, true);
  }

  /// A tentative run, after which the sequence goes on from its first `kept` rows.
  Tensor try_run(int32_t sequence, int32_t first_position, int64_t rows, int64_t kept) {
    const auto trail_for = [&](const Tensor& state) {
      return filled({rows, state.cols()}, NAN).to(state.dtype()).to(ctx_.device());
    };
    state_.matrix_trail = trail_for(state_.matrices);
    state_.history_trail = trail_for(state_.history);
    const Tensor out = run(sequence, first_position, rows);
    if (kept > 0) {
      copy(state_.matrix_trail.slice_rows(kept - 1, kept), state_.matrices.slice_rows(sequence, sequence + 1));
      copy(state_.history_trail.slice_rows(kept - 1, kept), state_.history.slice_rows(sequence, sequence + 1));
    }
    state_ = {state_.matrices, state_.history};
    return out;
  }

  /// A row's inputs depend on its sequence and position alone.
  Tensor add(const std::vector<int32_t>& sequences, const std::vector<int32_t>& positions, bool one_run = false) {
    const Device place = ctx_.device();
    const int64_t channels = weights_.sizes.channels();
    std::vector<Tensor> rows;
    for (size_t i = 0; i < positions.size(); ++i)
      rows.push_back(random_normal({1, channels + hidden_}, dtype_, 10 + positions[i] * kSequences + sequences[i]));
    const Tensor both = join_rows(rows).to(place);
    const TokenPositions places{Tensor::from(sequences).to(place), Tensor::from(positions).to(place), one_run};
    return ctx_.download(ops::delta_net(ctx_, both.slice_cols(0, channels), both.slice_cols(channels, both.cols()),
                                        weights_, places, state_));
  }

 private:
  Context& ctx_;
  DType dtype_;
  int64_t hidden_;
  DeltaNetWeights weights_;
  DeltaNetState state_;
};

class DeltaNetOp : public BackendTest {};

TEST_P(DeltaNetOp, UnevenChunksAndStepsMatchOnePassOfTheReference) {
  for (const DeltaNetSizes& sizes : {kRealHeads, {2, 4, 32, 64, 2}, {2, 2, 20, 12, 5}, {1, 1, 256, 32, 1}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor expected = Net(reference(), sizes, dtype).run(1, 0, 205);
      Net net(ctx(), sizes, dtype);
      int32_t begin = 0;
      for (const int32_t end : {2, 3, 133, 134, 135, 137, 201, 202, 205}) {
        EXPECT_LE(relative_error(net.run(1, begin, end - begin), expected.slice_rows(begin, end)), tolerance(dtype))
            << cat("rows ", begin, " to ", end, ", keys of ", sizes.key_dim, ", ", name_of(dtype));
        begin = end;
      }
    }
  }
}

TEST_P(DeltaNetOp, SequencesInOneStepGiveWhatTheyGiveAlone) {
  constexpr DeltaNetSizes kSizes{3, 6, 128, 128, 4};  // wider than a block of the convolution
  constexpr int64_t kHidden = 6400;                   // and than one pass over the gates
  const auto prepared = [&](Context& context) {
    Net net(context, kSizes, DType::bf16, kHidden);
    net.run(0, 0, 19);
    net.run(2, 0, 2);
    return net;
  };
  Net together = prepared(ctx());
  Net alone = prepared(ctx());
  Net plain = prepared(reference());
  for (int32_t step = 0; step < 5; ++step) {
    const std::vector<int32_t> sequences{2, 1, 0};
    const std::vector<int32_t> positions{2 + step, step, 19 + step};
    const Tensor actual = together.add(sequences, positions);
    EXPECT_LE(relative_error(actual, plain.add(sequences, positions)), tolerance(DType::bf16)) << step;
    for (int row = 0; row < 3; ++row)
      EXPECT_TRUE(same_bits(alone.run(sequences[row], positions[row], 1), actual.slice_rows(row, row + 1))) << step;
  }
}

TEST_P(DeltaNetOp, TentativeRowsHaveTheBitsOfSingleStepsAndCanBeTakenBack) {
  for (const auto& [sizes, hidden] : {std::pair{DeltaNetSizes{2, 4, 128, 128, 4}, 6400}, {{2, 2, 20, 12, 5}, 40}}) {
    Net single(ctx(), sizes, DType::bf16, hidden), tentative(ctx(), sizes, DType::bf16, hidden);
    std::vector<Tensor> steps(20);
    for (int32_t position = 0; position < 20; ++position) steps[position] = single.run(1, position, 1);
    const Tensor expected = join_rows(steps);
    int32_t begin = 0;
    for (const auto& [rows, kept] : {std::pair{3, 1}, {4, 0}, {8, 5}, {2, 2}, {1, 1}, {5, 1}, {4, 4}, {4, 1}}) {
      EXPECT_TRUE(same_bits(tentative.try_run(1, begin, rows, kept), expected.slice_rows(begin, begin + rows)))
          << cat(rows, " rows from ", begin, ", keys of ", sizes.key_dim);
      begin += kept;
    }
    EXPECT_TRUE(same_bits(tentative.run(1, begin, 1), steps[begin]));
  }
}

TEST_P(DeltaNetOp, PositionZeroStartsAfresh) {
  for (const int64_t rows : {1, 7}) {
    Net net(ctx(), kRealHeads, DType::bf16);
    const Tensor first = net.run(0, 0, rows);
    net.run(0, static_cast<int32_t>(rows), 9);
    EXPECT_TRUE(same_bits(net.run(0, 0, rows), first)) << rows;
  }
}

HB_TEST_ON_EVERY_BACKEND(DeltaNetOp);

}  // namespace
}  // namespace halfbyte::test
