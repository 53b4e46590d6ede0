// A decode step's layers: each row's bits must not depend on the batch or on fusion, or drafts would change the text.
#include "core/error.h"
#include "nn/adapter.h"
#include "nn/linear.h"
#include "nn/moe.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "selftest/operands.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using selftest::decode_matrix;
using selftest::kDecodeFormats;

constexpr int64_t kRows = 8;

class FewRows : public BackendTest {
 protected:
  nn::Linear layer(const QuantMatrix& w, const Tensor& bias = {}) {
    nn::Linear linear(ctx(), {{w, bias}});
    linear.move_to(device());
    return linear;
  }
  static Tensor rows(int64_t cols, uint64_t seed) {
    return random_normal({kRows, cols}, DType::bf16, seed).to(device());
  }
};

TEST_P(FewRows, MatchTheReferenceAndThemselvesAlone) {
  for (const Format format : kDecodeFormats) {
    for (const auto& [outputs, inputs] : {std::pair{7, 32}, {50, 352}, {4400, 96}, {33, 2880}, {40, 5120}}) {
      const QuantMatrix w = decode_matrix(format, outputs, inputs);
      const Tensor bias = random_normal({outputs});
      const Tensor x = rows(inputs, 1);
      const nn::Linear linear = layer(w, bias);
      const Tensor y = ctx().download(linear(ctx(), RowSource::plain(x), ctx().empty({kRows, outputs}, DType::f32)));
      const Tensor expected = ops::linear(reference(), ops::prepare(reference(), RowSource::plain(ctx().download(x))),
                                          w, {bias}, Tensor::empty({kRows, outputs}, DType::f32));
      // The same values on both sides, summed in f32 in another order.
      EXPECT_LE(relative_error(y, expected), 1e-5) << cat(name_of(format), " ", outputs, " x ", inputs);
      for (const int64_t count : {1, 3}) {
        const Tensor some =
            linear(ctx(), RowSource::plain(x.slice_rows(5, 5 + count)), ctx().empty({count, outputs}, DType::f32));
        EXPECT_TRUE(same_bits(ctx().download(some), y.slice_rows(5, 5 + count)));
      }
    }
  }
}

TEST_P(FewRows, ComputingTheInputInTheGemmChangesNoBit) {
  for (const Format format : kDecodeFormats) {
    for (const int64_t inputs : {192, 2880, 5120}) {
      const nn::Linear linear = layer(decode_matrix(format, 96, inputs));
      const Tensor gain = random_normal({inputs}, DType::f32, 3).to(device());
      for (const int64_t count : {int64_t{1}, kRows - 1}) {
        const Tensor x = rows(inputs, 1).slice_rows(0, count);
        const Tensor other = rows(inputs, 2).slice_rows(0, count);
        const Residual residual{rows(96, 4).slice_rows(0, count)};
        for (const RowSource& source : {RowSource::norm(x, gain, 1e-6F), RowSource::gate(x, other),
                                        RowSource::gated_norm(x, other, gain.slice_rows(0, 64), 1e-6F)}) {
          SCOPED_TRACE(cat(name_of(format), ", ", count, " x ", inputs, ", kind ", static_cast<int>(source.kind)));
          const auto expect_same = [&](const Tensor& a, const Tensor& b) {
            EXPECT_TRUE(same_bits(ctx().download(a), ctx().download(b)));
          };
          const Tensor input = ops::materialize(ctx(), source);
          const Tensor y = linear(ctx(), RowSource::plain(input));
          const nn::LayerOutput both = linear.keeping_input(ctx(), source);
          expect_same(both.input, input);
          expect_same(both.y, y);
          expect_same(linear.add_to(ctx(), residual, source), ops::add_residual(ctx(), residual, y));
          expect_same(ops::materialize(ctx(), linear.swiglu(ctx(), source)),
                      ops::materialize(ctx(), RowSource::swiglu(y)));
        }
      }
    }
  }
}

