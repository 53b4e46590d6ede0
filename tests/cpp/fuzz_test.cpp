// The fuzz targets on their seeds and a few changed copies. `make fuzz` runs them at length.
#include <set>

#include "core/error.h"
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

/// Copies of the sketch `seed`, each with one tensor emptied or made a scalar. Lines in `seen`, but for their digits,
/// are passed over, so that one block stands for all.
std::vector<std::string> with_degenerate_shapes(const std::string& seed, std::set<std::string>& seen) {
  std::vector<std::string> copies;
  for (size_t line = 0; (line = seed.find("\ntensor ", line)) != std::string::npos; ++line) {
    const size_t open = seed.find('[', line);
    const size_t close = seed.find(']', open);
    std::string kind = seed.substr(line, close - line);
    std::erase_if(kind, [](char letter) { return letter >= '0' && letter <= '9'; });
    if (!seen.insert(kind).second) continue;
    const std::string axes = seed.substr(open + 1, close - open - 1);
    // The long row is so that reading it faults without a sanitizer too.
    for (const std::string& shape : {cat("0, 60000000"), cat("0, ", axes), cat(axes, ", 0"), std::string()})
      copies.push_back(cat(seed.substr(0, open + 1), shape, seed.substr(close)));
  }
  return copies;
}

TEST_P(FuzzTarget, AcceptsOrRefusesEachTensorEmptiedOrMadeAScalar) {
  const Target& target = targets()[GetParam()];
  if (target.name == "safetensors") GTEST_SKIP() << "its inputs are bytes, not sketches";
  const test::ScratchFolder scratch;
  std::set<std::string> seen;
  int64_t tried = 0;
  for (const std::string& seed : target.seeds(scratch / ".")) {
    if (target.name != "case") seen.clear();  // one name means different things in different dialects
    for (const std::string& input : with_degenerate_shapes(seed, seen)) {
      EXPECT_NO_THROW(accepts([&] { target.read(input, scratch / "."); })) << input.substr(0, 2000);
      ++tried;
    }
  }
  EXPECT_GT(tried, 0);
}

INSTANTIATE_TEST_SUITE_P(Of, FuzzTarget, ::testing::Range(size_t{0}, targets().size()),
                         [](const auto& instance) { return std::string(targets()[instance.param].name); });

}  // namespace
}  // namespace halfbyte::fuzz
