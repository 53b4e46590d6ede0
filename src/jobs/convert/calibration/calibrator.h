// `convert --calibrate`: solves a model's projections block by block, before `convert` writes them.
#pragma once

#include <memory>

#include "jobs/convert/calibration/subject.h"
#include "jobs/convert/plan.h"

namespace halfbyte::jobs {

class Calibrator {
 public:
  /// The references outlive it. Refuses a model that cannot run.
  Calibrator(const io::Checkpoint& source, const ConvertPlan& plan, const std::string& output,
             const ConvertOptions& options);

  /// Goes on from the journal, if a run with the same inputs has left one.
  void solve(const Progress& progress);
  /// Has every layer after `solve`.
  const Journal& journal() const { return journal_; }
  /// Once the output is in its place: drops the journal, scores the output, and returns the report's "calibration".
  Json finish(const Progress& progress);
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  Json describe_run(const ConvertOptions& options);
  void drop_damaged_work();
  void solve_blocks(const NamedTensors& drawn, const Progress& progress);
  void note_rare_layers();
  std::vector<double> score(const Progress& progress);

  std::string output_;
  SubjectRequest request_;
  const ConvertPlan& plan_;
  int64_t wanted_rows_;
  std::unique_ptr<Subject> subject_;
  Journal journal_;
  int64_t rows_ = 0;
  int64_t resumed_blocks_ = 0;
  std::vector<std::string> notes_;
};

}  // namespace halfbyte::jobs
