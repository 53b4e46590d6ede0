// The ways of running a language model agree with each other. The Python tests compare it with transformers.
#include "runtime/language/decoder.h"

#include <cstdlib>
#include <filesystem>

#include "halfbyte/language_model.h"
#include "jobs/synth/synth.h"
#include "support/support.h"
#include "support/tiny_models.h"

namespace halfbyte::runtime {
namespace {

// Only the order of f32 sums differs, over two layers.
constexpr double kF32Bound = 2e-5;

std::vector<int32_t> random_ids(int64_t count, uint64_t seed = 0) {
  const Tensor ids = test::random_indices(count, test::kTinyVocabulary, seed);
  return {ids.data<int32_t>(), ids.data<int32_t>() + count};
}

Tensor next_logits(Decoder& decoder) {
  const std::span<const float> logits = decoder.next_logits(0);
  return Tensor::from(std::vector(logits.begin(), logits.end()));
}

Tensor step(Decoder& decoder, int32_t id) {
  decoder.launch(std::array{StepRow{0, id}});
  decoder.await();
  return next_logits(decoder);
}

class Decoding : public test::BackendTest {
 protected:
  static void SetUpTestSuite() {
    folder_ = ::testing::TempDir() + "halfbyte-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    jobs::synth(test::tiny_qwen3(), folder_);
  }
  static void TearDownTestSuite() { std::filesystem::remove_all(folder_); }

  static ResidentModel load(const char* dtype = "f32", const char* precision = "w4a16") {
    return {io::Checkpoint(folder_),
            {.device = name_of(device()),
             .dtype = dtype,
             .precision = precision,
             .kernels = std::string(name_of(options().kernels))}};
  }

  static Tensor reference_logits(std::span<const int32_t> ids) {
    ResidentModel plain(io::Checkpoint(folder_), {.precision = "w4a16", .kernels = "reference"});
    return all_logits(plain, ids, std::ssize(ids));
  }

  static inline std::string folder_;
};

TEST_P(Decoding, RecordedStepsMatchOnePassWhileTheCacheGrows) {
  const std::vector<int32_t> ids = random_ids(262);
  static const Tensor kExpected = reference_logits(ids);
  ResidentModel resident = load();
  Decoder decoder(resident);
  decoder.add_prompt(std::span(ids).first(250));
  EXPECT_LE(test::relative_error(next_logits(decoder), kExpected.slice_rows(249, 250)), kF32Bound);
  const int64_t first_bytes = decoder.cache().bytes();
  for (int64_t i = 250; i < 262; ++i) {
    EXPECT_LE(test::relative_error(step(decoder, ids[i]), kExpected.slice_rows(i, i + 1)), kF32Bound) << i;
  }
  EXPECT_GT(decoder.cache().bytes(), first_bytes);
}

TEST_P(Decoding, RewindingForgetsLaterTokens) {
  ResidentModel resident = load("bf16", "w4a8");
  Decoder decoder(resident);
  decoder.add_prompt(random_ids(20));
  const Tensor unrecorded = step(decoder, 7);
  for (const int32_t id : random_ids(5, 1)) step(decoder, id);
  decoder.rewind(20);
  EXPECT_TRUE(test::same_bits(step(decoder, 7), unrecorded));
}

TEST_P(Decoding, TheFastPathsStayNearTheReference) {
  const std::vector<int32_t> ids = random_ids(75);
  static const Tensor kExpected = reference_logits(ids);
  // An operand loses 0.002 in bf16 and up to 0.03 in 8 bits; eight products in a row multiply that by up to ten.
  for (const auto& [precision, bound] : {std::pair{"w4a16", 0.03}, {"w4a8", 0.3}}) {
    ResidentModel resident = load("bf16", precision);
    EXPECT_LE(test::relative_error(all_logits(resident, ids, 70), kExpected), bound) << precision;
  }
}

TEST_P(Decoding, SequencesShareACacheAndAStepWithoutMixing) {
  const std::vector<std::vector<int32_t>> sequences{random_ids(6, 1), random_ids(6, 2), random_ids(6, 3)};
  ResidentModel resident = load();
  Context& ctx = resident.ctx();
  const std::unique_ptr<nn::Cache> cache = resident.model().make_cache(3);
  const auto upload = [&](const std::vector<int32_t>& values) { return ctx.upload(Tensor::from(values)); };
  const Tensor logits = ctx.empty({3, test::kTinyVocabulary}, DType::f32);
  for (int32_t position = 0; position < 6; ++position) {
    if (position % 4 == 0) cache->arrange(ctx, std::vector(3, nn::Extent{position, position + 4}), 0);
    const models::TokenRows rows{upload({sequences[2][position], sequences[0][position], sequences[1][position]}),
                                 {upload({2, 0, 1}), upload({position, position, position})},
                                 3};
    resident.model().logits(ctx, resident.model().forward(ctx, rows, *cache, {}), logits, {});
  }
  for (int row = 0; row < 3; ++row) {
    const Tensor expected = reference_logits(sequences[(row + 2) % 3]).slice_rows(5, 6);
    EXPECT_LE(test::relative_error(ctx.download(logits).slice_rows(row, row + 1), expected), kF32Bound) << row;
  }
}

TEST_P(Decoding, ThePublicModelFollowsAGenerationConfig) {
  LanguageModel model(folder_, {.device = name_of(device())});
  const auto generate = [&](const char* config) {
    return model.generate(random_ids(5), {.generation_config = config});
  };
  EXPECT_EQ(generate(R"({"max_new_tokens": 3, "sequence_bias": [[[7], 1000]], "forced_eos_token_id": 9})"),
            (std::vector<int32_t>{7, 7, 9}));
  EXPECT_TRUE(test::fails_with([&] { generate(R"({"stop_strings": "a"})"); }, {"stop_strings", "tokenizer"}));
}

TEST_P(Decoding, ThePublicModelGeneratesWhatItsLogitsName) {
  LanguageModel model(folder_, {.device = name_of(device()),
                                .dtype = "f32",
                                .precision = "w4a16",
                                .kernels = std::string(name_of(options().kernels))});
  std::vector<int32_t> ids = random_ids(5);
  int seen = 0;
  const std::vector<int32_t> answer = model.generate(ids, {.on_token = [&](int32_t) { return ++seen < 4; }});
  ASSERT_EQ(answer.size(), 4);
  for (const int32_t id : answer) {
    const std::vector<float> logits = model.logits(ids);
    const auto last_row = logits.end() - model.vocabulary();
    EXPECT_EQ(std::max_element(last_row, logits.end()) - last_row, id);
    ids.push_back(id);
  }
  std::vector<TokenLogprobs> tokens;
  model.generate(random_ids(5), {.max_tokens = 4,
                                 .on_logprobs = [&](const TokenLogprobs& token) { tokens.push_back(token); },
                                 .top_logprobs = 2});
  ASSERT_EQ(tokens.size(), 4);
  EXPECT_EQ(tokens[3].top.at(0), std::pair(answer[3], tokens[3].logprob));
  EXPECT_EQ(Json::parse(model.describe_run(), "run")["precision"].string(), "w4a16");
  EXPECT_TRUE(test::fails_with([&] { model.generate(std::vector{150}); }, {"150", "vocabulary"}));
}

HB_TEST_ON_EVERY_BACKEND(Decoding);

}  // namespace
}  // namespace halfbyte::runtime
