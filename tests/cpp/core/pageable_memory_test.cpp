// Where the system caps page-locked memory, as WSL does. The linker sends CUDA's two ways to lock through this file.
#ifdef HALFBYTE_WRAPS_CUDA
#include <atomic>

#include "halfbyte/language_model.h"
#include "nn/weight_store.h"
#include "support/tiny_models.h"

namespace halfbyte::test {

int real_allocate_locked(void** memory, size_t bytes) asm("__real_cudaMallocHost");
int wrapped_allocate_locked(void** memory, size_t bytes) asm("__wrap_cudaMallocHost");
int real_lock(void* memory, size_t bytes, unsigned flags) asm("__real_cudaHostRegister");
int wrapped_lock(void* memory, size_t bytes, unsigned flags) asm("__wrap_cudaHostRegister");

namespace {

constexpr int kCudaErrorMemoryAllocation = 2;

/// While one exists, no memory can be page-locked.
struct Cap {
  Cap() { refusals = 0; }
  ~Cap() { refusals = -1; }
  static bool refuses() { return refusals >= 0 && ++refusals > 0; }

  static inline std::atomic<int> refusals = -1;
};

}  // namespace

int wrapped_allocate_locked(void** memory, size_t bytes) {
  return Cap::refuses() ? kCudaErrorMemoryAllocation : real_allocate_locked(memory, bytes);
}

int wrapped_lock(void* memory, size_t bytes, unsigned flags) {
  return Cap::refuses() ? kCudaErrorMemoryAllocation : real_lock(memory, bytes, flags);
}

namespace {

class PageableMemory : public BackendTest {};

TEST_P(PageableMemory, GivesTheSameTokens) {
  const auto generate = [] {
    return LanguageModel(tiny_models().language, load_options(GetParam(), 1))
        .generate_batch(std::vector<std::vector<int32_t>>{{1, 2}, {3}}, {.max_tokens = 8});
  };
  const auto expected = generate();
  const Cap cap;
  EXPECT_EQ(generate(), expected);
  EXPECT_GT(Cap::refusals, 0);
}

TEST_P(PageableMemory, StreamsBlocks) {
  constexpr int64_t kValues = 5 << 20;
  struct Block final : nn::Weights {
    explicit Block(int64_t index) : values(random_normal({kValues}, DType::f32, index)) {}
    std::vector<Tensor*> tensors() override { return {&values}; }
    Tensor values;
  };
  const Cap cap;
  nn::WeightStore store(
      ctx(), std::vector<int64_t>(4, 4 * kValues + 512), [](int64_t index) { return std::make_unique<Block>(index); },
      nn::WeightStore::Source::host_copy);
  store.place(0);
  for (int64_t turn = 0; turn < 6; ++turn) {
    const Tensor seen = ctx().download(dynamic_cast<Block&>(store.borrow(turn % 4, (turn + 1) % 4)).values);
    EXPECT_TRUE(same_bits(seen, Block(turn % 4).values)) << turn;
  }
  EXPECT_GT(Cap::refusals, 0);
}

INSTANTIATE_TEST_SUITE_P(On, PageableMemory, ::testing::Values(Backend{"gpu_best", Device::gpu(), KernelSet::best}),
                         [](const auto& instance) { return std::string(instance.param.name); });

}  // namespace
}  // namespace halfbyte::test
#endif
