#include "runtime/language/decoder.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/scalar.h"
#include "core/transfer.h"

namespace halfbyte::runtime {
namespace {

// Enough rows that a weight, once decoded or expanded, serves many; few enough to bound scratch memory and the wait
// after Ctrl-C.
constexpr int64_t kCpuChunkRows = 256;
constexpr int64_t kGpuChunkRows = 4096;

Tensor last_rows(const Tensor& all, int64_t count) { return all.slice_rows(all.rows() - count, all.rows()); }

}  // namespace

Decoder::Decoder(ResidentModel& resident, nn::Probe probe, const DecoderSizes& sizes, const models::DraftHead* head)
    : resident_(resident),
      ctx_(resident.ctx()),
      stream_(ctx_.stream()),
      probe_(std::move(probe)),
      head_(head),
      tokens_(sizes.sequences + sizes.idle_sequences),
      extents_(tokens_.size()),
      buffers_(ctx_, std::max(sizes.sequences, kMostDrafts + 1), resident.model().vocabulary()),
      graph_scratch_(std::make_shared<Arena>(ctx_.device())) {
  const int64_t sequences = std::ssize(tokens_);
  cache_ = head != nullptr ? head->make_cache(sequences) : resident.model().make_cache(sequences);
  if (head != nullptr) draft_input_ = Tensor::empty({1, resident.model().hidden_size()}, ctx_.dtype(), ctx_.device());
}

// A step may still be writing to the buffers. Any thread may drop a chat, even while another records a graph, and the
// context then has a stream for which no one may wait.
Decoder::~Decoder() {
  try {
    if (stream_) gpu::synchronize(stream_);
  } catch (const Error&) {
    return;  // a device that has failed runs nothing more
  }
}

void Decoder::drop_graphs() {
  for (auto& [key, step] : steps_) step = {};
}

void Decoder::arrange(const std::vector<nn::Extent>& extents, int64_t most_bytes) {
  const int64_t bytes_before = cache_->bytes();
  try {
    cache_->arrange(ctx_, extents, most_bytes);
  } catch (...) {
    drop_graphs();
    throw;
  }
  if (cache_->bytes() != bytes_before) drop_graphs();
  extents_ = extents;
}

void Decoder::reserve(int64_t positions) {
  std::vector<nn::Extent> extents = extents_;
  for (nn::Extent& extent : extents) extent.room = std::max(extent.room, round_up(positions, nn::kCacheGranule));
  arrange(extents, 0);
}

void Decoder::set_room(int64_t sequence, int64_t positions, int64_t most_bytes) {
  HB_ASSERT(positions >= length(sequence));
  const int64_t room = round_up(positions, nn::kCacheGranule);
  if (room <= extents_[sequence].room && most_bytes == 0) {
    extents_[sequence].room = room;  // the cache need not know until another wants the space
    return;
  }
  std::vector<nn::Extent> extents = extents_;
  extents[sequence].room = room;
  arrange(extents, most_bytes);
}

void Decoder::make_room(int64_t sequence, int64_t more) {
  const auto [length, room] = extents_.at(sequence);
  if (length + more > room) set_room(sequence, std::max(length + more, room * 3 / 2));
}

void Decoder::rewind(int64_t length, int64_t sequence) {
  HB_ASSERT(length >= 0 && length <= this->length(sequence));
  tokens_[sequence].resize(length);
  extents_[sequence].length = length;
  if (can_draft(sequence)) drafted_sequence_ = -1;
}

void Decoder::copy_prefix(int64_t source, int64_t target, int64_t length) {
  HB_ASSERT(source != target && length <= this->length(source));
  rewind(0, target);
  cache_->copy_prefix(ctx_, source, target, length);
  add_tokens(target, std::span(tokens_[source]).first(length));
}

void Decoder::add_tokens(int64_t sequence, std::span<const int32_t> ids) {
  tokens_[sequence].insert(tokens_[sequence].end(), ids.begin(), ids.end());
  extents_[sequence].length += std::ssize(ids);
  if (can_draft(sequence)) drafted_sequence_ = -1;
}

int64_t Decoder::chunk_rows() const { return ctx_.device().is_gpu() ? kGpuChunkRows : kCpuChunkRows; }

Tensor Decoder::feed(std::span<const int32_t> ids, int64_t wanted, int64_t sequence, int32_t next_id) {
  const int64_t count = std::ssize(ids);
  HB_ASSERT(count > 0 && wanted <= count);
  resident_.check_ids(ids);
  resident_.check_ids({&next_id, 1});
  make_room(sequence, count);
  // The sequences, the positions, the ids and the next id.
  std::vector<int32_t> values(2 * count, static_cast<int32_t>(sequence));
  for (int64_t i = 0; i < count; ++i) values[count + i] = static_cast<int32_t>(length(sequence) + i);
  values.insert(values.end(), ids.begin(), ids.end());
  values.push_back(next_id);
  const Tensor input = ctx_.upload(Tensor::from(values));
  const auto from = [&](int64_t first) { return input.slice_rows(first, first + count); };
  const TokenPositions places{from(0), from(count), /*one_run=*/true};

  const Tensor output =
      resident_.model().forward(ctx_, {from(2 * count), places, head_ != nullptr ? count : wanted}, *cache_, probe_);
  if (head_ != nullptr) show_head({from(2 * count + 1), places, 0}, output);
  ctx_.synchronize();  // so that progress and timings follow the device
  add_tokens(sequence, ids);
  return wanted > 0 ? last_rows(output, wanted) : Tensor();
}

/// Fills the head's cache, and returns its inputs. `rows` has the ids that follow those of `output`.
Tensor Decoder::show_head(models::TokenRows rows, const Tensor& output) {
  rows.hidden = head_->input_for(ctx_, output);
  rows.wanted = probe_.wants(models::kDraftLogitsStage) ? output.rows() : 0;
  if (const Tensor y = head_->forward(ctx_, rows, *cache_, probe_))
    head_->logits(ctx_, y, ctx_.empty({y.rows(), resident_.model().vocabulary()}, DType::f32), probe_);
  return rows.hidden;
}

Tensor Decoder::logits(const Tensor& output) {
  Tensor out = ctx_.empty({output.rows(), resident_.model().vocabulary()}, DType::f32);
  resident_.model().logits(ctx_, output, out, probe_);
  return out;
}

void Decoder::choose(const Tensor& output, std::span<const SamplingRow> sampling) {
  std::vector<StepRow> rows;
  for (const SamplingRow& row : sampling) rows.push_back({0, 0, row});
  buffers_.write(rows, std::vector<int64_t>(rows.size()));
  buffers_.upload();
  resident_.model().logits(ctx_, output, buffers_.logits(output.rows()), probe_);
  buffers_.choose();
  buffers_.download(/*with_drafts=*/false);
  ctx_.synchronize();
}

/// Chooses what follows each of the buffers' `rows`. Returns the draft head's inputs, if there is one.
Tensor Decoder::predict(models::TokenRows rows, const Tensor& output, bool has_head_drafts) {
  resident_.model().logits(ctx_, output, buffers_.logits(output.rows()), probe_);
  rows.ids = buffers_.choose();
  Tensor draft_inputs = head_ != nullptr ? show_head(rows, output) : Tensor();
  buffers_.download(has_head_drafts);
  return draft_inputs;
}

void Decoder::prepare_drafting(int64_t sequence, const Tensor& draft_inputs, int64_t row) {
  if (!draft_inputs) return;
  ctx_.copy(draft_inputs.slice_rows(row, row + 1), draft_input_);
  drafted_sequence_ = sequence;
}

void Decoder::end_prompt(int64_t sequence, const Tensor& output, const SamplingRow& sampling) {
  const StepRow row{sequence, tokens(sequence).back(), sampling};
  const int64_t position = length(sequence) - 1;
  buffers_.write({&row, 1}, {&position, 1});
  buffers_.upload();
  prepare_drafting(sequence, predict(buffers_.rows(/*one_run=*/true), last_rows(output, 1), false), 0);
  ctx_.synchronize();
}

void Decoder::add_prompt(std::span<const int32_t> ids, int64_t sequence, const Progress& progress) {
  const int64_t total = std::ssize(ids);
  HB_ASSERT(total > 0);
  make_room(sequence, total);
  Tensor output;
  for (int64_t done = 0; done < total;) {
    const int64_t end = done + next_chunk(total - done, chunk_rows());
    output = feed(ids.subspan(done, end - done), end == total ? 1 : 0, sequence, end == total ? 0 : ids[end]);
    done = end;
    if (progress) progress(done, total);
  }
  end_prompt(sequence, output);
}

Tensor Decoder::run_step(StepKey key) {
  buffers_.upload();
  const bool has_head_drafts = key.kind == StepKind::head_drafts;
  Tensor hidden = draft_input_;
  for (int64_t index = 0; has_head_drafts && index + 1 < key.rows; ++index) {
    models::TokenRows row = buffers_.draft_row(index);
    row.hidden = hidden;
    hidden = head_->forward(ctx_, row, *cache_, probe_);
    head_->logits(ctx_, hidden, buffers_.logits(1), probe_);
    buffers_.choose_draft(index);
  }
  models::TokenRows rows = buffers_.rows(/*one_run=*/key.rows == 1 || key.kind != StepKind::plain);
  rows.is_tentative = key.kind != StepKind::plain;
  const Tensor draft_inputs = predict(rows, resident_.model().forward(ctx_, rows, *cache_, probe_), has_head_drafts);
  return rows.places.one_run ? draft_inputs : Tensor();
}

// Graphs run one at a time, so all take their scratch from one arena. With pieces of few sizes, that does not grow
// with the number of graphs.
std::function<void()> Decoder::record(const std::function<void()>& step) {
  if (!ctx_.device().is_gpu()) return step;
  return ctx_.record([this, step] {
    ctx_.arena().borrow_from([this](int64_t bytes) {
      return graph_scratch_->take(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))));
    });
    const std::unique_ptr<Arena, void (*)(Arena*)> loan(&ctx_.arena(), [](Arena* arena) { arena->borrow_from({}); });
    step();
  });
}

