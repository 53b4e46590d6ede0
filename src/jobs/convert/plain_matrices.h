// Converts matrices whose rows need nothing from each other: rounded to nearest, widened, or kept as they are.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "jobs/convert/bands.h"

namespace halfbyte::jobs {

/// A thread takes a band from the file to the output by itself, within its own cache. Matrices wait until there are
/// bands for all threads, so small ones keep them as busy as large ones.
class PlainMatrices {
 public:
  /// `advance` is told of the weights that are done, on the calling thread.
  PlainMatrices(const io::TensorFiles& files, const ConvertPlan& plan, const io::CheckpointWriter& writer,
                ThreadPool& threads, std::function<void(int64_t)> advance);

  /// The matrix is written, and counted in `distance`, by the end of `finish`. An `input_scale` replaces its own.
  void add(const LayerStep& step, int64_t expert, std::optional<float> input_scale, Distance& distance);
  void finish();

  int64_t rounded_blocks() const { return rounded_blocks_; }

 private:
  /// Runtimes that join q, k and v apply one global scale to all three, so it is the largest that any of them needs.
  using Group = std::pair<std::string, int64_t>;

  struct Matrix {
    Bands bands;
    int64_t expert;
    std::optional<float> input_scale{};
    Distance* distance = nullptr;
    float global_scale = 1;
  };
  struct Outcome {
    Distance distance{};
    int64_t rounded_blocks = 0;
    float needed_scale = 0;
    std::vector<float> row_scales{};  ///< of codes that are kept
  };
  using Work = std::function<Outcome(const Matrix& matrix, int64_t band)>;

  /// The outcomes of each matrix's bands, in order.
  std::vector<std::vector<Outcome>> for_each_band(const std::vector<Matrix>& matrices, bool counts, const Work& work);
  Group group_of(const Matrix& matrix) const;
  void choose_global_scales();
  Outcome survey(const Matrix& matrix, int64_t band);
  Outcome convert(const Matrix& matrix, int64_t band);
  void write_scales(const Matrix& matrix, const std::vector<float>& row_scales) const;

  const io::TensorFiles& files_;
  const ConvertPlan& plan_;
  const io::CheckpointWriter& writer_;
  ThreadPool& threads_;
  ThreadPool calling_thread_{1};
  std::function<void(int64_t)> advance_;
  std::map<std::string, std::vector<const LayerStep*>> members_;
  std::map<Group, float> global_scales_;
  std::vector<Matrix> waiting_;
  int64_t waiting_bands_ = 0;
  int64_t rounded_blocks_ = 0;
};

}  // namespace halfbyte::jobs
