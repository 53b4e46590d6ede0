#include <atomic>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <thread>

#include "core/arena.h"
#include "core/error.h"
#include "core/gpu.h"
#include "core/json.h"
#include "core/random.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

TEST(Scalar, EveryF16DecodesByItsFormulaAndEncodesBack) {
  int wrong = 0;
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const double value = bits < 1024 ? std::ldexp(bits, -24) : std::ldexp(1024 + bits % 1024, bits / 1024 - 25);
    const float halfway = (decode_f16(bits) + decode_f16(bits + 1)) / 2;
    const bool is_right = decode_f16(bits) == value && encode_f16(-decode_f16(bits)) == (bits | 0x8000) &&
                          encode_f16(halfway) == bits + bits % 2;
    wrong += is_right ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(encode_f16(65520), 0x7C00);
}

TEST(Scalar, Bf16TiesGoToEvenAndNanStaysNan) {
  EXPECT_EQ(decode_bf16(encode_bf16(257)), 256);
  EXPECT_EQ(decode_bf16(encode_bf16(259)), 260);
  EXPECT_TRUE(std::isnan(decode_bf16(encode_bf16(from_bits(0x7F800001)))));
}

TEST(Tensor, ViewsShareMemoryAndCopiesHonourTheirStride) {
  const Tensor whole = Tensor::from(std::vector<float>{1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor slice = whole.slice_cols(1, 3);
  EXPECT_EQ(slice.to(DType::bf16).floats(), (std::vector<float>{2, 3, 5, 6}));
  copy(Tensor::zeros({2, 2}, DType::f32), slice);
  EXPECT_EQ(whole.floats(), (std::vector<float>{1, 0, 0, 4, 0, 0}));
}

TEST(Tensor, RefusesAShapeThatOverflows) {
  EXPECT_TRUE(fails_with([] { Tensor::empty({int64_t{1} << 40, int64_t{1} << 40}, DType::u8); }, {"shape"}));
}

TEST(Arena, JoinsFreedNeighboursInsteadOfGrowing) {
  constexpr int64_t kPiece = 2 << 20;
  const auto arena = std::make_shared<Arena>(Device::cpu());
  arena->reserve(3 * kPiece);
  std::shared_ptr<void> pieces[] = {arena->take(kPiece), arena->take(kPiece), arena->take(kPiece)};
  for (const int index : {0, 2, 1}) pieces[index].reset();
  pieces[0] = arena->take(3 * kPiece);
  arena->trim();
  EXPECT_EQ(arena->reserved_bytes(), 3 * kPiece);
  pieces[0].reset();
  arena->trim();
  EXPECT_EQ(arena->reserved_bytes(), 0);
}

TEST(ThreadPool, ThrowsWhatTheFirstFailingTaskThrewThoughItThrewLast) {
  ThreadPool threads(4);
  const auto task = [](int64_t index, int /*worker*/) {
    if (index == 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (index > 0) fail("task ", index, ".");
  };
  EXPECT_TRUE(fails_with([&] { threads.run(100, task); }, {"task 1."}));
}

TEST(ThreadPool, RunsEachIndexOnceInManyShortJobs) {
  ThreadPool threads(3);
  std::atomic<int64_t> sum = 0;
  for (int job = 0; job < 500; ++job)
    threads.run(7, [&](int64_t index, int /*worker*/) { sum += int64_t{1} << (index * 9); });
  for (int index = 0; index < 7; ++index) EXPECT_EQ(sum >> (index * 9) & 511, 500);
}

TEST(ThreadPool, RethrowsAFailureAndStaysUsable) {
  ThreadPool threads(3);
  EXPECT_TRUE(fails_with(
      [&] { threads.run(9, [](int64_t index, int /*worker*/) { require(index != 4, "task ", index); }); }, {"task 4"}));
  std::atomic<int> calls = 0;
  threads.run(9, [&](int64_t /*index*/, int /*worker*/) { ++calls; });
  EXPECT_EQ(calls, 9);
}

TEST(Random, NormalDrawsHaveTheMomentsOfAGaussian) {
  constexpr int kDraws = 100000;
  double moments[5] = {};
  for (const float value : Random(7).normal_tensor({kDraws}).floats()) {
    for (const int power : {1, 2, 4}) moments[power] += std::pow(value, power) / kDraws;
  }
  // Four standard errors each.
  EXPECT_NEAR(moments[1], 0, 0.013);
  EXPECT_NEAR(moments[2], 1, 0.018);
  EXPECT_NEAR(moments[4], 3, 0.124);
}

TEST(Json, TakesWhatPythonWritesAndLeavesStringsAlone) {
  const Json json =
      Json::parse("\xEF\xBB\xBF{\"a\": [0.0, Infinity], \"b\": \"\\\" NaN\", \"c\": 4096.0}", "config.json");
  EXPECT_GT(json["a"].array()[1].number(), 1e308);
  EXPECT_EQ(json["b"].string(), "\" NaN");
  EXPECT_EQ(json["c"].integer(), 4096);
  EXPECT_EQ(json["d"]["e"].integer_or(3), 3);
}

TEST(Json, ErrorsNameTheFileAndTheKey) {
  const Json json = Json::parse(R"({"rope": {"factor": "big"}})", "config.json");
  EXPECT_TRUE(fails_with([&] { json["rope"]["factor"].number(); }, {"config.json: rope.factor", "a number", "big"}));
  EXPECT_TRUE(fails_with([&] { json.at("hidden_size"); }, {"config.json", "hidden_size", "missing"}));
  EXPECT_TRUE(fails_with([] { Json::parse(R"({"w": 1, "w": 2})", "header"); }, {"header", "duplicate", "'w'"}));
  EXPECT_TRUE(fails_with([] { Json::parse("{\n,", "index"); }, {"index is not valid JSON", "line 2"}));
  EXPECT_TRUE(fails_with([] { Json::parse(std::string(100000, '['), "deep"); }, {"deep", "64"}));
}

TEST(Options, AnUnknownNameListsTheChoices) {
  EXPECT_TRUE(fails_with([] { parse_precision("w4a2"); }, {"w4a2", "w4a16, w4a8, w4a4"}));
  EXPECT_TRUE(fails_with([] { parse_device("cuda:x"); }, {"cuda:x", "cuda:N"}));
  EXPECT_TRUE(fails_with([] { parse_device("cuda:99"); }, {"cannot use cuda:99"}));
  for (const char* text : {"hip:", "hip:-1", "hip:0x", "hips", "cpu:0"})
    EXPECT_TRUE(fails_with([&] { parse_device(text); }, {"unknown device", "hip:N"})) << text;
}

TEST(Device, CountsThePageCacheAsReclaimable) {
  const std::string path = testing::TempDir() + "halfbyte_meminfo";
  std::ofstream(path)
      << "MemTotal: 125000000 kB\nMemFree: 900000 kB\nMemAvailable: 110000000 kB\nCached: 108000000 kB\n";
  EXPECT_EQ(reclaimable_host_bytes(path), int64_t{110000000} * 1024);
  EXPECT_EQ(std::remove(path.c_str()), 0);
  EXPECT_EQ(reclaimable_host_bytes(path), 0);
}

TEST(Device, ABuildSaysHowToGetTheKernelsThatItLacks) {
  if (gpu::platform() == gpu::Platform::hip) {
    EXPECT_TRUE(fails_with([] { parse_device("cuda"); }, {"no CUDA kernels", "nvcc", "is for --device hip"}));
    EXPECT_EQ(name_of(Device::gpu(1)), "hip:1");
  } else {
    EXPECT_TRUE(fails_with([] { parse_device("hip:0"); }, {"no HIP kernels", "-DHALFBYTE_HIP=ON"}));
    EXPECT_EQ(name_of(Device::gpu(1)), "cuda:1");
  }
}

}  // namespace
}  // namespace halfbyte::test
