#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/reference/indexed_attention.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

/// Consecutive positions of one sequence, from row `first` of the step.
struct Run {
  int first;
  int sequence;
  int begin;
  int end;
};

std::vector<float> rotation_at(const Tensor& frequencies, int position) {
  std::vector<float> rotation;
  for (int64_t i = 0; i < frequencies.size(); ++i) {
    const double angle = static_cast<float>(position) * frequencies.data<float>()[i];
    rotation.push_back(static_cast<float>(std::cos(angle)));
    rotation.push_back(static_cast<float>(std::sin(angle)));
  }
  return rotation;
}

void store_normed(std::vector<float> values, const Tensor& gain, float eps, const std::vector<float>& rotation,
                  const PagesView& pages, int row) {
  const float scale = inverse_rms(values.data(), pages.width, eps);
  for (int col = 0; col < pages.width; ++col) values[col] = values[col] * scale * gain.data<float>()[col];
  apply_givens(values.data(), pages.width, rotation.data(), std::ssize(rotation) / 2, false);
  for (int col = 0; col < pages.width; ++col) pages.store(row, col, values.data());
}

void copy_row(const PagesView& source, int source_row, const PagesView& target, int target_row) {
  std::memcpy(target.values(target_row), source.values(source_row), source.value_bytes);
  std::memcpy(target.scales(target_row), source.scales(source_row), source.scale_bytes);
}

void set_span(const Tensor& spans, int64_t row, int first, int count) {
  spans.row<int32_t>(row)[0] = first;
  spans.row<int32_t>(row)[1] = count;
}

void update_window(Context& ctx, const CacheUpdate& update, const Run& run, const VisibleRows& out) {
  const auto length = static_cast<int>(update.window.length);
  const PagesView ring(update.window.ring);
  const PagesView target(out.window.rows);
  const bool is_in_place = target.data == ring.data;
  const auto slot = [&](int position) { return run.sequence * length + position % length; };
  const auto place = [&](int position) { return is_in_place ? slot(position) : length + position - run.begin; };

  for (int position = std::max(0, run.begin - length); position < run.begin && !is_in_place; ++position)
    copy_row(ring, slot(position), target, place(position));
  ctx.threads().run(run.end - run.begin, [&](int64_t index, int /*worker*/) {
    const int64_t row = run.first + index;
    const int position = run.begin + static_cast<int>(index);
    const std::vector<float> rotation = rotation_at(update.frequencies, position);
    std::ranges::copy(rotation, out.rotation.row<float>(row));
    store_normed(load_row(update.window.x, row), update.window.gain, update.eps, rotation, target, place(position));
    const int count = std::min(position + 1, length);
    set_span(out.window.spans, row, is_in_place ? slot(0) : place(position + 1 - count), count);
    for (int entry = 0; entry < count && is_in_place; ++entry)
      out.window.indices.row<int32_t>(row)[entry] = (position + 1 - count + entry) % length;
  });
  for (int position = std::max(run.begin, run.end - length); position < run.end && !is_in_place; ++position)
    copy_row(target, place(position), ring, slot(position));
}

void compress(Context& ctx, const CacheUpdate& update, const Compressor& compressor, const Run& run,
              const Tensor& spans) {
  const CompressedRun blocks{run.begin, run.end, static_cast<int>(compressor.ratio()),
                             static_cast<int>(compressor.lanes())};
  const PagesView pages(compressor.rows);
  const int64_t width = pages.width;
  const int first_stored = pages.rows / static_cast<int>(compressor.open.rows()) * run.sequence;
  const auto state_of = [&](int row) {
    return compressor.open.row<float>(run.sequence) + row % blocks.lanes * width * 3;
  };
  const auto pool = [&](int row) {
    std::vector<Pool> pools(width);
    for (int64_t d = 0; d < width && blocks.continues(row); ++d) pools[d] = Pool::load(state_of(row) + d, width);
    for (int token = blocks.tokens_begin(row); token < blocks.tokens_end(row); ++token) {
      const std::vector<float> values = load_row(compressor.values, run.first + token - run.begin);
      const std::vector<float> gates = load_row(compressor.gates, run.first + token - run.begin);
      const float* bias = compressor.bias.row<float>(token % blocks.ratio);
      for (int64_t d = 0, col = blocks.lane(row, token) * width; d < width; ++d, ++col)
        pools[d].add(values[col], gates[col] + bias[col]);
    }
    return pools;
  };

  ctx.threads().run(blocks.first_open_row() - blocks.first_row(), [&](int64_t index, int /*worker*/) {
    const int row = blocks.first_row() + static_cast<int>(index);
    std::vector<float> means;
    for (const Pool& channel : pool(row)) means.push_back(channel.mean());
    store_normed(means, compressor.gain, update.eps, rotation_at(update.frequencies, row * blocks.ratio), pages,
                 first_stored + row);
  });
  for (int row = blocks.first_open_row(); row < blocks.first_open_row() + blocks.lanes; ++row) {
    const std::vector<Pool> pools = pool(row);
    for (int64_t d = 0; d < width; ++d) pools[d].store(state_of(row) + d, width);
  }
  for (int position = run.begin; position < run.end; ++position)
    set_span(spans, run.first + position - run.begin, first_stored, (position + 1) / blocks.ratio);
}

}  // namespace

void Reference::update_cache(Context& ctx, const CacheUpdate& update, const VisibleRows& out) const {
  const auto rows = static_cast<int>(update.window.x.rows());
  const PagesView low_rank = computed_low_rank(update, out);
  for (int row = 0; row < low_rank.rows; ++row)
    store_normed(load_row(update.low_rank.x, row), update.low_rank.gain, update.eps, {}, low_rank, row);
  const int run_rows = update.places.one_run ? rows : 1;
  for (int first = 0; first < rows; first += run_rows) {
    const int begin = update.places.positions.data<int32_t>()[first];
    const Run run{first, update.places.sequences.data<int32_t>()[first], begin, begin + run_rows};
    update_window(ctx, update, run, out);
    for (const Compressor& compressor : update.compressors) {
      if (compressor) compress(ctx, update, compressor, run, out.compressed_spans);
    }
  }
}

}  // namespace halfbyte::kernels
