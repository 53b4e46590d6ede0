#include "nn/stored_experts.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <span>
#include <utility>

#include "core/upload_queue.h"
#include "nn/stored_fp4.h"
#include "ops/repack.h"

namespace halfbyte::nn {
namespace {

// Measured on an H100 with 16 cores.
constexpr int64_t kSmallestBatchBytes = int64_t{4} << 20;
constexpr int64_t kTasksOfBatch = 32;
/// Few matrices still go in several batches, so that the bus starts before all have been read.
constexpr int64_t kFewestBatches = 4;

}  // namespace

/// Some requests as one run of bytes: all their codes, block scales, global scales and slots.
class StoredExperts::Batch {
 public:
  Batch(const StoredExperts& source, std::span<const ExpertRequest> requests, int64_t task_bytes)
      : source_(source),
        requests_(requests),
        task_bytes_(task_bytes),
        scales_at_(count() * source.code_bytes_),
        global_scales_at_(scales_at_ + count() * source.scale_bytes_),
        offsets_at_(global_scales_at_ + count() * rows() * int64_t{sizeof(float)}) {}

  static int64_t bytes_of_each(const StoredExperts& source) {
    return source.code_bytes_ + source.scale_bytes_ + source.like_.stored_rows * int64_t{sizeof(float)} +
           int64_t{sizeof(int64_t)};
  }

  UploadQueue::Batch size() const { return {count() * bytes_of_each(source_), count() * (1 + code_tasks())}; }

  ops::StoredFp4 parts_of(const Tensor& bytes) const {
    return {
        .codes = bytes.slice_rows(0, scales_at_),
        .scales = bytes.slice_rows(scales_at_, global_scales_at_),
        .high_nibble_first = source_.like_.high_nibble_first,
        .swizzled = source_.like_.swizzled,
        .global_scales = bytes.slice_rows(global_scales_at_, offsets_at_).reinterpret(DType::f32, {count(), rows()}),
        .offsets = bytes.slice_rows(offsets_at_, bytes.size()).reinterpret(DType::i64, {count()})};
  }

  /// Each matrix has a task for its scales, and some for its codes.
  void fill(const std::deque<io::FileReader>& files, int64_t task, std::byte* bytes) const {
    if (task < count()) return fill_scales(files, task, bytes);
    const int64_t place = (task - count()) / code_tasks();
    const int64_t begin = (task - count()) % code_tasks() * task_bytes_;
    const Extent& codes = matrix_at(place).codes;
    files[codes.file].read(codes.offset + begin, std::min(task_bytes_, source_.code_bytes_ - begin),
                           bytes + place * source_.code_bytes_ + begin);
  }

 private:
  int64_t count() const { return std::ssize(requests_); }
  int64_t rows() const { return source_.like_.stored_rows; }
  int64_t code_tasks() const { return ceil_div(source_.code_bytes_, task_bytes_); }
  const Matrix& matrix_at(int64_t place) const { return source_.matrices_.at(requests_[place].index); }

  void fill_scales(const std::deque<io::FileReader>& files, int64_t place, std::byte* bytes) const {
    const Matrix& matrix = matrix_at(place);
    const int64_t scale_bytes = source_.scale_bytes_;
    std::byte* scales = bytes + scales_at_ + place * scale_bytes;
    files[matrix.scales.file].read(matrix.scales.offset, scale_bytes, scales);
    if (std::atomic<bool>& is_checked = source_.checked_[requests_[place].index]; !is_checked) {
      // The reader refuses a NaN, and says where it is. It lets one pass in the padding, which nothing reads.
      if (has_nan_scale(source_.like_.info.format, scales, scale_bytes)) matrix.reader.rows(0, rows());
      is_checked = true;
    }
    const Tensor global_scales = matrix.reader.row_scales(0, rows());
    std::copy_n(global_scales.data<std::byte>(), global_scales.bytes(),
                bytes + global_scales_at_ + place * global_scales.bytes());
    reinterpret_cast<int64_t*>(bytes + offsets_at_)[place] = requests_[place].slot.start - requests_[0].slot.start;
  }

