#include "io/mapped_file.h"

#include <filesystem>
#include <fstream>

#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::io {
namespace {

class BulkReading : public ::testing::Test {
 protected:
  static constexpr int64_t kBytes = 3'000'000;

  static Tensor write(const std::string& path, uint64_t seed) {
    const Tensor bytes = test::random_indices(kBytes / 4, INT32_MAX, seed).reinterpret(DType::u8, {kBytes});
    std::ofstream(path).write(bytes.data<char>(), kBytes);
    return bytes;
  }

  /// All but the first 5 and the last 2 bytes.
  static Tensor read_middle(const Tensor& source) {
    Tensor result = Tensor::zeros({source.bytes() - 7}, DType::u8);
    BulkReader(source).copy(5, result.size(), result.data());
    return result;
  }

  test::ScratchFolder folder_;
  std::string path_ = folder_ / "file";
  Tensor written_ = write(path_, 0);
  Tensor view_ = std::make_shared<MappedFile>(path_)->view(11, kBytes - 11);
};

TEST_F(BulkReading, GivesTheBytesOfAnySliceOfAFileOrOfMemory) {
  for (const int64_t end : {int64_t{100}, kBytes - 11}) {
    const Tensor expected = written_.slice_rows(11 + 3 + 5, 11 + end - 2);
    EXPECT_TRUE(test::same_bits(read_middle(view_.slice_rows(3, end)), expected)) << end;
    EXPECT_TRUE(test::same_bits(read_middle(written_.slice_rows(11 + 3, 11 + end)), expected)) << end;
  }
}

TEST_F(BulkReading, KeepsToTheMappedFileOnceItsNameIsGoneOrTaken) {
  const Tensor expected = written_.slice_rows(11 + 5, kBytes - 2);
  std::filesystem::remove(path_);
  EXPECT_TRUE(test::same_bits(read_middle(view_), expected));
  write(path_, 1);
  EXPECT_TRUE(test::same_bits(read_middle(view_), expected));
}

TEST_F(BulkReading, NamesAFileThatHasShrunk) {
  std::filesystem::resize_file(path_, kBytes / 2);
  EXPECT_TRUE(test::fails_with([&] { read_middle(view_); }, {path_, "shorter"}));
}

TEST_F(BulkReading, KeepsNoDescriptor) {
  const auto open_files = [] { return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd")); };
  const auto before = open_files();
  read_middle(view_);
  std::filesystem::remove(path_);
  write(path_, 1);
  read_middle(view_);
  EXPECT_EQ(open_files(), before);
}

}  // namespace
}  // namespace halfbyte::io
