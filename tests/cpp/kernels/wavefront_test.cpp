// The HIP platform header, on wavefronts that the host emulates. Shuffles are all that depends on their width.
#include <gtest/gtest.h>

#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels {
namespace {

class Wavefront : public testing::TestWithParam<unsigned> {
 protected:
  /// Three warps, so that the last wavefront of 64 is half empty.
  static constexpr unsigned kThreads = 96;

  template <class Function>
  static auto in_each_thread(const Function& function) {
    std::vector<decltype(function(0U))> results(kThreads);
    emulated::run_block(kThreads, GetParam(), [&] { results[threadIdx.x] = function(threadIdx.x); });
    return results;
  }
};

TEST_P(Wavefront, ShufflesStayInTheirWarp) {
  constexpr uint64_t kInBothWords = 0x100000003;
  const auto results = in_each_thread([](unsigned thread) {
    const auto reversed = static_cast<int>(kWarpSize - 1 - thread % kWarpSize);
    return std::pair{shuffle_from(thread * kInBothWords, reversed), shuffle_xor(thread, 21)};
  });
  for (unsigned thread = 0; thread < kThreads; ++thread)
    EXPECT_EQ(results[thread], std::pair((thread ^ 31) * kInBothWords, thread ^ 21)) << "thread " << thread;
}

TEST_P(Wavefront, EachGroupOfLanesGetsItsOwnSum) {
  for (const int lanes : {1, 2, 16, kWarpSize}) {
    const auto sums =
        in_each_thread([&](unsigned thread) { return reduce_lanes<Sum>(static_cast<float>(thread), lanes); });
    for (int thread = 0; thread < std::ssize(sums); ++thread) {
      const int first = thread - thread % lanes;
      EXPECT_EQ(2 * sums[thread], lanes * (2 * first + lanes - 1)) << lanes << " lanes, thread " << thread;
    }
  }
}

TEST_P(Wavefront, EveryThreadGetsTheBlocksSumAndLargestSize) {
  const auto results = in_each_thread([](unsigned thread) {
    const auto own = static_cast<float>(thread);
    return std::pair{reduce_block<Sum>(own), reduce_block<Amax>(thread == 40 ? 1000 : own)};
  });
  for (const auto& result : results) EXPECT_EQ(result, std::pair(95.0F * 48, 1000.0F));
}

INSTANTIATE_TEST_SUITE_P(Width, Wavefront, testing::Values(32, 64), testing::PrintToStringParamName());

TEST(HipPlatform, RoundsAsNvidiasInstructionsDo) {
  // OCP's E4M3 reaches 448 and has a negative zero; FNUZ ends at 240, and its 0x80 is NaN.
  EXPECT_EQ(pack_e4m3(1, 448, 1e9F, -0.0F), 0x807E7E38U);
  // Ties go to the even neighbour: 1 + 2^-8 down, and 1 + 3 * 2^-8 up.
  EXPECT_EQ(pack_bf16(0x1.01p0F, 0x1.03p0F), 0x3F823F80U);
  EXPECT_EQ(add_bf16_pairs(pack_bf16(1, 0x1.02p0F), pack_bf16(0x1p-8F, 0x1p-8F)), 0x3F823F80U);
  EXPECT_EQ(multiply_bf16_pairs(pack_bf16(3, -0.5F), pack_bf16(5, 4)), pack_bf16(15, -2));
  EXPECT_TRUE(std::isnan(device_grow_amax(NAN, 1)) && std::isnan(device_grow_amax(1, NAN)));
}

}  // namespace
}  // namespace halfbyte::kernels
