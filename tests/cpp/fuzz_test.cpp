// The fuzz targets on their seeds and a few changed copies. `make fuzz` runs them at length.
#include "fuzz/mutator.h"
#include "fuzz/targets.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::fuzz {
namespace {

class FuzzTarget : public ::testing::TestWithParam<size_t> {};

TEST_P(FuzzTarget, AcceptsItsSeedsAndAcceptsOrRefusesTheirMutations) {
  constexpr uint64_t kMutationsOfEachSeed = 5;
  const Target& target = targets()[GetParam()];
  const test::ScratchFolder scratch;
  const std::vector<std::string> seeds = target.seeds(scratch / ".");
  Mutator mutate(seeds);
  uint64_t draw = 0;
  for (const std::string& seed : seeds) {
    EXPECT_NO_THROW(target.read(seed, scratch / ".")) << seed.substr(0, 300);
    for (uint64_t count = 0; count < kMutationsOfEachSeed; ++count) {
      const std::string input = mutate(seed, ++draw);
      EXPECT_NO_THROW(accepts([&] { target.read(input, scratch / "."); })) << input;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Of, FuzzTarget, ::testing::Range(size_t{0}, targets().size()),
                         [](const auto& instance) { return std::string(targets()[instance.param].name); });

}  // namespace
}  // namespace halfbyte::fuzz
