#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "jobs/h3/sample/resident_denoiser.h"
#include "jobs/h3/train/objective.h"
#include "jobs/h3/train/settings.h"
#include "models/h3/trained_lora.h"

namespace halfbyte::jobs {

/// A clip or a still with its caption, encoded, on the host.
struct Encoded {
  h3::Latents latents;
  bool has_sound;  ///< if not, the audio is encoded silence, which the model sees and is not judged on
  Tensor text;     ///< from the text encoder
};

/// An example is loaded for each use, since a data set may fit neither in memory nor in a process's memory maps.
struct Example {
  std::string name;
  std::function<Encoded()> load;
  bool is_held_out = false;
};

/// What one pass over all examples found.
struct DataSurvey {
  int64_t most_rows = 0;
  int64_t most_text_rows = 0;
  int64_t all_text_rows = 0;
  int64_t silent = 0;  ///< examples without sound
  std::string digest;  ///< of the trained examples' names and shapes
};

/// This process among those that train together. Each holds the whole model and the whole LoRA.
struct Ranks {
  int64_t rank = 0;
  int64_t count = 1;
  /// Replaces a host f32 vector by its sum over the ranks. Every rank calls it at the same points.
  std::function<void(Tensor)> add_up{};
};

/// What is random about one use of an example.
struct Draw {
  size_t example;
  double level;  ///< of noise before the shifts, from 0 to 1
  Random noise;
};

/// Trains a LoRA on the four layers of every block. Draws are numbered through the whole run, and depend on the seed
/// and their number alone. So a run can be resumed, or shared among ranks, without changing.
class Trainer {
 public:
  /// `settings` are complete, and `blank_text` is the encoded blank prompt. It loads the model.
  Trainer(ResidentDenoiser& resident, const Json& settings, std::vector<Example> examples, const Tensor& blank_text,
          Ranks ranks = {}, const models::Poll& poll = {});

  /// The memory `plan`, `keeps_attention`, `trained_parameters`, `batch`, `peak_bytes` so far, and the `run`.
  Json describe() const;
  int64_t steps_done() const { return optimizer_.state().steps; }
  int64_t silent_examples() const { return survey_.silent; }
  /// Whether a step has thrown for a gradient that was not finite.
  bool has_diverged() const { return has_diverged_; }
  h3::TrainedLora& lora() { return lora_; }

  /// One step of the optimiser. Reports its `step`, `loss`, `video_loss`, `audio_loss`, `adapter_grad_norm` before
  /// clipping, `input_grad_norm`, `learning_rate`, `seconds` and `clips`. Throws if a gradient is not finite.
  Json step(const models::Poll& poll = {});
  /// The mean loss over fixed draws of the held-out examples, or without any, of the others.
  double validate(const models::Poll& poll = {});

  /// Writes the state and then the exports to `folder`, and returns the exports' paths. `inputs` is the caller's record
  /// of the files and flags that the run is made from.
  Json save(const std::string& folder, const Json& inputs) const;
  /// Throws unless the state in `folder` is of this batch. The caller compares its `inputs`; a state without those must
  /// be of this model and these examples, as far as norms, names and shapes can tell.
  void resume(const std::string& folder);

  /// Gives the model's device memory to `work`, and then loads it again. The run goes on with the same bits.
  void step_aside(const std::function<void()>& work, const models::Poll& poll = {});

  Draw draw(int64_t number);
  NoisedClip noised(const Draw& draw) const;

  struct Outcome {
    FlowLoss loss;
    models::LatentRows d_noisy{};
  };
  /// Adds to the LoRA's sums the gradient of `share` times the loss of draw `number`.
  Outcome differentiate(int64_t number, double share, const models::Poll& poll = {});

 private:
  int64_t batch() const { return settings_.accumulate * ranks_.count; }
  Json origin() const;
  /// Puts the captions of `draws` in `refined_`.
  void refine(std::span<const Draw> draws, const models::Poll& poll);
  void initialise_lora();
  h3::AdalnCache tables_for(const std::vector<Draw>& draws, const models::Poll& poll) const;
  /// Without a `share` there is no backward pass.
  Outcome run(const Draw& draw, const h3::AdalnCache& tables, std::optional<double> share, const models::Poll& poll);
  void add_up(const Tensor& values) const;

  ResidentDenoiser& resident_;
  h3::Model& model_;
  Json complete_settings_;
  TrainSettings settings_;
  Ranks ranks_;
  std::vector<Example> examples_;
  DataSurvey survey_;
  std::vector<size_t> trained_;
  std::vector<size_t> validated_;
  bool keeps_attention_ = false;
  MemoryPlan plan_;
  Tensor blank_text_;                 ///< refined
  std::map<size_t, Tensor> refined_;  ///< the captions of some examples
  int64_t refined_bytes_ = 0;
  h3::TrainedLora lora_;
  nn::AdamW optimizer_;
  bool has_diverged_ = false;
  int64_t epoch_ = -1;  ///< the pass that `order_` is of
  std::vector<size_t> order_;
  int64_t window_ = -1;  ///< the run of draws that `tables_` cover
  h3::AdalnCache tables_;
};

}  // namespace halfbyte::jobs
