#include "ops/elementwise.h"

#include <cmath>

#include "support/support.h"

namespace halfbyte::test {
namespace {

class ArgmaxOp : public BackendTest {};

TEST_P(ArgmaxOp, TakesTheFirstLargestAndFlagsWhatIsNotFinite) {
  constexpr int kLast = 5002;
  const Tensor logits = random_normal({6, kLast + 1}, DType::f32, 0, -20);
  logits.row<float>(0)[kLast] = -3;
  logits.row<float>(1)[4100] = logits.row<float>(1)[17] = 5;
  logits.row<float>(2)[0] = -0.0F;
  logits.row<float>(2)[9] = 0;
  logits.row<float>(3)[2500] = NAN;
  logits.row<float>(4)[1] = -INFINITY;
  logits.row<float>(5)[kLast] = INFINITY;
  const Tensor ids = ctx().empty({6}, DType::i32);
  ops::argmax(ctx(), logits.to(device()), ids);
  EXPECT_EQ(ctx().download(ids).floats(), (std::vector<float>{kLast, 17, 0, -1, -1, -1}));
}

HB_TEST_ON_EVERY_BACKEND(ArgmaxOp);

}  // namespace
}  // namespace halfbyte::test
