#include "runtime/language/decoder.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/scalar.h"
#include "ops/elementwise.h"
#include "runtime/language/token_sampler.h"

namespace halfbyte::runtime {
namespace {

// Enough rows that a weight, once decoded or expanded, serves many; few enough to bound scratch memory and the wait
// after Ctrl-C.
constexpr int64_t kCpuChunkRows = 256;
constexpr int64_t kGpuChunkRows = 4096;

/// The rows of a step's input, an i32 matrix with a column for each token.
enum InputRow : uint8_t { kIds, kSequences, kPositions, kInputRows };

void write_input(const Tensor& input, int64_t column, Decoder::Token token, int64_t position) {
  input.row<int32_t>(kIds)[column] = token.id;
  input.row<int32_t>(kSequences)[column] = static_cast<int32_t>(token.sequence);
  input.row<int32_t>(kPositions)[column] = static_cast<int32_t>(position);
}

Tensor input_of(const Tensor& memory, int64_t tokens) { return memory.reinterpret(DType::i32, {kInputRows, tokens}); }

models::TokenRows rows_of(const Tensor& input, bool one_run, int64_t wanted) {
  const auto row = [&](int64_t index) { return input.slice_rows(index, index + 1).reshape({input.cols()}); };
  return {row(kIds), {row(kSequences), row(kPositions), one_run}, wanted};
}

}  // namespace

Decoder::MirroredTensor::MirroredTensor(const Shape& shape, DType dtype, Device device)
    : device(Tensor::empty(shape, dtype, device)), host(this->device) {
  if (!device.is_gpu()) return;
  // Page-locked, so that copies between the two need no staging.
  const std::shared_ptr<void> memory = gpu::allocate_pinned(host.bytes());
  host = Tensor::wrap(memory.get(), shape, dtype, Device::cpu(), memory);
}

Decoder::Decoder(ResidentModel& resident, nn::Probe probe, int64_t sequences)
    : resident_(resident),
      ctx_(resident.ctx()),
      probe_(std::move(probe)),
      cache_(resident.model().make_cache(sequences)),
      sequences_(static_cast<size_t>(sequences)),
      step_input_({kInputRows, sequences}, DType::i32, ctx_.device()),
      next_logits_({sequences, resident.model().vocabulary()}, DType::f32, ctx_.device()),
      argmax_({sequences}, DType::i32, ctx_.device()) {}

int64_t Decoder::chunk_rows() const { return ctx_.device().is_gpu() ? kGpuChunkRows : kCpuChunkRows; }

void Decoder::reserve(int64_t positions) {
  if (positions <= cache_->capacity()) return;
  for (auto& [rows, step] : recorded_steps_) step = nullptr;
  cache_->grow(ctx_, round_up(positions, nn::kCacheGranule));
}

void Decoder::release() {
  recorded_steps_.clear();
  std::ranges::fill(sequences_, Sequence{});
  cache_ = resident_.model().make_cache(std::ssize(sequences_));
}

void Decoder::make_room(int64_t positions) {
  if (positions > cache_->capacity()) reserve(std::max(positions, cache_->capacity() * 3 / 2));
}

int64_t Decoder::rewind(int64_t length, int64_t sequence) {
  HB_ASSERT(length >= 0 && length <= this->length(sequence));
  Sequence& own = sequences_.at(sequence);
  if (length < own.snapshot_length) own.snapshot_length = 0;
  if (length < this->length(sequence) && !cache_->can_rewind()) {
    length = own.snapshot_length;
    const std::vector<Tensor> state = length > 0 ? cache_->running_state(sequence) : std::vector<Tensor>();
    for (size_t i = 0; i < state.size(); ++i) ctx_.copy(own.snapshot_state.at(i), state[i]);
  }
  own.tokens.resize(static_cast<size_t>(length));
  return length;
}

bool Decoder::needs_snapshots() const { return !cache_->can_rewind() && !cache_->running_state(0).empty(); }

void Decoder::snapshot(int64_t sequence) {
  if (!needs_snapshots()) return;
  Sequence& own = sequences_.at(sequence);
  own.snapshot_length = 0;
  own.snapshot_state.clear();
  for (const Tensor& part : cache_->running_state(sequence)) own.snapshot_state.push_back(ctx_.upload(part));
  own.snapshot_length = length(sequence);
}

// Some layers' running state would be ahead of the tokens.
void Decoder::forget_all_on_failure(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    std::ranges::fill(sequences_, Sequence{});
    throw;
  }
}

Tensor Decoder::feed(std::span<const int32_t> ids, int64_t wanted, int64_t sequence) {
  HB_ASSERT(!ids.empty() && wanted <= std::ssize(ids));
  resident_.check_ids(ids);
  make_room(length(sequence) + std::ssize(ids));
  const Tensor input = Tensor::empty({kInputRows, std::ssize(ids)}, DType::i32);
  for (int64_t i = 0; i < input.cols(); ++i) write_input(input, i, {sequence, ids[i]}, length(sequence) + i);
  Tensor hidden;
  forget_all_on_failure([&] {
    hidden = resident_.model().forward(ctx_, rows_of(ctx_.upload(input), /*one_run=*/true, wanted), *cache_, probe_);
    ctx_.synchronize();  // so that progress and timings follow the device
  });
  std::vector<int32_t>& tokens = sequences_.at(sequence).tokens;
  tokens.insert(tokens.end(), ids.begin(), ids.end());
  return hidden;
}

