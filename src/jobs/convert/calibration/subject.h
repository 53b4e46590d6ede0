// What calibration needs of a kind of model.
#pragma once

#include <memory>
#include <optional>

#include "jobs/convert/calibration/journal.h"
#include "jobs/convert/convert.h"
#include "models/family.h"

namespace halfbyte::jobs {

/// A model that is run a block at a time, in w4a16, on samples that it has made itself.
class Subject {
 public:
  virtual ~Subject() = default;

  virtual Context& ctx() = 0;
  virtual int64_t blocks() const = 0;
  /// The share of H's median diagonal that is added to that diagonal however many rows there are. It stands for the
  /// inputs that the samples do not foresee.
  virtual float damping() const = 0;

  /// Makes samples of about `rows` rows in all. What the user should know goes to `notes`.
  virtual NamedTensors draw(int64_t rows, const Progress& progress, std::vector<std::string>& notes) = 0;
  /// Takes up samples from `draw`, and returns each one's input to the first block, or an absent tensor.
  virtual std::vector<Tensor> adopt(const NamedTensors& drawn) = 0;
  /// How much each row of a sample counts, at the block's first layer or at a later one.
  virtual std::vector<float> row_weights(int64_t sample, bool is_first_layer) const = 0;

  /// Lets go of the block before.
  virtual void load_block(int64_t index) = 0;
  virtual Tensor run_block(int64_t sample, const Tensor& input, const nn::Probe& probe) = 0;
  /// Of the block that is loaded: its queries and keys, and the G of what it adds to the residual stream, if known.
  virtual std::optional<models::ScoreLayers> score_layers() { return {}; }
  virtual Tensor output_metric(const Residual& residual) = 0;

  /// Adds what the samples were to the report.
  virtual void describe(Json& /*report*/) const {}
  /// The report's word for what `score` gives.
  virtual std::string_view measure() const = 0;
  /// How far each of `others` is from the model, on samples that calibration has not seen.
  virtual std::vector<double> score(const std::vector<io::Checkpoint>& others, const Progress& progress) = 0;
};

/// All three outlive the subject. `output` has no closing slash; scratch files go beside it.
struct SubjectRequest {
  const io::Checkpoint& source;
  const std::string& output;
  const ConvertOptions& options;

  LoadOptions load_options() const {
    return {.device = options.calibration.device.value_or(""), .precision = "w4a16", .threads = options.threads};
  }
};

std::unique_ptr<Subject> open_language_subject(const SubjectRequest& request);
std::unique_ptr<Subject> open_h3_subject(const SubjectRequest& request);

/// `progress` for the part of its work from `from` to `to`, which are shares of the whole.
Progress part_of(const Progress& progress, double from, double to);

/// A plainly rounded copy of the source, in a hidden folder that goes with this.
class PlainCopy {
 public:
  PlainCopy(const SubjectRequest& request, std::optional<Format> format, const Progress& progress);

  const std::string& folder() const { return folder_.path(); }
  io::Checkpoint checkpoint() const { return io::Checkpoint(folder() + "/plain"); }

 private:
  io::Staging folder_;
};

}  // namespace halfbyte::jobs
