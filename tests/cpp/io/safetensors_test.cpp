#include "io/safetensors.h"

#include <fstream>
#include <future>

#include "io/staging.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::io {
namespace {

using test::same_bits;

TEST(Safetensors, GivesBackWhatWasWrittenAlignedAndAfterTheFileIsClosed) {
  const test::ScratchFolder folder;
  const std::vector<NamedTensor> tensors{{"a.bytes", Tensor::zeros({3}, DType::e4m3)},
                                         {"b.\"half\" é", test::random_normal({5}, DType::bf16)},
                                         {"c.scalar", test::random_normal({})},
                                         {"d.columns", test::random_normal({4, 9}).slice_cols(2, 7)},
                                         {"e.empty", Tensor::empty({0, 4}, DType::i64)}};
  write_safetensors(folder / "file", tensors, {{"key", "value"}});
  EXPECT_EQ(SafetensorsFile(folder / "file").metadata(), (Metadata{{"key", "value"}}));
  for (const auto& [name, tensor] : tensors) {
    const Tensor read = SafetensorsFile(folder / "file").tensor(name);
    EXPECT_EQ(read.shape(), tensor.shape()) << name;
    EXPECT_TRUE(same_bits(read, tensor)) << name;
    EXPECT_EQ(SafetensorsFile(folder / "file").find(name)->offset % element_bytes(tensor.dtype()), 0) << name;
  }
}

TEST(Safetensors, ReadsAnUnalignedTensorBeyondFourGibibytes) {
  const test::ScratchFolder folder;
  std::string header = R"({"far": {"dtype": "F32", "shape": [2], "data_offsets": [5000000001, 5000000009]}})";
  header.resize(96, ' ');
  const Tensor values = Tensor::from(std::vector<float>{1.5F, -2});
  std::ofstream file(folder / "sparse", std::ios::binary);
  file << std::string("\x60\0\0\0\0\0\0\0", 8) << header;
  file.seekp(5'000'000'001, std::ios::cur).write(values.data<char>(), values.bytes()).flush();
  const Tensor read = SafetensorsFile(folder / "sparse").tensor("far");
  EXPECT_EQ(reinterpret_cast<uintptr_t>(read.data()) % alignof(float), 0U);
  EXPECT_TRUE(same_bits(read, values));
}

TEST(Safetensors, AFileAppearsOnlyWhenPublishedAndPiecesMayComeInAnyOrder) {
  const test::ScratchFolder folder;
  const Tensor values = test::random_normal({6, 4});
  SafetensorsWriter writer(folder / "file", {TensorEntry::of("x", DType::f32, {6, 4})});
  writer.write("x", values.slice_rows(2, 6), values.slice_rows(0, 2).bytes());
  writer.write("x", values.slice_rows(0, 2));
  EXPECT_FALSE(std::filesystem::exists(folder / "file"));
  writer.publish();
  EXPECT_TRUE(same_bits(SafetensorsFile(folder / "file").tensor("x"), values));
}

TEST(Safetensors, AWriterThatStopsLeavesNothing) {
  const test::ScratchFolder folder;
  const TensorEntry small = TensorEntry::of("x", DType::f32, {4});
  { const SafetensorsWriter abandoned(folder / "new/folder/file", {small}); }
  EXPECT_TRUE(test::fails_with([&] { SafetensorsWriter(folder / "file", {small, small}); }, {"two tensors", "x"}));
  const TensorEntry vast = TensorEntry::of("x", DType::f32, {int64_t{1} << 55});
  EXPECT_TRUE(test::fails_with([&] { SafetensorsWriter(folder / "file", {vast}); }, {"cannot write"}));
  EXPECT_TRUE(folder.is_empty());
}

TEST(Safetensors, AViewOfAFileThatWasCutShortReadsAsZerosAndIsRefused) {
  const test::ScratchFolder folder;
  write_safetensors(folder / "file", {{"x", Tensor::from(std::vector<float>(1 << 16, 1))}});
  const SafetensorsFile file(folder / "file");
  const Tensor view = file.bytes(file.entries()[0], 0, file.entries()[0].bytes);
  std::filesystem::resize_file(folder / "file", 0);
  EXPECT_EQ(view.data<uint8_t>()[view.size() - 1], 0);
  EXPECT_TRUE(test::fails_with([&] { file.require_unchanged(); }, {"file", "has changed"}));
}

TEST(Staging, RunsThatShareANewFolderDoNotRemoveItUnderEachOther) {
  const test::ScratchFolder folder;
  const auto rank = [&](const char* name) {
    for (int trial = 0; trial < 1000; ++trial) require_writable(folder / cat(trial / 10, "/new/clips/", name));
  };
  std::future<void> other = std::async(std::launch::async, rank, "other.mp4");
  EXPECT_NO_THROW(rank("own.mp4"));
  EXPECT_NO_THROW(other.get());
}

TEST(Staging, RemovesWhatNoLiveRunOwns) {
  namespace fs = std::filesystem;
  const test::ScratchFolder folder;
  const Staging live(folder / "live", Staging::Kind::folder);
  const std::string dead = live.path() + "-dead.partial";
  const std::string recent = folder / ".halfbyte-elsewhere-1-0.partial";
  const std::string old = folder / ".halfbyte-elsewhere-2-0.partial";
  for (const std::string& path : {dead, recent, old, folder / "other.partial"})
    fs::create_directories(path + "/inside");
  fs::last_write_time(old, fs::file_time_type::clock::now() - std::chrono::hours(25));
  write_text_file(folder / "next", "text");
  for (const std::string& path : {live.path(), recent, folder / "other.partial"}) EXPECT_TRUE(fs::exists(path)) << path;
  for (const std::string& path : {dead, old}) EXPECT_FALSE(fs::exists(path)) << path;
}

TEST(Staging, AFolderDoesNotReplaceOneThatWasFilledMeanwhile) {
  const test::ScratchFolder folder;
  Staging staging(folder / "out/", Staging::Kind::folder);
  write_text_file(folder / "out/mine", "text");
  EXPECT_TRUE(test::fails_with([&] { staging.publish(); }, {"already exists", "out"}));
  EXPECT_EQ(std::filesystem::file_size(folder / "out/mine"), 4U);
}

}  // namespace
}  // namespace halfbyte::io
