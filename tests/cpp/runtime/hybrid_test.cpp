// Jobs on a model whose cache cannot be cut back.
#include "halfbyte/language_model.h"
#include "jobs/language/generate.h"
#include "jobs/synth/synth.h"
#include "models/qwen/family.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::runtime {
namespace {

constexpr models::qwen::Qwen35Sizes kTiny{128, 128, 2, 1, 1, 2, 150};

std::vector<int32_t> prompt_of(int64_t length, uint64_t seed = 0) {
  const Tensor ids = test::random_indices(length, kTiny.vocabulary, seed);
  return {ids.data<int32_t>(), ids.data<int32_t>() + length};
}

class Hybrid : public test::BackendTest {
 protected:
  std::string model() {
    if (path_.empty()) path_ = jobs::synth(describe_qwen3_5(kTiny, 5), folder_ / "model").path;
    return path_;
  }

  ResidentModel load(const char* dtype = "f32") {
    return {io::Checkpoint(model()),
            {.device = name_of(device()),
             .dtype = dtype,
             .precision = "w4a16",
             .kernels = std::string(name_of(options().kernels))}};
  }

 private:
  test::ScratchFolder folder_;
  std::string path_;
};

TEST_P(Hybrid, TakesNoDraftsUnaskedWhereTheirMemoryWouldBeMissed) {
  ResidentModel resident = load();
  const auto cache = resident.model().make_cache(1);
  cache->reserve(resident.ctx(), 1);
  int64_t bytes = kTiny.vocabulary * resident.model().hidden_size();
  for (const Tensor& part : cache->running_state(0)) bytes += 4 * part.bytes();
  EXPECT_FALSE(has_room_for_drafts(resident, 2 * bytes));
  EXPECT_TRUE(has_room_for_drafts(resident, 4 * bytes));
  EXPECT_TRUE(has_room_for_drafts(resident, resident.spare_bytes()));
}

TEST_P(Hybrid, AHeadDraftsAfterAnyStepsWhatItDraftsAfterOnePrompt) {
  ResidentModel resident = load();
  const auto exact = resident.model().load_draft_head(resident.ctx(), resident.checkpoint(), /*quantizes=*/false);
  const auto draft_logits = [](Decoder& decoder, int32_t id) {
    nn::Recorder recorder({"mtp.logits"});
    decoder.set_probe(nn::Probe(recorder));
    decoder.launch(std::vector(4, StepRow{0, id}), StepKind::head_drafts);
    decoder.await();
    return recorder.result("mtp.logits").slice_rows(0, 3);
  };
  const std::vector<int32_t> text = prompt_of(40);
  Decoder stepped(resident, {}, {}, exact.get());
  stepped.feed(std::span(text).first(7), 0, 0, text[7]);
  stepped.end_prompt(0, stepped.feed(std::span(text).subspan(7, 3), 1), {.given_id = text[10]});
  for (const int64_t kept : {1, 0, 3, 2, 0, 4, 1, 2}) {
    std::vector<StepRow> rows;
    for (int64_t i = 0, at = stepped.length(); i < (kept == 0 ? 1 : 4); ++i)
      rows.push_back({0, i < std::max<int64_t>(kept, 1) ? text[at + i] : 0, {.given_id = text[at + i + 1]}});
    stepped.launch(rows, kept == 0 ? StepKind::plain : StepKind::given_drafts);
    stepped.await();
    if (kept > 0) stepped.keep(kept);
  }
  const int64_t length = stepped.length();
  const auto afresh = [&](const models::DraftHead* head) {
    Decoder decoder(resident, {}, {}, head);
    decoder.add_prompt(std::span(text).first(length));
    return draft_logits(decoder, text[length]);
  };
  const Tensor expected = afresh(exact.get());
  // Only the order of f32 sums differs.
  EXPECT_LE(test::relative_error(draft_logits(stepped, text[length]), expected), 2e-5);
  // A weight loses a tenth in NVFP4, and a draft passes through six such layers in a row.
  const double error = test::relative_error(afresh(resident.draft_head()).slice_rows(0, 1), expected.slice_rows(0, 1));
  EXPECT_LE(error, 0.3);
  EXPECT_GE(error, 0.03);
}

TEST_P(Hybrid, AChatReusesWhatItCanAndAnswersAsAFreshRunDoes) {
  ResidentModel resident = load();
  const jobs::GenerateSettings settings{.max_tokens = 4};
  jobs::Generator chat(resident, /*is_chat=*/true);
  std::vector<int32_t> prompt = prompt_of(40);
  std::vector<int32_t> answer;
  const auto reused = [&] {
    const jobs::Generation turn = chat.generate({prompt, settings});
    answer = turn.ids;
    EXPECT_EQ(answer, jobs::Generator(resident).generate({prompt, settings}).ids);
    return turn.reused_tokens;
  };
  EXPECT_EQ(reused(), 0);
  prompt.insert(prompt.end(), answer.begin(), answer.end());
  EXPECT_EQ(reused(), 43) << "an extension";
  prompt[35] = (prompt[35] + 1) % kTiny.vocabulary;
  EXPECT_EQ(reused(), 24) << "a change after the mark";
  prompt[3] = (prompt[3] + 1) % kTiny.vocabulary;
  EXPECT_EQ(reused(), 0) << "a change before it";
}

TEST_P(Hybrid, EachPromptOfABatchGivesWhatItGivesAlone) {
  LanguageModel public_model(model(), {.device = name_of(device()),
                                       .dtype = "f32",
                                       .precision = "w4a16",
                                       .kernels = std::string(name_of(options().kernels))});
  const std::vector<std::vector<int32_t>> prompts{prompt_of(9, 1), prompt_of(1, 2), prompt_of(30, 3), prompt_of(2, 4),
                                                  prompt_of(5, 5)};
  const std::vector<int64_t> lengths{12, 3, 1, 7, 5};
  for (const Sampling& sampling : {Sampling{}, Sampling{.temperature = 0.3, .seed = 4}}) {
    std::vector<int64_t> left = lengths;
    const auto answers = public_model.generate_batch(
        prompts,
        {.sampling = sampling, .batch = 3, .on_token = [&](int64_t index, int32_t) { return --left[index] > 0; }});
    ASSERT_EQ(answers.size(), prompts.size());
    for (size_t i = 0; i < prompts.size(); ++i)
      EXPECT_EQ(answers[i], public_model.generate(prompts[i], {sampling, lengths[i]})) << i;
  }
  EXPECT_TRUE(public_model.generate_batch({}).empty());
  EXPECT_TRUE(test::fails_with(
      [&] {
        public_model.generate_batch(std::vector<std::vector<int32_t>>{{1}, {150}});
      },
      {"prompt 2 of 2", "vocabulary"}));
}

TEST_P(Hybrid, TheFastPathStaysNearTheReference) {
  const std::vector<int32_t> ids = prompt_of(75);
  ResidentModel plain(io::Checkpoint(model()), {.precision = "w4a16", .kernels = "reference"});
  static const Tensor kExpected = all_logits(plain, ids, 75);
  // Each of five layers rounds some fifteen times, by 0.002 in bf16, and later layers amplify that a few times.
  for (const auto& [dtype, bound] : {std::pair{"f32", 2e-5}, {"bf16", 0.06}}) {
    ResidentModel resident = load(dtype);
    EXPECT_LE(test::relative_error(all_logits(resident, ids, 70), kExpected), bound) << dtype;
  }
}

HB_TEST_ON_EVERY_BACKEND(Hybrid);

}  // namespace
}  // namespace halfbyte::runtime
