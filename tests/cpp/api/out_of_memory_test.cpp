// Each allocation of a job is made to fail in turn. The linker sends the library's allocations through this file.
// tests/exhaust_gpu.py fills a real GPU, which reaches those of the driver and of cuBLASLt too.
#ifdef HALFBYTE_WRAPS_ALLOCATIONS
#include "core/out_of_memory.h"

#include <atomic>

#include "halfbyte/language_model.h"
#include "jobs/language/generate.h"
#include "support/tiny_models.h"

namespace halfbyte::test {

using Memory = std::shared_ptr<void>;

Memory real_allocate(Device device, int64_t bytes) asm("__real__ZN8halfbyte8allocateENS_6DeviceEl");
Memory wrapped_allocate(Device device, int64_t bytes) asm("__wrap__ZN8halfbyte8allocateENS_6DeviceEl");
Memory real_pin(int64_t bytes) asm("__real__ZN8halfbyte3gpu15allocate_pinnedEl");
Memory wrapped_pin(int64_t bytes) asm("__wrap__ZN8halfbyte3gpu15allocate_pinnedEl");
Memory real_take(Arena* arena, int64_t bytes) asm("__real__ZN8halfbyte5Arena4takeEl");
Memory wrapped_take(Arena* arena, int64_t bytes) asm("__wrap__ZN8halfbyte5Arena4takeEl");

namespace {

struct Ledger {
  std::atomic<int64_t> before_failure = -1;  ///< negative for never
  std::atomic<int64_t> live_bytes = 0;
};

Ledger& ledger() {
  static constinit Ledger one;
  return one;
}

void count_down(Device device) {
  if (ledger().before_failure >= 0 && ledger().before_failure-- == 0) throw OutOfMemory(device, "the test refuses it");
}

Memory counted(const Memory& memory, int64_t bytes) {
  ledger().live_bytes += bytes;
  return {memory.get(), [memory, bytes](void* /*piece*/) { ledger().live_bytes -= bytes; }};
}

}  // namespace

Memory wrapped_allocate(Device device, int64_t bytes) {
  count_down(device);
  return counted(real_allocate(device, bytes), bytes);
}

Memory wrapped_pin(int64_t bytes) {
  count_down(Device::cpu());
  return counted(real_pin(bytes), bytes);
}

Memory wrapped_take(Arena* arena, int64_t bytes) {
  count_down(Device::cpu());
  return real_take(arena, bytes);
}

namespace {

using Ids = std::vector<int32_t>;

/// The message, or nothing if `job` makes no more than `allowed` allocations.
std::string starve(int64_t allowed, const std::function<void()>& job) {
  std::string message;
  ledger().before_failure = allowed;
  try {
    job();
  } catch (const Error& error) {
    message = error.what();
  }
  ledger().before_failure = -1;
  return message;
}

class Starved : public BackendTest {
 protected:
  static LoadOptions how() { return load_options(GetParam(), 1); }

  /// `load()` gives a fresh model, which after a failed `job(model)` must give what one that never failed does.
  template <class Load, class Job>
  static void expect_recovery(const Load& load, const Job& job, std::string_view advice) {
    constexpr int64_t kPlenty = 1'000'000;
    const auto expected = job(*load());
    const int64_t bytes_before = ledger().live_bytes;
    int64_t allocations = 0;
    {
      const auto model = load();
      ledger().before_failure = kPlenty;
      job(*model);
      allocations = kPlenty - ledger().before_failure.exchange(-1);
    }
    int advised = 0;
    const int64_t stride = 1 + allocations / (device().is_gpu() ? 20 : 12);
    for (int64_t allowed = allocations - 1; allowed >= 0; allowed -= stride) {
      const auto model = load();
      const std::string message = starve(allowed, [&] { job(*model); });
      EXPECT_TRUE(message.starts_with("out of")) << allowed << " of " << allocations << ": " << message;
      advised += message.find(advice) != std::string::npos ? 1 : 0;
      EXPECT_EQ(job(*model), expected) << allowed << " of " << allocations;
    }
    EXPECT_GE(advised, 5) << advice;
    EXPECT_EQ(ledger().live_bytes, bytes_before);
  }
};

TEST_P(Starved, ALoadThatFailsKeepsNothing) {
  const std::string& path = tiny_models().language;
  const int64_t bytes_before = ledger().live_bytes;
  int advised = 0;
  for (int64_t allowed = 0;; allowed += 1 + allowed / 4) {
    const std::string message = starve(allowed, [&] { const LanguageModel model(path, how()); });
    EXPECT_EQ(ledger().live_bytes, bytes_before) << allowed;
    if (message.empty()) break;
    advised += message.find("smaller model") != std::string::npos ? 1 : 0;
  }
  EXPECT_GE(advised, 5);
}

// On a GPU the third token's step is being recorded when it fails.
TEST_P(Starved, AChatGoesOn) {
  struct Chat {
    runtime::ResidentModel model{io::Checkpoint(tiny_models().language),
                                 {.device = how().device, .kernels = how().kernels, .threads = 1}};
    jobs::Generator generator{model, /*is_chat=*/true};
  };
  expect_recovery([] { return std::make_unique<Chat>(); },
                  [](Chat& chat) {
                    return chat.generator.generate({{1, 2, 3}, {.max_tokens = 4}}).ids;
                  },
                  "--max-tokens");
}

TEST_P(Starved, ABatchGoesOn) {
  expect_recovery([] { return std::make_unique<LanguageModel>(tiny_models().language, how()); },
                  [](LanguageModel& model) {
                    return model.generate_batch(std::vector<Ids>{{1, 2}, {3}}, {.max_tokens = 4});
                  },
                  "--batch");
}

TEST_P(Starved, ADenoiserWithALoraGoesOn) {
  const auto load = [] {
    auto model = std::make_unique<H3Model>(tiny_models().denoiser, how());
    model->load_lora(tiny_models().lora);
    return model;
  };
  expect_recovery(
      load, [](H3Model& model) { return model.sample(tiny_clip()).video; }, "shorter clip");
}

HB_TEST_ON_EVERY_BACKEND(Starved);

}  // namespace
}  // namespace halfbyte::test
#endif
