#include "io/trace_source.h"

#include "io/staging.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::io {
namespace {

using test::same_bits;

TEST(TraceSource, ReadsRowsOverEveryAxisButTheLastFromMemoryAndFromAFile) {
  const test::ScratchFolder folder;
  const Tensor batch = test::random_normal({2, 3, 5}, DType::bf16);
  const Tensor columns = test::random_normal({4, 9}).slice_cols(2, 7);
  const std::vector<NamedTensor> tensors{{"z", batch}, {"a", columns}, {"m", Tensor::from(std::vector<int32_t>{7, 8})}};
  const auto in_memory = trace_in_memory("run", tensors);
  write_safetensors(folder / "trace", tensors, in_memory->metadata());
  for (const auto& source : {in_memory, open_safetensors_trace(folder / "trace")}) {
    EXPECT_EQ(source->stages().front().name, "z");
    EXPECT_TRUE(same_bits(source->rows("z", 2, 5), batch.reshape({6, 5}).slice_rows(2, 5).to(DType::f32)));
    EXPECT_TRUE(same_bits(source->rows("a", 1, 4), columns.slice_rows(1, 4)));
    EXPECT_TRUE(same_bits(source->tensor("z"), batch));
    EXPECT_EQ(source->rows("m", 1, 2).floats(), std::vector<float>{8});
    EXPECT_THROW(source->rows("z", 2, 7), Error);
    EXPECT_THROW(source->tensor("absent"), Error);
  }
}

TEST(TraceSource, RefusesViewsThatLeaveTheirStorageEvenByOverflow) {
  const test::ScratchFolder folder;
  write_text_file(folder / "bytes", "0123456789");
  const auto open = [&](const Shape& shape, const Shape& strides, int64_t first, int64_t storage_bytes) {
    const StagePlace place{{"x", DType::u8, shape}, folder / "bytes", 2, storage_bytes, first, strides};
    return open_placed_trace("trace", {place});
  };
  EXPECT_EQ(open({2, 2}, {1, 5}, 1, 8)->rows("x", 0, 2).floats(), (std::vector<float>{'3', '8', '4', '9'}));
  constexpr int64_t kHuge = int64_t{1} << 62;
  EXPECT_THROW(open({2, 2}, {1, 5}, 2, 8), Error);
  EXPECT_THROW(open({2, 2}, {1, 5}, 1, 9), Error);
  EXPECT_THROW(open({2, 2}, {1, -1}, 0, 8), Error);
  EXPECT_THROW(open({2, 2}, {1}, 0, 8), Error);
  EXPECT_THROW(open({5, 1}, {kHuge, 1}, 0, 8), Error);
  EXPECT_THROW(open({kHuge, 4}, {0, 0}, 0, 8), Error);
}

}  // namespace
}  // namespace halfbyte::io
