#include "runtime/language/step_buffers.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/transfer.h"
#include "ops/sampling.h"

namespace halfbyte::runtime {
namespace {

constexpr int64_t kIntegerBytes = sizeof(int32_t);
constexpr int64_t kSettingsBytes = sizeof(SamplingRow);

Tensor host_tensor_for(Device device, const Shape& shape, DType dtype) {
  return host_memory_for(device, element_count(shape) * element_bytes(dtype)).reinterpret(dtype, shape);
}

}  // namespace

StepBuffers::Mirrored::Mirrored(const Shape& shape, DType dtype, Device device)
    : device(Tensor::empty(shape, dtype, device)),
      host(device.is_gpu() ? host_tensor_for(device, shape, dtype) : this->device) {}

StepBuffers::StepBuffers(Context& ctx, int64_t most_rows, int64_t vocabulary)
    : ctx_(ctx),
      input_({most_rows * (kSettingsBytes + kParts * kIntegerBytes) + kIntegerBytes}, DType::u8, ctx.device()),
      results_({2 * most_rows, sizeof(ChosenToken)}, DType::u8, ctx.device()),
      logits_(Tensor::empty({most_rows, vocabulary}, DType::f32, ctx.device())),
      chosen_ids_(Tensor::empty({most_rows}, DType::i32, ctx.device())) {}

int64_t StepBuffers::offset_of(Part part) const {
  return rows_ * (kSettingsBytes + part * kIntegerBytes) + (part >= kPositions ? kIntegerBytes : 0);
}

Tensor StepBuffers::integers(Part part, int64_t first, int64_t count) const {
  const int64_t begin = offset_of(part) + first * kIntegerBytes;
  return input_.device.slice_rows(begin, begin + count * kIntegerBytes).reinterpret(DType::i32, {count});
}

Tensor StepBuffers::settings(int64_t first, int64_t count) const {
  return input_.device.reinterpret(DType::u8, {rows_, kSettingsBytes}).slice_rows(first, first + count);
}

void StepBuffers::write(std::span<const StepRow> rows, std::span<const int64_t> positions) {
  HB_ASSERT(!rows.empty() && std::ssize(rows) <= most_rows() && positions.size() == rows.size());
  rows_ = std::ssize(rows);
  draws_ = std::ranges::any_of(rows, [](const StepRow& row) { return row.sampling.sharpness > 0; });
  const auto part = [&](Part which) { return input_.host.row<int32_t>(offset_of(which)); };
  const std::span<SamplingRow> sampling(input_.host.data<SamplingRow>(), rows.size());
  for (int64_t row = 0; row < rows_; ++row) {
    sampling[row] = rows[row].sampling;
    part(kIds)[row] = rows[row].id;
    part(kSequences)[row] = static_cast<int32_t>(rows[row].sequence);
    part(kPositions)[row] = static_cast<int32_t>(positions[row]);
  }
  part(kPositions)[-1] = part(kPositions)[0] - 1;
  if (ctx_.device().is_gpu()) upload_edits(sampling);
}

// Their number varies, so this copy is never recorded, and rows find them by address. The rows of a run share theirs.
void StepBuffers::upload_edits(std::span<SamplingRow> rows) {
  int64_t most = 0;
  for (const SamplingRow& row : rows) most += row.edit_count;
  if (most == 0) return;
  if (!edits_.host || most > edits_.host.rows())
    edits_ = Mirrored({2 * most, sizeof(LogitEdit)}, DType::u8, ctx_.device());
  const LogitEdit* last = nullptr;
  int64_t first = 0, end = 0;
  for (SamplingRow& row : rows) {
    if (std::exchange(last, row.edits) != row.edits) {
      first = std::exchange(end, end + row.edit_count);
      std::copy_n(row.edits, row.edit_count, edits_.host.row<LogitEdit>(first));
    }
    row.edits = edits_.device.row<LogitEdit>(first);
  }
  ctx_.copy(edits_.host.slice_rows(0, end), edits_.device.slice_rows(0, end));
}

void StepBuffers::upload() const {
  if (ctx_.device().is_gpu())
    ctx_.copy(input_.host.slice_rows(0, offset_of(kParts)), input_.device.slice_rows(0, offset_of(kParts)));
}

models::TokenRows StepBuffers::draft_row(int64_t index) const {
  return {integers(kIds, index, 1), {integers(kSequences, index, 1), integers(kPositions, index - 1, 1), true}, 1};
}

// With the row's own key, so that a head which agrees with the model also draws the same token.
void StepBuffers::choose_draft(int64_t index) const {
  ops::choose_tokens(ctx_, {logits(1), settings(index, 1), results_.device.slice_rows(rows_ + index, rows_ + index + 1),
                            integers(kIds, index + 1, 1), integers(kIds, 1, rows_ - 1), draws_});
}

models::TokenRows StepBuffers::rows(bool one_run) const {
  return {integers(kIds, 0, rows_), {integers(kSequences, 0, rows_), integers(kPositions, 0, rows_), one_run}, rows_};
}

Tensor StepBuffers::choose() const {
  Tensor ids = chosen_ids_.slice_rows(0, rows_);
  ops::choose_tokens(ctx_, {logits(rows_), settings(0, rows_), results_.device.slice_rows(0, rows_), ids,
                            integers(kIds, 1, rows_ - 1), draws_});
  return ids;
}

void StepBuffers::download(bool with_drafts) const {
  const int64_t count = with_drafts ? 2 * rows_ - 1 : rows_;
  if (ctx_.device().is_gpu()) ctx_.copy(results_.device.slice_rows(0, count), results_.host.slice_rows(0, count));
}

std::span<const float> StepBuffers::host_logits(int64_t row) {
  HB_ASSERT(row < rows_);
  if (!host_logits_)
    host_logits_ = ctx_.device().is_gpu() ? host_tensor_for(ctx_.device(), logits_.shape(), DType::f32) : logits_;
  if (ctx_.device().is_gpu()) {
    ctx_.copy(logits_.slice_rows(row, row + 1), host_logits_.slice_rows(row, row + 1));
    ctx_.synchronize();
  }
  return {host_logits_.row<float>(row), static_cast<size_t>(logits_.cols())};
}

}  // namespace halfbyte::runtime
