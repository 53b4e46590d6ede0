#pragma once

#include <cstdint>
#include <span>

#include "kernels/sampling.h"
#include "models/language_model.h"

namespace halfbyte::runtime {

/// One token of a step, and how to choose the one after it.
struct StepRow {
  int64_t sequence;
  int32_t id;
  SamplingRow sampling{};  ///< its edits are on the host
};

/// What recorded steps read and write, at addresses that never change. One copy brings a step its rows, and one takes
/// its results to the host. Both may be recorded.
class StepBuffers {
 public:
  StepBuffers(Context& ctx, int64_t most_rows, int64_t vocabulary);

  int64_t most_rows() const { return logits_.rows(); }

  /// Sets the next step's rows, while no other is under way.
  void write(std::span<const StepRow> rows, std::span<const int64_t> positions);
  /// True if any of them draws at random.
  bool draws() const { return draws_; }

  // A step's work on the device, in this order.

  void upload() const;
  /// For a run: the row from which a draft head guesses the token after row `index`. It stands one position earlier.
  models::TokenRows draft_row(int64_t index) const;
  /// Makes the choice from `logits(1)` the id of the row after `index`.
  void choose_draft(int64_t index) const;
  models::TokenRows rows(bool one_run) const;
  Tensor logits(int64_t rows) const { return logits_.slice_rows(0, rows); }
  /// Chooses from each row's logits, and returns the ids.
  Tensor choose() const;
  void download(bool with_drafts) const;

  // Once that work has ended.

  const ChosenToken& chosen(int64_t row) const { return *results_.host.row<ChosenToken>(row); }
  int32_t chosen_draft(int64_t index) const { return chosen(rows_ + index).id; }
  std::span<const float> host_logits(int64_t row);

 private:
  /// On the CPU the two are one.
  struct Mirrored {
    Mirrored() = default;
    Mirrored(const Shape& shape, DType dtype, Device device);

    Tensor device;
    Tensor host;
  };
  /// The input holds each row's `SamplingRow`, and then these, as i32. One more position comes before the first.
  enum Part : uint8_t { kIds, kSequences, kPositions, kParts };

  int64_t offset_of(Part part) const;
  Tensor integers(Part part, int64_t first, int64_t count) const;
  Tensor settings(int64_t first, int64_t count) const;
  void upload_edits(std::span<SamplingRow> rows);

  Context& ctx_;
  Mirrored input_;
  Mirrored results_;  ///< the rows', and then the drafts'
  Mirrored edits_;
  Tensor logits_;
  Tensor chosen_ids_;
  Tensor host_logits_;
  int64_t rows_ = 0;
  bool draws_ = false;
};

}  // namespace halfbyte::runtime