Tensor Decoder::logits(const Tensor& hidden) {
  Tensor out = ctx_.empty({hidden.rows(), resident_.model().vocabulary()}, DType::f32);
  resident_.model().logits(ctx_, hidden, out, probe_);
  return ctx_.device().is_gpu() ? ctx_.download(out) : out;
}

void Decoder::add_prompt(std::span<const int32_t> ids, int64_t sequence, const Progress& progress) {
  const int64_t total = std::ssize(ids);
  HB_ASSERT(total > 0);
  make_room(length(sequence) + total);
  // Chunks of equal size: a short last one would read every weight for a few rows.
  const int64_t chunk = std::min(chunk_rows(), round_up(ceil_div(total, ceil_div(total, chunk_rows())), 64));
  Tensor hidden;
  for (int64_t done = 0; done < total;) {
    const int64_t rows = std::min(chunk, total - done);
    hidden = feed(ids.subspan(done, rows), done + rows == total ? 1 : 0, sequence);
    done += rows;
    if (progress) progress(done, total);
  }
  predict(hidden);
  await_predictions(1);
}

void Decoder::advance(std::span<const Token> tokens) {
  const int64_t rows = std::ssize(tokens);
  HB_ASSERT(rows > 0 && tokens.size() <= sequences_.size());
  const Tensor input = input_of(step_input_.host, rows);
  for (int64_t row = 0; row < rows; ++row) {
    resident_.check_ids({&tokens[row].id, 1});
    make_room(length(tokens[row].sequence) + 1);
    write_input(input, row, tokens[row], length(tokens[row].sequence));
  }
  forget_all_on_failure([&] {
    if (ctx_.device().is_gpu()) ctx_.copy(step_input_.host, step_input_.device);
    // The first step of each size runs unrecorded, so that whatever a kernel sets up on first use stays out of the
    // graph.
    const auto [recorded, is_first] = recorded_steps_.try_emplace(rows);
    if (probe_.is_on() || is_first || !resident_.model().can_record_steps()) {
      run_step(rows);
    } else {
      if (!recorded->second) recorded->second = ctx_.record([this, rows] { run_step(rows); });
      recorded->second();
    }
    await_predictions(rows);
  });
  for (const Token& token : tokens) sequences_.at(token.sequence).tokens.push_back(token.id);
}

void Decoder::run_step(int64_t rows) {
  const models::TokenRows input = rows_of(input_of(step_input_.device, rows), /*one_run=*/rows == 1, rows);
  predict(resident_.model().forward(ctx_, input, *cache_, probe_));
}

void Decoder::predict(const Tensor& hidden) {
  const Tensor logits = next_logits_.device.slice_rows(0, hidden.rows());
  resident_.model().logits(ctx_, hidden, logits, probe_);
  ops::argmax(ctx_, logits, argmax_.device.slice_rows(0, hidden.rows()));
}

void Decoder::await_predictions(int64_t rows) {
  if (ctx_.device().is_gpu()) ctx_.copy(argmax_.device, argmax_.host);
  ctx_.synchronize();
  predictions_ = rows;
  has_host_logits_ = !ctx_.device().is_gpu();
}

std::span<const float> Decoder::next_logits(int64_t row) {
  HB_ASSERT(row < predictions_);
  if (!std::exchange(has_host_logits_, true)) {
    ctx_.copy(next_logits_.device.slice_rows(0, predictions_), next_logits_.host.slice_rows(0, predictions_));
    ctx_.synchronize();
  }
  return {next_logits_.host.row<float>(row), static_cast<size_t>(next_logits_.host.cols())};
}

int32_t Decoder::argmax(int64_t row) {
  HB_ASSERT(row < predictions_);
  const int32_t id = argmax_.host.data<int32_t>()[row];
  require_finite_logits(id >= 0);
  return id;
}

std::span<const float> Decoder::prefill(std::span<const int32_t> ids, const Progress& progress) {
  add_prompt(ids, 0, progress);
  return next_logits(0);
}

std::span<const float> Decoder::step(int32_t id) {
  const Token token{0, id};
  advance({&token, 1});
  return next_logits(0);
}

Tensor all_logits(ResidentModel& resident, std::span<const int32_t> ids, int64_t prefill, const nn::Probe& probe,
                  const Progress& progress, std::span<const int64_t> cuts) try {
  const int64_t total = std::ssize(ids);
  HB_ASSERT(prefill >= 0 && prefill <= total);
  Tensor all = Tensor::empty({total, resident.model().vocabulary()}, DType::f32);
  Decoder decoder(resident, probe);
  decoder.reserve(total);
  while (decoder.length() < total) {
    const int64_t begin = decoder.length();
    if (begin < prefill) {
      const auto cut = std::ranges::upper_bound(cuts, begin);
      const int64_t rows = std::min(decoder.chunk_rows(), (cut != cuts.end() ? *cut : prefill) - begin);
      copy(decoder.logits(decoder.feed(ids.subspan(begin, rows), rows)), all.slice_rows(begin, begin + rows));
    } else {
      const std::span<const float> row = decoder.step(ids[begin]);
      std::copy(row.begin(), row.end(), all.row<float>(begin));
    }
    if (progress) progress(decoder.length(), total);
  }
  return all;
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), "Ask for the logits of fewer tokens");
}

}  // namespace halfbyte::runtime