  const StoredExperts& source_;
  std::span<const ExpertRequest> requests_;
  int64_t task_bytes_;
  int64_t scales_at_;
  int64_t global_scales_at_;
  int64_t offsets_at_;
};

std::shared_ptr<const StoredExperts> StoredExperts::find(const io::Checkpoint& checkpoint,
                                                         const std::vector<const io::StoredLayer*>& layers,
                                                         int64_t rows, int64_t cols) {
  const io::StoredLayer& first = *layers.at(0);
  const auto suits = [&](const io::StoredLayer* layer) {
    return is_plain_matrix(*layer, rows, cols) && layer->matrices() == first.matrices() &&
           layer->info.format == first.info.format && layer->high_nibble_first == first.high_nibble_first &&
           layer->swizzled == first.swizzled;
  };
  if (!is_fp4(first.info.format) || !std::ranges::all_of(layers, suits)) return nullptr;
  auto found = std::make_shared<const StoredExperts>(checkpoint, layers);
  const auto has_zero_scale = [](const Matrix& matrix) { return has_zero_global_scale(matrix.reader); };
  return std::ranges::any_of(found->matrices_, has_zero_scale) ? nullptr : found;
}

StoredExperts::StoredExperts(io::Checkpoint checkpoint, const std::vector<const io::StoredLayer*>& layers)
    : checkpoint_(std::move(checkpoint)),
      like_(*layers.at(0)),
      code_bytes_(like_.stored_rows * like_.row_bytes()),
      scale_bytes_(checkpoint_.entry(like_.block_scales).bytes / like_.matrices()),
      fits_host_(checkpoint_.files().file_bytes() <= reclaimable_host_bytes() / 2),
      checked_(layers.size() * like_.matrices()) {
  for (const io::StoredLayer* layer : layers) {
    for (int64_t expert = 0; expert < layer->matrices(); ++expert) {
      matrices_.push_back({{checkpoint_.files(), *layer, expert, calling_thread_},
                           extent_of(layer->codes, expert * code_bytes_),
                           extent_of(layer->block_scales, expert * scale_bytes_)});
    }
  }
}

StoredExperts::Extent StoredExperts::extent_of(const std::string& tensor, int64_t offset) {
  const io::SafetensorsFile& shard = checkpoint_.files().file_of(tensor);
  const io::TensorEntry& entry = *shard.find(tensor);
  const auto file = static_cast<size_t>(std::ranges::find(shards_, &shard) - shards_.begin());
  if (file == shards_.size()) {
    files_.push_back(io::MappedFile::of(shard.bytes(entry, 0, 1)));
    shards_.push_back(&shard);
  }
  return {file, entry.offset + offset};
}

std::vector<QuantMatrix> StoredExperts::read(Context& ctx, const std::vector<ExpertRequest>& requests,
                                             bool again) const {
  std::vector<QuantMatrix> matrices;
  matrices.reserve(requests.size());
  for (ExpertRequest request : requests) {
    matrices.push_back(empty_fp4(like_, like_.stored_rows,
                                 [&](Shape shape, DType dtype) { return request.slot.take(std::move(shape), dtype); }));
  }
  std::deque<io::FileReader> files;
  // On the CPU, the limit under which experts stream is one on this very memory.
  const io::Pages pages = again && ctx.device().is_gpu() && fits_host_ ? io::Pages::kept : io::Pages::unmapped;
  for (const auto& file : files_) files.emplace_back(*file, pages);

  const int64_t each = Batch::bytes_of_each(*this);
  const int64_t total = std::ssize(requests);
  const int64_t batch_bytes = std::clamp(total * each / kFewestBatches, kSmallestBatchBytes, UploadQueue::kBatchBytes);
  const int64_t at_once = std::max<int64_t>(batch_bytes / each, 1);
  const int64_t task_bytes = std::bit_floor(static_cast<uint32_t>(batch_bytes / kTasksOfBatch));
  std::vector<Batch> batches;
  std::vector<UploadQueue::Batch> sizes;
  for (int64_t first = 0; first < total; first += at_once)
    sizes.push_back(
        batches.emplace_back(*this, std::span(requests).subspan(first, std::min(at_once, total - first)), task_bytes)
            .size());
  UploadQueue::of(ctx).pass(
      ctx, sizes,
      [&](int64_t batch, int64_t task, const Tensor& bytes) {
        batches[batch].fill(files, task, bytes.data<std::byte>());
      },
      [&](int64_t batch, const Tensor& bytes) {
        ops::repack(ctx, batches[batch].parts_of(bytes), matrices[batch * at_once]);
      });
  for (const auto& file : files_) file->require_unchanged();
  return matrices;
}

}  // namespace halfbyte::nn