void Decoder::launch(std::span<const StepRow> rows, StepKind kind) {
  const bool is_run = kind != StepKind::plain;
  HB_ASSERT(!is_run || (cache_->takes_tentative_rows() && std::ssize(rows) <= kMostDrafts + 1));
  HB_ASSERT(kind != StepKind::head_drafts || can_draft(rows[0].sequence));
  std::vector<int64_t> positions;
  for (const StepRow& row : rows) {
    const int64_t earlier = is_run ? std::ssize(positions) : 0;
    resident_.check_ids({&row.id, 1});
    make_room(row.sequence, earlier + 1);
    positions.push_back(length(row.sequence) + earlier);
  }
  if (is_run && cache_->reserve_tentative_rows(ctx_, std::ssize(rows))) {
    for (auto& [key, step] : steps_) {
      if (key.kind != StepKind::plain) step = {};
    }
  }
  buffers_.write(rows, positions);
  launched_rows_.assign(rows.begin(), rows.end());
  launched_ = {std::ssize(rows), kind, buffers_.draws()};

  const auto [place, is_first] = steps_.try_emplace(launched_);
  const auto run = [this, key = launched_, &step = place->second] { step.draft_inputs = run_step(key); };
  is_routine_ = !is_first;
  // The first step of each kind runs unrecorded, so that whatever a kernel sets up on first use stays out of the graph.
  if (is_first || probe_.is_on() || !resident_.model().can_record_steps()) {
    place->second.replay = nullptr;
    return run();
  }
  if (!place->second.replay) {
    place->second.replay = record(run);
    ++recorded_graphs_;
    is_routine_ = !ctx_.device().is_gpu();
  }
  place->second.replay();
}

