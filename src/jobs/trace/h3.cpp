// Cases of the family "h3". options.kind is "forward" for one model call, "sample" for a run from given noise,
// "capture" for one block on given hidden rows, or "train_block" for steps of training on one.
#include <set>

#include "core/error.h"
#include "jobs/sample/sample.h"
#include "jobs/trace/trace.h"
#include "jobs/train/block_trainer.h"

namespace halfbyte::jobs {
namespace {

const Json::Array& list_or_none(const Json& list) {
  static const Json::Array kNone;
  return list.is_null() ? kNone : list.array();
}

void load_loras(const TraceCase& job, ResidentDenoiser& resident) {
  for (const Json& lora : list_or_none(job.options()["loras"])) {
    h3::AdapterOptions options;
    if (!lora["alpha"].is_null()) options.alpha = lora["alpha"].number();
    if (!lora["qkv_order"].is_null()) options.qkv_order = h3::parse_qkv_order(lora["qkv_order"].string());
    const std::string grid = lora["time_grid"].string_or(job.options()["time_grid"].string_or(""));
    if (!grid.empty()) options.time_grid = job.path(grid);
    resident.load_lora(cat(resident.loras().size()), job.path(lora.at("file").string()), lora["strength"].number_or(1),
                       options);
  }
}

SampleJob read_job(const TraceCase& job, const h3::Config& config) {
  const Json& options = job.options();
  const io::SafetensorsFile inputs = job.open_inputs();
  const auto optional = [&](const std::string& name) {
    return inputs.find(name) != nullptr ? inputs.tensor(name) : Tensor();
  };
  std::vector<h3::Condition> conditions;
  for (const Json& kind : list_or_none(options["conditions"])) {
    const std::string prefix = cat("cond.", conditions.size(), ".");
    conditions.push_back(
        {h3::parse_condition_kind(kind.string()), {optional(prefix + "video"), optional(prefix + "audio")}});
  }
  const h3::Latents noise{host_floats(job.input("video"), "video"), host_floats(job.input("audio"), "audio")};
  h3::check_latents(noise, config, inputs.path());
  const h3::Prompt prompt = make_prompt(job.input("text"), optional("text_tags"), conditions, config);
  const h3::Shifts usual;
  const h3::Shifts shifts{options["shift_video"].number_or(usual.video), options["shift_audio"].number_or(usual.audio)};
  if (options["kind"].string() == "forward") {
    return {prompt, noise, h3::Sampler::euler, shifts, {h3::sigmas_at(options.at("sigma").number(), shifts), {0, 0}}};
  }
  const h3::Sampler sampler = h3::parse_sampler(options.at("sampler").string());
  const Json& named = options["schedule"];
  const h3::Schedule schedule = named.is_null() ? h3::usual_schedule(sampler) : h3::parse_schedule(named.string());
  return {prompt, noise, sampler, shifts, h3::make_schedule(schedule, options.at("steps").integer(), shifts)};
}

h3::Latents forward(ResidentDenoiser& resident, const SampleJob& job, const nn::Probe& probe, const h3::Poll& poll) {
  const h3::LatentSize size = h3::size_of(job.noise);
  apply_plan(resident.model(), plan_job(resident, job), poll);
  h3::Denoiser denoiser(resident.model(), job.prompt, size, {job.levels[0]}, poll);
  return h3::from_rows(denoiser.velocity(h3::to_rows(job.noise), 0, probe), size);
}

BlockProblem read_block_problem(const TraceCase& job) {
  const Json& options = job.options();
  const auto floats = [&](const std::string& name) { return host_floats(job.input(name), name); };
  BlockProblem problem{options["block"].integer_or(0), floats("hidden"), floats("temb"), floats("adaln_rows"),
                       floats("position_ids")};
  for (const Json& target : options.at("targets").array())
    problem.pairs.push_back({target.string(), floats(target.string() + ".a"), floats(target.string() + ".b")});
  problem.scale = options.at("scale").number();
  nn::AdamWSettings& adam = problem.optimizer;
  adam.learning_rate = options.at("lr").number();
  adam.eps = options["eps"].number_or(adam.eps);
  if (const Json& betas = options["betas"]; !betas.is_null()) {
    require(betas.array().size() == 2, betas.where(), " must be two numbers");
    adam.beta1 = betas.array()[0].number();
    adam.beta2 = betas.array()[1].number();
  }
  return problem;
}

std::map<std::string, Tensor> train_block(const TraceCase& job, h3::Model& model, const Progress& progress) {
  const BlockProblem problem = read_block_problem(job);
  BlockTrainer trainer(model, problem);
  const h3::TrainedLora& lora = trainer.lora();
  std::map<std::string, Tensor> stages;
  const auto add_factors = [&](const std::string& prefix, const Tensor& all) {
    for (size_t index = 0; index < problem.pairs.size(); ++index) {
      stages[cat(prefix, problem.pairs[index].target, ".a")] = lora.factors(all, index).down.clone();
      stages[cat(prefix, problem.pairs[index].target, ".b")] = lora.factors(all, index).up.clone();
    }
  };
  constexpr int64_t kMostSteps = 1000;  // each one's stages stay in memory
  const int64_t steps = job.options().at("steps").integer();
  require(steps >= 1 && steps <= kMostSteps, job.options()["steps"].where(), " is ", steps, ", but must be 1 to ",
          kMostSteps);
  for (int64_t step = 0; step < steps; ++step) {
    const std::string prefix = cat("step.", step, ".");
    const BlockTrainer::Result result = trainer.differentiate();
    stages[prefix + "out"] = result.out;
    stages[prefix + "loss"] = Tensor::from(std::vector{static_cast<float>(result.loss)});
    stages[prefix + "grad.hidden"] = result.d_hidden;
    add_factors(prefix + "grad.", lora.gradients());
    trainer.update();
    add_factors(prefix, lora.values());
    if (progress) progress(step + 1, steps);
  }
  return stages;
}

}  // namespace

Trace trace_h3(const TraceCase& job, const Progress& progress) {
  const Json& kind = job.description.at("options").at("kind");
  require(std::set<std::string>{"forward", "sample", "capture", "train_block"}.contains(kind.string()), kind.where(),
          " is '", kind.string(), "': expected one of forward, sample, capture, train_block");
  ResidentDenoiser resident(job.open_model(), job.choices);
  load_loras(job, resident);
  nn::Recorder recorder(job.order);
  const nn::Probe probe(recorder);
  Trace trace;
  if (kind.string() == "train_block") {
    trace.stages = train_block(job, resident.model(), progress);
  } else if (kind.string() == "capture") {
    const BlockCall block(resident, job.options()["block"].integer_or(0), job.input("position_ids"),
                          job.input("timesteps"), job.input("segments"));
    block(host_floats(job.input("hidden"), "hidden"), probe);
  } else if (const SampleJob run = read_job(job, resident.model().config()); kind.string() == "forward") {
    const h3::Latents velocity = forward(resident, run, probe, [&] { progress ? progress(0, 1) : void(); });
    trace.stages = {{"velocity.video", velocity.video}, {"velocity.audio", velocity.audio}};
  } else {
    const h3::Latents latents = sample(resident, run, plan_job(resident, run), progress, probe).latents;
    trace.stages = {{"video", latents.video}, {"audio", latents.audio}};
  }
  for (const std::string& stage : job.order) trace.stages.try_emplace(stage, recorder.result(stage));
  trace.run = resident.describe_run();
  return trace;
}

}  // namespace halfbyte::jobs
