#include "core/transfer.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "io/mapped_file.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

class Transfer : public BackendTest {
 protected:
  Options with_threads(int threads) {
    Options options = ctx().options();
    options.threads = threads;
    return options;
  }
};

// From nothing to many turns of every thread's buffers, and no size is a whole number of pieces.
const std::vector<int64_t> kCounts{0, 1, 63, 65'537, 262'145, 1, 19'000'001, 700};

TEST_P(Transfer, EveryByteArrivesAndComesBackOnAnyNumberOfThreads) {
  const Tensor values = random_indices(std::ranges::max(kCounts) + std::ssize(kCounts), INT32_MAX);
  for (const int threads : {1, 3, 20}) {
    Context own(with_threads(threads));
    std::vector<Upload> uploads;
    for (int64_t first = 0; const int64_t count : kCounts) {
      uploads.push_back({values.slice_rows(first, first + count), own.empty({count}, DType::i32)});
      ++first;
    }
    upload_together(own, uploads);
    for (const Upload& one : uploads) {
      const Tensor back = Tensor::zeros(one.source.shape(), DType::i32);
      download(own, one.target, back);
      EXPECT_TRUE(same_bits(back, one.source)) << back.size() << " values on " << threads << " threads";
    }
  }
}

TEST_P(Transfer, ASourceMayChangeAsSoonAsTheCallReturns) {
  constexpr int kRounds = 40;
  const Tensor source = Tensor::empty({300'001}, DType::i32);
  const Tensor targets = ctx().empty({kRounds, source.size()}, DType::i32);
  for (int round = 0; round < kRounds; ++round) {
    std::fill_n(source.data<int32_t>(), source.size(), round);
    upload(ctx(), source, targets.slice_rows(round, round + 1));
  }
  const Tensor back = ctx().download(targets);
  for (int round = 0; round < kRounds; ++round)
    EXPECT_EQ(std::count(back.row<int32_t>(round), back.row<int32_t>(round) + source.size(), round), source.size());
}

TEST_P(Transfer, AViewIsReadFromItsPlaceInTheFileEvenAfterThatIsDeleted) {
  const ScratchFolder folder;
  const Tensor values = random_indices(1'000'000, INT32_MAX);
  const Tensor bytes = values.reinterpret(DType::u8, {values.bytes()});
  std::ofstream(folder / "file", std::ios::binary).write(bytes.data<char>(), bytes.size());
  const Tensor view = std::make_shared<io::MappedFile>(folder / "file")->view(13, bytes.size() - 20);
  for (const bool is_deleted : {false, true}) {
    if (is_deleted) std::filesystem::remove(folder / "file");
    const Tensor target = Tensor::zeros(view.shape(), DType::u8, device());
    upload_together(ctx(), {io::upload_of(view, target)});
    EXPECT_TRUE(same_bits(ctx().download(target), bytes.slice_rows(13, bytes.size() - 7))) << is_deleted;
  }
}

TEST_P(Transfer, AReadThatFailsLeavesTheContextUsable) {
  const Tensor source = random_indices(3'000'000, INT32_MAX);
  const Tensor target = ctx().empty(source.shape(), DType::i32);
  const auto read = [](int64_t /*offset*/, int64_t /*bytes*/, std::byte* /*room*/) { fail("unreadable"); };
  EXPECT_TRUE(fails_with([&] { upload_together(ctx(), {{source, target, read}}); }, {"unreadable"}));
  upload(ctx(), source, target);
  EXPECT_TRUE(same_bits(ctx().download(target), source));
}

HB_TEST_ON_EVERY_BACKEND(Transfer);

}  // namespace
}  // namespace halfbyte::test
