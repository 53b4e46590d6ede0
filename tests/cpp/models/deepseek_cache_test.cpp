// The whole models' caches against the sizes that follow from DeepSeek's row formats.
#include "models/deepseek_v4/attention_cache.h"
#include "models/deepseek_v4/family.h"
#include "support/support.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

double cache_bytes(const Config& config, int64_t tokens, bool fp8) {
  Context ctx({.dtype = DType::bf16, .threads = 1, .fp8_cache = fp8});
  int64_t total = 0;
  for (const LayerConfig& layer : config.layers) {
    AttentionCache cache(config, layer, 1);
    cache.resize(ctx, tokens);
    EXPECT_EQ(cache.bytes_for(ctx, tokens), cache.bytes());
    total += cache.bytes();
  }
  return static_cast<double>(total);
}

void expect_growth(const models::SynthModel& model, bool fp8, double token_bytes, double most_fixed_bytes) {
  const Config config = Config::read(model.config);
  const double few = cache_bytes(config, 6'500, fp8);
  const double many = cache_bytes(config, 65'000, fp8);
  // Neither length ends on a whole block of 128.
  EXPECT_NEAR((many - few) / (65'000 - 6'500), token_bytes, 1);
  EXPECT_LE(few - 6'500 * token_bytes, most_fixed_bytes);
}

TEST(DeepSeekCache, GrowsByTheCompressedRowsAndTheIndexersKeys) {
  const models::SynthModel flash = presets().at(0).describe({43, 1});
  const models::SynthModel pro = presets().at(1).describe({61, 1});
  expect_growth(pro, false, 9848, 27e6);
  expect_growth(pro, true, 5511, 27e6);
  expect_growth(flash, false, 6880, 18e6);
  expect_growth(flash, true, 3850, 18e6);
}

}  // namespace
}  // namespace halfbyte::models::deepseek_v4
