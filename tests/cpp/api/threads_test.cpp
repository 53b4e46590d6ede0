// Threads that share a model, or a device, get what each would get alone.
#include <future>

#include "halfbyte/language_model.h"
#include "support/tiny_models.h"

namespace halfbyte {
namespace {

using Ids = std::vector<int32_t>;

/// Calls `work(0)` to `work(count - 1)`, each on a thread, and then again one by one.
template <class Work>
void expect_as_alone(int count, const Work& work) {
  std::vector<std::future<decltype(work(0))>> together(count);
  for (int index = 0; index < count; ++index) together[index] = std::async(std::launch::async, work, index);
  for (const auto& result : together) result.wait();
  for (int index = 0; index < count; ++index) EXPECT_EQ(together[index].get(), work(index)) << "thread " << index;
}

Ids answer(LanguageModel& model, int seed) {
  return model.generate(Ids{1, 2, seed},
                        {.sampling = {.temperature = 1, .seed = static_cast<uint64_t>(seed)}, .max_tokens = 5});
}

class Threads : public test::BackendTest {
 protected:
  static LoadOptions how() { return test::load_options(GetParam(), 2); }
};

TEST_P(Threads, ShareALanguageModel) {
  LanguageModel model(test::tiny_models().language, how());
  expect_as_alone(4, [&](int index) {
    EXPECT_NE(model.describe_run().find("precision"), std::string::npos);
    return std::tuple(answer(model, index), model.logits(Ids{index, 7}),
                      model.generate_batch(std::vector<Ids>{{index}, {5, 6}}, {.max_tokens = 3}));
  });
}

TEST_P(Threads, ShareADenoiser) {
  H3Model model(test::tiny_models().denoiser, how());
  model.load_lora(test::tiny_models().lora);
  expect_as_alone(3, [&](int index) {
    model.set_loras({{"lora", 0.5}});
    return model.sample(test::tiny_clip(index)).video;
  });
}

TEST_P(Threads, ACallbackMayCallItsModel) {
  LanguageModel model(test::tiny_models().language, how());
  const Ids expected = answer(model, 3);
  const auto ask = [&](int32_t /*id*/) { return answer(model, 3) == expected; };
  EXPECT_EQ(model.generate(Ids{9}, {.max_tokens = 3, .on_token = ask}), model.generate(Ids{9}, {.max_tokens = 3}));
}

// On a GPU, one thread's load or drop falls into another's recording of a graph, and the models outnumber the streams.
TEST_P(Threads, LoadRunAndDropModelsOfTheirOwn) {
  const int rounds = device().is_gpu() ? 3 : 1;
  expect_as_alone(6, [&](int index) {
    std::vector<Ids> answers;
    for (int round = 0; round < rounds; ++round) {
      LanguageModel model(test::tiny_models().language, how());
      for (int again = 0; again < rounds; ++again) answers.push_back(answer(model, index + again));
    }
    return answers;
  });
}

HB_TEST_ON_EVERY_BACKEND(Threads);

}  // namespace
}  // namespace halfbyte
