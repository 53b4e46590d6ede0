// Training on a small synthetic model, on every backend. The Python tests compare the gradients with PyTorch's.
#include "jobs/h3/train/trainer.h"

#include <unistd.h>

#include <filesystem>
#include <set>

#include "core/arena.h"
#include "core/error.h"
#include "halfbyte/train.h"
#include "jobs/synth/synth.h"
#include "models/h3/family.h"
#include "support/support.h"

namespace halfbyte::jobs {
namespace {

using test::random_normal;
using test::relative_error;
using test::same_bits;

constexpr h3::Config kSmall{.hidden = 128, .blocks = 6, .refiner_blocks = 1, .heads = 1, .ffn = 128, .text_width = 64};

/// Written once for all tests.
struct ModelFile {
  ModelFile() { synth(describe_h3(kSmall), path); }
  ~ModelFile() { std::filesystem::remove(path); }

  std::string path = cat(::testing::TempDir(), "halfbyte-trainer-", getpid(), ".safetensors");
};

const std::string& model_path() {
  static const ModelFile kFile;
  return kFile.path;
}

Example example(int64_t frames, int64_t side) {
  const h3::Latents latents{random_normal({1, 24, frames, side, side}), random_normal({1, 32, 2, 3}, DType::f32, 1)};
  const Tensor text = random_normal({5, kSmall.text_width}, DType::f32, 2);
  return {cat(frames, " frames"), [=] { return Encoded{latents, true, text}; }};
}

struct Session {
  explicit Session(const LoadOptions& choices, std::vector<Example> examples = {example(2, 4)})
      : resident(io::Checkpoint(model_path()), for_training(choices)),
        trainer(resident, complete_settings(Json::Object{{"rank", 4}, {"learning_rate", 1e-2}}), std::move(examples),
                random_normal({1, kSmall.text_width})) {}

  /// The second step's gradients, which reach both factors.
  Tensor train() {
    trainer.step();
    trainer.step();
    return trainer.lora().gradients();
  }

  ResidentDenoiser resident;
  Trainer trainer;
};

class Training : public test::BackendTest {
 protected:
  static LoadOptions choices(const char* dtype = nullptr) {
    LoadOptions chosen{.device = name_of(device()), .kernels = std::string(name_of(GetParam().kernels))};
    if (dtype != nullptr) chosen.dtype = dtype;
    return chosen;
  }
};

TEST_P(Training, MatchesTheReferenceKernels) {
  const auto gradients = [](const LoadOptions& how) {
    Session session(how);
    h3::TrainedLora& lora = session.trainer.lora();
    copy(Random(1).normal_tensor(lora.values().shape(), 0.05F), lora.values());
    session.trainer.lora().send_values();
    session.trainer.step();
    return lora.gradients();
  };
  static const Tensor kExpected = gradients({.kernels = "reference"});
  EXPECT_LE(relative_error(gradients(choices("f32")), kExpected), 1e-4);
  // Some hundred roundings of 2^-9 lie between the loss and the first block.
  EXPECT_LE(relative_error(gradients(choices("bf16")), kExpected), 0.04);
}

TEST_P(Training, StreamingAndThreadsChangeNoBit) {
  LoadOptions how = choices();
  how.threads = 1;
  Session resident(how);
  how.threads = 3;
  how.max_memory = cat(resident.trainer.describe()["plan"]["total_bytes"].integer() - 1);
  Session streamed(how);
  EXPECT_LT(streamed.trainer.describe()["plan"]["resident_blocks"].integer(), kSmall.blocks);
  EXPECT_TRUE(same_bits(streamed.train(), resident.train()));
}

TEST_P(Training, KeepingAttentionChangesNoBit) {
  Session session(choices());
  session.train();
  const Encoded clip = example(2, 4).load();
  h3::Denoiser denoiser(session.resident.model(),
                        h3::pack({clip.text, std::vector(5, h3::Tag::text)}, h3::size_of(clip.latents)));
  h3::TrainedLora& lora = session.trainer.lora();
  const auto gradients = [&](bool keeps_attention) {
    const h3::Denoiser::Pass pass = denoiser.forward_keeping(h3::to_rows(clip.latents), {0.8, 0.5}, keeps_attention);
    denoiser.backward(pass, pass.velocity, lora.sums());
    lora.collect_gradients();
    return lora.gradients().clone();
  };
  EXPECT_TRUE(same_bits(gradients(true), gradients(false)));
}

TEST_P(Training, StaysWithinItsPlan) {
  Session session(choices(), {example(1, 4), example(2, device().is_gpu() ? 64 : 24)});
  session.train();
  EXPECT_EQ(session.resident.ctx().arena().reserved_bytes(),
            session.trainer.describe()["plan"]["work_bytes"].integer());
}

HB_TEST_ON_EVERY_BACKEND(Training);

TEST(Trainer, TakesEachExampleOnceAnEpochInANewOrder) {
  Session session({.device = "cpu"}, {example(1, 2), example(2, 2), example(3, 2), example(4, 2)});
  std::set<std::vector<size_t>> orders;
  for (int64_t epoch = 0; epoch < 5; ++epoch) {
    std::vector<size_t> order;
    for (int64_t turn = 0; turn < 4; ++turn) order.push_back(session.trainer.draw(4 * epoch + turn).example);
    EXPECT_EQ(std::set(order.begin(), order.end()).size(), 4);
    orders.insert(order);
  }
  EXPECT_GT(orders.size(), 2);
}

TEST(Trainer, TheNativeProbePasses) {
  const TrainingProbeResult result = halfbyte::probe_training(model_path(), {.device = "cpu"}, {.block = 2});
  EXPECT_TRUE(result.passed);
  EXPECT_EQ(Json::parse(result.report, "the report")["steps"].array().size(), 2);
}

}  // namespace
}  // namespace halfbyte::jobs
