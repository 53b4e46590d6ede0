#include "jobs/decoder.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::jobs {
namespace {

// Enough rows that a weight, once decoded or expanded, serves many; few enough to bound scratch memory and the wait
// after Ctrl-C.
constexpr int64_t kCpuChunkRows = 256;
constexpr int64_t kGpuChunkRows = 4096;
constexpr int64_t kCacheGranule = 256;

/// The rows of a step's input, an i32 matrix with a column for each token.
enum InputRow : uint8_t { kIds, kSequences, kPositions, kInputRows };

void write_input(const Tensor& input, std::span<const int32_t> ids, int64_t first_position) {
  std::copy(ids.begin(), ids.end(), input.row<int32_t>(kIds));
  std::fill_n(input.row<int32_t>(kSequences), ids.size(), 0);
  std::iota(input.row<int32_t>(kPositions), input.row<int32_t>(kPositions) + ids.size(),
            static_cast<int32_t>(first_position));
}

models::TokenRows rows_of(const Tensor& input, int64_t wanted) {
  const auto row = [&](int64_t index) { return input.slice_rows(index, index + 1).reshape({input.cols()}); };
  return {row(kIds), {row(kSequences), row(kPositions), /*one_run=*/true}, wanted};
}

/// Page-locked for a tensor on a GPU, so that copies between the two need no staging.
Tensor host_twin(const Tensor& tensor) {
  if (!tensor.device().is_gpu()) return tensor;
  const std::shared_ptr<void> memory = gpu::allocate_pinned(tensor.bytes());
  return Tensor::wrap(memory.get(), tensor.shape(), tensor.dtype(), Device::cpu(), memory);
}

}  // namespace

Decoder::Decoder(ResidentModel& resident, nn::Probe probe)
    : resident_(resident),
      ctx_(resident.ctx()),
      probe_(std::move(probe)),
      cache_(resident.model().make_cache(1)),
      step_input_(Tensor::empty({kInputRows, 1}, DType::i32, ctx_.device())),
      host_step_input_(host_twin(step_input_)),
      next_logits_(Tensor::empty({1, resident.model().vocabulary()}, DType::f32, ctx_.device())),
      host_next_logits_(host_twin(next_logits_)) {}

int64_t Decoder::chunk_rows() const { return ctx_.device().is_gpu() ? kGpuChunkRows : kCpuChunkRows; }

void Decoder::reserve(int64_t positions) {
  if (positions <= cache_->capacity()) return;
  recorded_step_ = nullptr;
  cache_->grow(ctx_, round_up(positions, kCacheGranule));
}

void Decoder::make_room(int64_t rows) {
  if (length() + rows > cache_->capacity()) reserve(std::max(length() + rows, cache_->capacity() * 3 / 2));
}

void Decoder::rewind(int64_t length) {
  HB_ASSERT(length >= 0 && length <= this->length());
  tokens_.resize(static_cast<size_t>(length));
}

Tensor Decoder::feed(std::span<const int32_t> ids, int64_t wanted) {
  HB_ASSERT(!ids.empty() && wanted <= std::ssize(ids));
  resident_.check_ids(ids);
  make_room(std::ssize(ids));
  const Tensor input = Tensor::empty({kInputRows, std::ssize(ids)}, DType::i32);
  write_input(input, ids, length());
  Tensor hidden = resident_.model().forward(ctx_, rows_of(ctx_.upload(input), wanted), *cache_, probe_);
  ctx_.synchronize();  // so that progress and timings follow the device
  tokens_.insert(tokens_.end(), ids.begin(), ids.end());
  return hidden;
}

Tensor Decoder::logits(const Tensor& hidden) {
  Tensor out = ctx_.empty({hidden.rows(), resident_.model().vocabulary()}, DType::f32);
  resident_.model().logits(ctx_, hidden, out, probe_);
  return ctx_.device().is_gpu() ? ctx_.download(out) : out;
}

std::span<const float> Decoder::prefill(std::span<const int32_t> ids, const Progress& progress) {
  const int64_t total = std::ssize(ids);
  HB_ASSERT(total > 0);
  make_room(total);
  // Chunks of equal size: a short last one would read every weight for a few rows.
  const int64_t chunk = std::min(chunk_rows(), round_up(ceil_div(total, ceil_div(total, chunk_rows())), 64));
  Tensor hidden;
  for (int64_t done = 0; done < total;) {
    const int64_t rows = std::min(chunk, total - done);
    hidden = feed(ids.subspan(done, rows), done + rows == total ? 1 : 0);
    done += rows;
    if (progress) progress(done, total);
  }
  resident_.model().logits(ctx_, hidden, next_logits_, probe_);
  return read_next_logits();
}

std::span<const float> Decoder::step(int32_t id) {
  resident_.check_ids({&id, 1});
  make_room(1);
  write_input(host_step_input_, {&id, 1}, length());
  if (ctx_.device().is_gpu()) ctx_.copy(host_step_input_, step_input_);
  // The first step runs unrecorded, so that whatever a kernel sets up on first use stays out of the graph.
  if (probe_.is_on() || !std::exchange(has_stepped_, true)) {
    run_step();
  } else {
    if (!recorded_step_) recorded_step_ = ctx_.record([this] { run_step(); });
    recorded_step_();
  }
  tokens_.push_back(id);
  return read_next_logits();
}

void Decoder::run_step() {
  const models::LanguageModel& model = resident_.model();
  model.logits(ctx_, model.forward(ctx_, rows_of(step_input_, 1), *cache_, probe_), next_logits_, probe_);
}

std::span<const float> Decoder::read_next_logits() {
  if (ctx_.device().is_gpu()) ctx_.copy(next_logits_, host_next_logits_);
  ctx_.synchronize();
  return {host_next_logits_.data<float>(), static_cast<size_t>(host_next_logits_.size())};
}

Tensor all_logits(ResidentModel& resident, std::span<const int32_t> ids, int64_t prefill, const nn::Probe& probe,
                  const Progress& progress) {
  const int64_t total = std::ssize(ids);
  HB_ASSERT(prefill >= 0 && prefill <= total);
  Tensor all = Tensor::empty({total, resident.model().vocabulary()}, DType::f32);
  Decoder decoder(resident, probe);
  decoder.reserve(total);
  while (decoder.length() < total) {
    const int64_t begin = decoder.length();
    if (begin < prefill) {
      const int64_t rows = std::min(decoder.chunk_rows(), prefill - begin);
      copy(decoder.logits(decoder.feed(ids.subspan(begin, rows), rows)), all.slice_rows(begin, begin + rows));
    } else {
      const std::span<const float> row = decoder.step(ids[begin]);
      std::copy(row.begin(), row.end(), all.row<float>(begin));
    }
    if (progress) progress(decoder.length(), total);
  }
  return all;
}

}  // namespace halfbyte::jobs
