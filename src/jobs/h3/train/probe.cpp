#include "jobs/h3/train/probe.h"

#include <cmath>

#include "core/error.h"
#include "core/random.h"
#include "io/staging.h"
#include "jobs/h3/sample/resident_denoiser.h"
#include "jobs/h3/train/block_trainer.h"
#include "jobs/h3/train/outputs.h"
#include "jobs/h3/train/settings.h"
#include "nn/loss.h"
#include "runtime/measure.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kRows = 32;
constexpr int64_t kRank = 4;
constexpr int64_t kSteps = 2;
/// Beyond this many weights the plain loops would take minutes, so the reference runs on the portable CPU kernels.
constexpr int64_t kMostPlainWeights = int64_t{1} << 24;
/// Rounding to bf16 moves the gradients by about a hundredth. A wrong kernel moves them by about their own size.
constexpr double kMostDistance = 0.5;

constexpr std::string_view kProves =
    "This block loads under strict key checks, and on this device its forward pass, backward pass and optimiser give "
    "finite, non-zero gradients that agree with float32 on the CPU.";
constexpr std::string_view kDoesNotProve =
    "That the QKV order is right, that the other blocks, the VAEs or the text encoder work, that a whole clip fits in "
    "memory, or that training on real data gives a good LoRA. The inputs are random, so the adapter is of no use.";

int64_t first_block(const h3::Reader& model) {
  int64_t index = 0;
  while (index + 1 < model.config().blocks &&
         !model.has(model.module(cat(h3::block_prefix(index), h3::kBlockLayers[0]))))
    ++index;
  return index;
}

BlockProblem make_problem(const h3::Config& config, int64_t block, uint64_t seed) {
  const Random random(seed);
  BlockProblem problem{.block = block,
                       .hidden = random.fork("hidden").normal_tensor({kRows, config.hidden}, 0.1F),
                       .time_embedding = random.fork("time").normal_tensor({1, config.time_width}, 0.1F),
                       .adaln_rows = Tensor::empty({kRows}, DType::f32),
                       .positions = Tensor::zeros({kRows, 3}, DType::f32),
                       .scale = 2,
                       .optimizer = {.learning_rate = 1e-4}};
  for (int64_t row = 0; row < kRows; ++row) {
    problem.adaln_rows.data<float>()[row] = static_cast<float>(row % h3::kTags);
    problem.positions.row<float>(row)[2] = static_cast<float>(row);
  }
  for (const char* target : {"to_q", "to_v"}) {
    problem.pairs.push_back({target, random.fork(target).normal_tensor({kRank, config.hidden}, 0.01F),
                             Tensor::zeros({config.inner(), kRank}, DType::f32)});
  }
  return problem;
}

struct Inventory {
  Json key_mapping{};
  int64_t parameters = 0;
};

Inventory inventory_of(const h3::Reader& model, int64_t block) {
  Inventory inventory;
  for (const auto& [name, module] : model.modules()) {
    if (!name.starts_with(h3::block_prefix(block))) continue;
    const std::vector<std::string> stored = model.stored_names(module);
    const h3::Layout& layout = model.layout();
    const bool is_reordered = !reordering(module, model.config(), layout.has_diffusers_names, layout.qkv_order).empty();
    inventory.key_mapping.set(
        name, Json::Object{{"stored", Json::Array(stored.begin(), stored.end())},
                           {"diffusers", Json::Array(module.diffusers_names.begin(), module.diffusers_names.end())},
                           {"rows_reordered", is_reordered}});
    inventory.parameters += module.rows * (std::max<int64_t>(module.cols, 1) + (module.has_bias() ? 1 : 0));
  }
  return inventory;
}

struct Gradient {
  Tensor values;
  double norm;
  double distance = 0;  ///< relative, from the reference's
};

struct Step {
  Tensor lora_values;  ///< before the step
  double loss;
  Gradient adapter;
  Gradient input;
  double seconds;

  Json to_json() const {
    return Json::Object{
        {"loss", loss},       {"adapter_grad_norm", adapter.norm},         {"input_grad_norm", input.norm},
        {"seconds", seconds}, {"adapter_grad_distance", adapter.distance}, {"input_grad_distance", input.distance}};
  }
};

Step take_step(BlockTrainer& trainer) {
  const runtime::Stopwatch stopwatch;
  const Tensor values = trainer.lora().values().clone();
  const BlockTrainer::Result result = trainer.differentiate();
  const double norm = trainer.update();
  return {values,
          result.loss,
          {trainer.lora().gradients().clone(), norm},
          {result.d_hidden, nn::euclidean_norm(result.d_hidden)},
          stopwatch.seconds()};
}

