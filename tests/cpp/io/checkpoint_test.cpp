#include "io/checkpoint.h"

#include <fstream>

#include "jobs/convert/convert.h"
#include "jobs/synth/synth.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::io {
namespace {

using test::fails_with;

class Checkpoints : public ::testing::Test {
 protected:
  Checkpoint make(const models::SynthModel& inventory, Format format = Format::nvfp4) {
    return Checkpoint(jobs::synth(inventory, folder_ / cat("model-", count_++), {.format = format}).path);
  }

  test::ScratchFolder folder_;
  ThreadPool threads_{2};
  int count_ = 0;
};

// The bytes of a mapped file that are in this process's memory; -1 where the system does not say.
int64_t resident_bytes_of(const std::string& path) {
  std::ifstream mappings("/proc/self/smaps");
  const std::string resolved = std::filesystem::canonical(path);
  bool found = false;
  for (std::string line; std::getline(mappings, line);) {
    found |= line.ends_with(resolved);
    if (found && line.starts_with("Rss:")) return 1024 * std::stoll(line.substr(4));
  }
  return -1;
}

TEST_F(Checkpoints, AccountForEveryTensor) {
  const Checkpoint checkpoint = make({.tensors = {nn::norm_weight("norm", 8),
                                                  nn::parameter("stray", {2}, {}),
                                                  nn::parameter("fc.k_scale", {1}, {}),
                                                  {"fc", {8, 32}}}});
  EXPECT_EQ(checkpoint.layers(), std::vector<std::string>{"fc"});
  checkpoint.linear("fc", threads_);
  EXPECT_EQ(checkpoint.unused(), (std::vector<std::string>{"norm.weight", "stray"}));
  checkpoint.floats("norm.weight", {kAny});
  EXPECT_TRUE(fails_with([&] { checkpoint.require_all_used(); }, {"model-0", "stray is unused"}));
  EXPECT_NO_THROW(checkpoint.require_all_used([](std::string_view name) { return name == "stray"; }));
}

TEST_F(Checkpoints, RefuseWhatTheModelDoesNotExpect) {
  const Checkpoint checkpoint =
      make({.tensors = {nn::parameter("norm.weight", {8}, {NAN, 0, DType::f32}), {"fc", {8, 32}}}});
  EXPECT_TRUE(fails_with([&] { checkpoint.linear("fc", threads_, {7, 32}); }, {"fc.weight", "[8, 32]", "[7, 32]"}));
  EXPECT_TRUE(fails_with([&] { checkpoint.linear("fc", threads_, {.expert = 0}); }, {"not a stack"}));
  EXPECT_TRUE(fails_with([&] { checkpoint.linear("other", threads_); }, {"other.weight is missing"}));
  EXPECT_TRUE(fails_with([&] { checkpoint.linear("norm", threads_); }, {"norm.weight", "a matrix is needed"}));
  EXPECT_TRUE(fails_with([&] { checkpoint.tensor("norm.weight", {kAny, 2}); }, {"[8]", "[any, 2]"}));
  EXPECT_TRUE(fails_with([&] { checkpoint.floats("norm.weight", {8}); }, {"norm.weight", "NaN"}));
}

TEST_F(Checkpoints, CutComfyPaddingToTheModelsSizeButNeverCutWeights) {
  const Checkpoint padded = make({.dialect = Dialect::comfy, .tensors = {{"fc", {40, 32}}}});
  std::vector<NamedTensor> unmarked;
  for (const char* name : {"fc.weight", "fc.weight_scale", "fc.weight_scale_2"})
    unmarked.push_back({name, padded.tensor(name)});
  write_safetensors(folder_ / "unmarked", unmarked);
  const Checkpoint checkpoint(folder_ / "unmarked");
  EXPECT_EQ(padded.info("fc").rows, 40);
  EXPECT_EQ(checkpoint.info("fc").rows, 48);
  EXPECT_TRUE(test::same_bits(checkpoint.linear("fc", threads_, {40, 32}).matrix.dequantize(threads_),
                              padded.linear("fc", threads_).matrix.dequantize(threads_)));
  EXPECT_TRUE(fails_with([&] { checkpoint.linear("fc", threads_, {39, 32}); }, {"fc.weight", "not zero"}));
  EXPECT_TRUE(fails_with([&] { checkpoint.linear("fc", threads_, {32, 32}); }, {"[48, 32]", "[32, 32]"}));
}

TEST_F(Checkpoints, KnowALayersMemoryWithoutReadingIt) {
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::dense}) {
    const Checkpoint checkpoint =
        make({.tensors = {{.name = "fc", .shape = {70, 96}, .bias = nn::Bias::required}}}, format);
    const LinearWeights weights = checkpoint.linear("fc", threads_);
    EXPECT_EQ(checkpoint.info("fc").resident_bytes, weights.matrix.bytes() + weights.bias.bytes()) << name_of(format);
  }
}

TEST_F(Checkpoints, LeaveNoFilePagesResidentOnceALayerIsRepackedOrCopied) {
  for (const Format format : {Format::nvfp4, Format::dense}) {
    const Checkpoint checkpoint = make({.dialect = Dialect::comfy, .tensors = {{"fc", {2048, 4096}}}}, format);
    if (resident_bytes_of(checkpoint.path()) < 0) GTEST_SKIP() << "needs /proc/self/smaps";
    const QuantMatrix matrix = checkpoint.linear("fc", threads_).matrix;
    EXPECT_LE(resident_bytes_of(checkpoint.path()), matrix.codes.bytes() / 20) << name_of(format);
  }
}

TEST_F(Checkpoints, AreWrittenInShardsThatKeepEachLayerTogether) {
  const Checkpoint source =
      make({.config = Json::Object{}, .tensors = {{"a", {40, 64}}, {"b", {40, 64}}, {"c", {8, 64}}}});
  jobs::convert(source, folder_ / "sharded", {.shard_bytes = 100});
  const Checkpoint sharded(folder_ / "sharded");
  EXPECT_EQ(SafetensorsFile(folder_ / "sharded/model-00002-of-00003.safetensors").entries().size(), 3U);
  EXPECT_EQ(Json::read_file(folder_ / "sharded/model.safetensors.index.json")["weight_map"].object().size(), 9U);
  for (const std::string& name : source.names())
    EXPECT_TRUE(test::same_bits(sharded.tensor(name), source.tensor(name))) << name;
}

TEST_F(Checkpoints, AreNotLeftBehindByASynthThatIsStopped) {
  const auto stop = [](int64_t /*done*/, int64_t /*total*/) { fail("stopped"); };
  EXPECT_TRUE(fails_with([&] { jobs::synth("smollm2-135m", folder_ / "a/b", {.layers = 1}, stop); }, {"stopped"}));
  EXPECT_TRUE(folder_.is_empty());
}

}  // namespace
}  // namespace halfbyte::io