TEST_P(FewRows, ALoraAddsItsProductWhetherOrNotTheInputIsFused) {
  constexpr int64_t kOutputs = 96, kRank = 24;
  for (const Format format : kDecodeFormats) {
    for (const int64_t inputs : {192, 5152}) {
      SCOPED_TRACE(cat(name_of(format), ", ", inputs, " inputs"));
      const QuantMatrix w = decode_matrix(format, kOutputs, inputs);
      const nn::LowRank update{random_normal({kRank, inputs}, DType::bf16, 5),
                               random_normal({kOutputs, kRank}, DType::bf16, 6), 0.25F};
      nn::Lora lora = nn::join_loras({update}, kOutputs, DType::bf16);
      for (Tensor* tensor : nn::tensors_of(lora)) *tensor = tensor->to(device());
      nn::Linear linear = layer(w);
      linear.set_lora(lora);
      const RowSource source = RowSource::norm(rows(inputs, 1), random_normal({inputs}).to(device()), 1e-6F);
      const Tensor input = ops::materialize(ctx(), source);
      const Tensor y = linear(ctx(), RowSource::plain(input));

      const Tensor merged = w.dequantize(reference().threads());
      nn::merge(update, merged);
      const Prepared exact = ops::prepare(reference(), RowSource::plain(ctx().download(input).to(DType::f32)));
      // The LoRA's narrow rows and the result are each rounded to bf16, by 0.17% on average.
      EXPECT_LE(relative_error(ctx().download(y), ops::linear(reference(), exact, QuantMatrix::dense(merged))), 3e-3);
      const Residual residual{rows(kOutputs, 4)};
      EXPECT_TRUE(same_bits(ctx().download(linear.add_to(ctx(), residual, source)),
                            ctx().download(ops::add_residual(ctx(), residual, y))));
      EXPECT_TRUE(same_bits(ctx().download(ops::materialize(ctx(), linear.swiglu(ctx(), source))),
                            ctx().download(ops::materialize(ctx(), RowSource::swiglu(y)))));
    }
  }
}

TEST_P(FewRows, AWholeMixtureOfExpertsHasTheBitsOfItsSteps) {
  constexpr int64_t kHidden = 288;
  constexpr int64_t kInner = 160;
  for (const Format format : kDecodeFormats) {
    // Qwen's, with a gated shared expert, and gpt-oss's.
    for (const bool is_qwen : {true, false}) {
      const int64_t count = is_qwen ? 40 : 9;
      const auto experts = [&](int64_t parts, int64_t outputs, int64_t inputs) {
        const auto read = [=](Context& /*ctx*/, int64_t expert, int64_t part) {
          return decode_matrix(format, outputs, inputs, 2 * expert + part);
        };
        return nn::ExpertLinear(ctx(),
                                {.experts = count,
                                 .parts = parts,
                                 .rows = outputs,
                                 .cols = inputs,
                                 .format = format,
                                 .matrix_bytes = read(ctx(), 0, 0).bytes(),
                                 .read = read,
                                 .biases = is_qwen ? Tensor() : random_normal({count, outputs})},
                                nullptr);
      };
      // Small logits, so that every chosen expert has weight.
      std::vector<float> router = random_normal({count + (is_qwen ? 1 : 0), kHidden}).floats();
      for (float& value : router) value /= 16;
      nn::Moe moe{
          .gate =
              layer(QuantMatrix::dense(Tensor::from(router, {std::ssize(router) / kHidden, kHidden}).to(DType::bf16))),
          .router = {.count = is_qwen ? 8 : 4, .scoring = Scoring::softmax},
          .gate_up = is_qwen ? experts(2, kInner, kHidden) : experts(1, 2 * kInner, kHidden),
          .down = experts(1, kHidden, kInner),
          .swiglu = is_qwen ? ExpertSwiglu{} : ExpertSwiglu{7, 1.702F, 1, true},
          .gates_shared = is_qwen};
      if (is_qwen) {
        moe.shared_gate_up = layer(decode_matrix(format, 2 * kInner, kHidden, 100));
        moe.shared_down = layer(decode_matrix(format, kHidden, kInner, 101));
      }
      const Tensor h = rows(kHidden, 1);
      const Tensor gain = random_normal({kHidden}, DType::f32, 3).to(device());
      const Tensor x = ops::materialize(ctx(), RowSource::norm(h, gain, 1e-6F));
      const Tensor in_steps = ctx().download(ops::add_residual(ctx(), {h}, moe.forward(ctx(), x, {}, {})));
      for (const int64_t first : {int64_t{0}, kRows - 1}) {
        const Tensor some = h.slice_rows(first, kRows);
        EXPECT_TRUE(same_bits(ctx().download(moe.add_to(ctx(), some, RowSource::norm(some, gain, 1e-6F), {})),
                              in_steps.slice_rows(first, kRows)))
            << cat(name_of(format), is_qwen ? ", Qwen" : ", gpt-oss", ", from row ", first);
      }
    }
  }
}

HB_TEST_ON_EVERY_BACKEND(FewRows);

}  // namespace
}  // namespace halfbyte::test
