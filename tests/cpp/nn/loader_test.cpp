#include "nn/loader.h"

#include <fstream>

#include "core/arena.h"
#include "jobs/synth/synth.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

constexpr int64_t kCols = 608;  // 38 NVFP4 blocks, which do not fill a swizzled tile
const std::vector<nn::StoredPart> kParts{{"a", 160}, {"b", 32}};
const nn::TensorTable kTable{{.name = "a", .shape = {160, kCols}, .group = "ab"},
                             {.name = "b", .shape = {32, kCols}, .group = "ab", .init = {0, 3}},
                             {"ragged", {48, kCols}}};

class Loader : public BackendTest {
 protected:
  std::string write(io::Dialect dialect, Format format) {
    std::string path = folder_ / cat(name_of(dialect), name_of(format), ".safetensors");
    jobs::synth({.dialect = dialect, .tensors = kTable}, path, {.format = format, .threads = 1});
    return path;
  }

 private:
  ScratchFolder folder_;
};

TEST_P(Loader, RepackingOnTheDeviceGivesTheBytesOfRepackingOnTheHost) {
  for (const auto& [dialect, format] : {std::pair{io::Dialect::comfy, Format::nvfp4},
                                        {io::Dialect::modelopt, Format::nvfp4},
                                        {io::Dialect::modelopt, Format::mxfp4},
                                        {io::Dialect::comfy, Format::dense}}) {
    const io::Checkpoint checkpoint(write(dialect, format),
                                    dialect == io::Dialect::comfy ? io::Layout::automatic : io::Layout::modelopt);
    const QuantMatrix a = checkpoint.linear("a", ctx().threads()).matrix;
    const QuantMatrix b = checkpoint.linear("b", ctx().threads()).matrix;
    QuantMatrix expected = gather_rows({{&a, 0, a.rows}, {&b, 0, b.rows}}, ctx().threads());
    const std::optional<LinearWeights> read = nn::read_to_device(ctx(), checkpoint, kParts, kCols);
    QuantMatrix actual = read.value_or(LinearWeights{}).matrix;
    ASSERT_EQ(actual.tensors().size(), expected.tensors().size());
    for (size_t index = 0; index < actual.tensors().size(); ++index) {
      EXPECT_TRUE(same_bits(*actual.tensors()[index], *expected.tensors()[index]))
          << name_of(dialect) << " " << name_of(format) << " " << index;
    }
  }
}

TEST_P(Loader, RowsThatDoNotFillATileGoThroughTheHost) {
  const io::Checkpoint checkpoint(write(io::Dialect::comfy, Format::nvfp4));
  EXPECT_FALSE(nn::read_to_device(ctx(), checkpoint, {{"ragged", 48}}, kCols));
  const Tensor x = random_normal({3, kCols});
  const nn::Linear expected(reference(), {checkpoint.linear("ragged", reference().threads())});
  const nn::Linear actual = nn::Loader(ctx(), checkpoint, kTable).linear("ragged");
  EXPECT_LE(relative_error(actual(ctx(), RowSource::plain(x.to(device()))), expected(reference(), RowSource::plain(x))),
            1e-5);
}

TEST_P(Loader, AResidentGroupLeavesTheArenaEmptyAndIsCounted) {
  const io::Checkpoint checkpoint(write(io::Dialect::comfy, Format::nvfp4));
  const nn::Loader loader(ctx(), checkpoint, kTable);
  const nn::Linear actual = loader.linear("ab");
  ctx().synchronize();
  ctx().arena().trim();
  EXPECT_EQ(ctx().arena().reserved_bytes(), 0);
  // Codes, block scales and two f32 for each row.
  EXPECT_EQ(loader.footprint().bytes, 192 * (kCols / 2 + kCols / 16 + 8));

  ThreadPool& threads = reference().threads();
  const nn::Linear expected(reference(), {checkpoint.linear("a", threads), checkpoint.linear("b", threads)});
  const Tensor x = random_normal({3, kCols});
  EXPECT_LE(relative_error(actual(ctx(), RowSource::plain(x.to(device()))), expected(reference(), RowSource::plain(x))),
            1e-5);
}

TEST_P(Loader, OnlyTensorsOutsideTheTableAreLeftOver) {
  const std::string path = write(io::Dialect::comfy, Format::nvfp4);
  const auto nothing = [](std::string_view /*name*/) { return false; };
  nn::Loader(ctx(), io::Checkpoint(path), kTable).require_no_others(nothing);
  const nn::Loader fewer(ctx(), io::Checkpoint(path), {kTable[0], kTable[1]});
  EXPECT_TRUE(fails_with([&] { fewer.require_no_others(nothing); }, {"ragged."}));
}

TEST_P(Loader, ARotatedLayerGoesThroughTheHost) {
  const ScratchFolder folder;
  const std::string name = "model.layers.0.mlp.down_proj";
  jobs::synth({.config = Json::Object{}, .tensors = {{name, {128, 128}}}}, folder / "model",
              {.format = Format::mxfp4, .threads = 1, .rotated = true});
  const io::Checkpoint checkpoint(folder / "model");
  ASSERT_GT(checkpoint.info(name).rotation_rounds, 0);
  EXPECT_FALSE(nn::read_to_device(ctx(), checkpoint, {{name, 128}}, 128));
}

TEST_P(Loader, AScaleThatIsNanIsRefusedByName) {
  const std::string path = write(io::Dialect::comfy, Format::nvfp4);
  const int64_t offset = io::Checkpoint(path).entry("b.weight_scale").offset;
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset).put(0x7F);
  EXPECT_TRUE(fails_with([&] { nn::Loader(ctx(), io::Checkpoint(path), kTable).linear("ab"); },
                         {"b.weight_scale", "NaN at row 0"}));
}

HB_TEST_ON_EVERY_BACKEND(Loader);

}  // namespace
}  // namespace halfbyte::test