void Decoder::await() {
  ctx_.synchronize();
  if (launched_.kind == StepKind::plain) {
    for (const StepRow& row : launched_rows_) add_tokens(row.sequence, {&row.id, 1});
    prepare_drafting(launched_rows_[0].sequence, steps_.at(launched_).draft_inputs, 0);
  } else if (launched_.kind == StepKind::head_drafts) {
    for (int64_t row = 1; row < launched_.rows; ++row) launched_rows_[row].id = buffers_.chosen_draft(row - 1);
  }
}

void Decoder::keep(int64_t rows) {
  HB_ASSERT(launched_.kind != StepKind::plain && rows >= 1 && rows <= launched_.rows);
  const int64_t sequence = launched_rows_[0].sequence;
  cache_->keep_tentative_rows(ctx_, sequence, rows);
  for (const StepRow& row : std::span(launched_rows_).first(rows)) add_tokens(sequence, {&row.id, 1});
  prepare_drafting(sequence, steps_.at(launched_).draft_inputs, rows - 1);
}

int64_t next_chunk(int64_t left, int64_t most) {
  constexpr int64_t kTileRows = 64;
  return std::min({left, most, round_up(ceil_div(left, ceil_div(left, most)), kTileRows)});
}

Tensor all_logits(ResidentModel& resident, std::span<const int32_t> ids, int64_t prefill, const nn::Probe& probe,
                  const Progress& progress, std::span<const int64_t> cuts, const models::DraftHead* head) try {
  const int64_t total = std::ssize(ids);
  HB_ASSERT(prefill >= 0 && prefill <= total);
  resident.check_ids(ids);
  Tensor all = Tensor::empty({total, resident.model().vocabulary()}, DType::f32);
  Decoder decoder(resident, probe, {}, head);
  decoder.reserve(total);
  const auto id_at = [&](int64_t position) { return position < total ? ids[position] : 0; };
  while (decoder.length() < total) {
    const int64_t begin = decoder.length();
    if (begin < prefill) {
      const auto cut = std::ranges::upper_bound(cuts, begin);
      const int64_t rows = std::min(decoder.chunk_rows(), (cut != cuts.end() ? *cut : prefill) - begin);
      const Tensor output = decoder.feed(ids.subspan(begin, rows), rows, 0, id_at(begin + rows));
      download(resident.ctx(), decoder.logits(output), all.slice_rows(begin, begin + rows));
    } else {
      const StepRow row{0, ids[begin], {.given_id = id_at(begin + 1)}};
      decoder.launch({&row, 1});
      decoder.await();
      std::ranges::copy(decoder.next_logits(0), all.row<float>(begin));
    }
    if (progress) progress(decoder.length(), total);
  }
  return all;
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), "Ask for the logits of fewer tokens");
}

}  // namespace halfbyte::runtime