double distance(const Tensor& actual, const Tensor& expected) {
  return std::sqrt(nn::mean_squared_error(actual, expected).value * static_cast<double>(actual.size())) /
         nn::euclidean_norm(expected);
}

/// Adds to each step its gradients' relative distances from those in f32 on the CPU, and describes that run.
Json compare_with_reference(const io::Checkpoint& checkpoint, const LoadOptions& asked, const BlockProblem& problem,
                            int64_t weights, std::vector<Step>& steps, const Progress& progress) {
  ResidentDenoiser reference(checkpoint, {.device = "cpu",
                                          .dtype = "f32",
                                          .precision = "w4a16",
                                          .kernels = weights <= kMostPlainWeights ? "reference" : "portable",
                                          .threads = asked.threads,
                                          .qkv_order = asked.qkv_order});
  BlockTrainer trainer(reference.model(), problem);
  int64_t done = kSteps;
  for (Step& step : steps) {
    copy(step.lora_values, trainer.lora().values());
    const Tensor d_hidden = trainer.differentiate().d_hidden;
    step.adapter.distance = distance(step.adapter.values, trainer.lora().gradients());
    step.input.distance = distance(step.input.values, d_hidden);
    if (progress) progress(++done, 2 * kSteps);
  }
  return reference.describe_run();
}

/// Empty if nothing is wrong.
std::string find_failure(const std::vector<Step>& steps) {
  for (size_t index = 0; index < steps.size(); ++index) {
    for (const auto& [whose, gradient] : {std::pair{"adapter", steps[index].adapter}, {"input", steps[index].input}}) {
      const auto& [values, norm, apart] = gradient;
      const std::string subject = cat("in step ", index + 1, " the ", whose, "'s gradient is ");
      if (!std::isfinite(norm)) return subject + "not finite";
      if (norm == 0) return subject + "zero";
      if (!(apart <= kMostDistance)) return cat(subject, apart, " of its size away from the float32 reference");
    }
  }
  return {};
}

}  // namespace

ProbeReport probe_training(const io::Checkpoint& checkpoint, const LoadOptions& asked, const ProbeRequest& request,
                           const Progress& progress) {
  const TrainOutputs outputs(request.output);
  if (!request.output.empty()) outputs.require_fresh();
  ResidentDenoiser resident(checkpoint, for_training(asked));
  h3::Model& model = resident.model();
  const BlockProblem problem =
      make_problem(model.config(), request.block.value_or(first_block(model.reader())), request.seed);
  BlockTrainer trainer(model, problem);
  std::vector<Step> steps;
  while (std::ssize(steps) < kSteps) {
    steps.push_back(take_step(trainer));
    if (progress) progress(std::ssize(steps), 2 * kSteps);
  }
  const int64_t peak_bytes = resident.meter().bytes_in_use({}, bytes_held(model));
  const Inventory inventory = inventory_of(model.reader(), problem.block);
  const Json reference = compare_with_reference(checkpoint, asked, problem, inventory.parameters, steps, progress);
  const std::string failure = find_failure(steps);
  Json::Array step_reports;
  for (const Step& step : steps) step_reports.push_back(step.to_json());
  Json report = Json::Object{{"passed", failure.empty()},
                             {"failure", failure.empty() ? Json() : Json(failure)},
                             {"block", problem.block},
                             {"seed", request.seed},
                             {"rows", kRows},
                             {"rank", kRank},
                             {"steps", step_reports},
                             {"frozen_parameters", inventory.parameters},
                             {"trained_parameters", trainer.lora().values().size()},
                             {"peak_bytes", peak_bytes},
                             {"device", name_of(resident.ctx().device())},
                             {"run", resident.describe_run()},
                             {"reference", reference},
                             {"versions", runtime::versions(resident.ctx())},
                             {"model", resident.describe()},
                             {"key_mapping", inventory.key_mapping},
                             {"proves", kProves},
                             {"does_not_prove", kDoesNotProve}};
  if (request.output.empty()) return {failure.empty(), report};
  outputs.require_fresh();  // a run may have saved there meanwhile
  if (failure.empty()) report.set("files", outputs.write_lora(trainer.lora(), {{kProbeMark, "true"}}));
  io::write_text_file(outputs.report(), report.dump(2) + "\n");
  return {failure.empty(), report};
}

}  // namespace halfbyte::jobs
