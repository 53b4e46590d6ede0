// Cases of the family "h3". options.kind is "forward" for one model call, "sample" for a run from given noise,
// "capture" for one block on given hidden rows, or "train_block" for steps of training on one.
#include <set>

#include "core/error.h"
#include "jobs/h3/sample/sample.h"
#include "jobs/h3/trace/cases.h"
#include "jobs/h3/train/block_trainer.h"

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

SampleJob read_job(const TraceCase& job, ResidentDenoiser& resident) {
  const h3::Config& config = resident.model().config();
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
  const int64_t rows = h3::packed_rows(prompt.text.rows(), prompt.conditions, h3::size_of(noise));
  SampleRequest request = read_sample_options(options);
  if (options["kind"].string() == "forward") request.sigmas = {1};
  return {prompt, noise, resolve_sampling(resident, request, rows)};
}

/// A bank of heads is blended for a step from `sigma` to `next_sigma`.
h3::Latents forward(ResidentDenoiser& resident, const SampleJob& job, const Json& options, const nn::Probe& probe,
                    const h3::Poll& poll) {
  const runtime::Shifts& shifts = job.sampling.shifts;
  const Json& next = resident.model().bank_heads() > 0 ? options.at("next_sigma") : options["next_sigma"];
  const models::DiffusionCall call{runtime::sigmas_at(options.at("sigma").number(), shifts),
                                   runtime::sigmas_at(next.number_or(0), shifts), shifts};
  h3::Denoiser denoiser = make_denoiser(resident, job, plan_job(resident, job), poll);
  const h3::LatentRows velocity = denoiser.velocity(h3::to_rows(job.noise), call, probe);
  return h3::from_rows({resident.ctx().download(velocity.video), resident.ctx().download(velocity.audio)},
                       h3::size_of(job.noise));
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

SampleRequest read_sample_options(const Json& options) {
  SampleRequest request{.preset = options["preset"].string_or("")};
  if (!options["steps"].is_null()) request.steps = options["steps"].integer();
  if (!options["sampler"].is_null()) request.sampler = runtime::parse_sampler(options["sampler"].string());
  if (const Json& schedule = options["schedule"]; schedule.is_array()) {
    std::vector<double>& levels = request.sigmas.emplace();
    for (const Json& thousandths : schedule.array()) levels.push_back(thousandths.number() / 1000);
  } else if (!schedule.is_null()) {
    request.schedule = runtime::parse_schedule(schedule.string());
  }
  for (const auto& [key, value] : {std::pair{"shift_video", &request.shift_video},
                                   {"shift_audio", &request.shift_audio},
                                   {"vsa_sparsity", &request.vsa_sparsity}}) {
    if (!options[key].is_null()) *value = options[key].number();
  }
  if (const Json& sol = options["sol"]; !sol.is_null()) {
    request.sparse = SparseMethod::sol;
    if (!sol["tau"].is_null()) request.sol_tau = sol["tau"].number();
    if (!sol["dense_steps"].is_null()) request.sol.dense_steps = sol["dense_steps"].integer();
    request.sol.dense_blocks = sol["dense_blocks"].integer_or(request.sol.dense_blocks);
    request.sol.min_rows = sol["min_rows"].integer_or(request.sol.min_rows);
  }
  if (const Json& cache = options["cache"]; !cache.is_null()) {
    request.step_cache = cache["threshold"].number_or(request.cache.threshold);
    request.cache.warmup = cache["warmup"].integer_or(request.cache.warmup);
    request.cache.limit = cache["limit"].integer_or(request.cache.limit);
  }
  return request;
}

Trace trace_h3(const TraceCase& job, const Progress& progress) {
  const Json& kind = job.description.at("options").at("kind");
  require(std::set<std::string>{"forward", "sample", "capture", "train_block"}.contains(kind.string()), kind.where(),
          " is '", kind.string(), "': expected one of forward, sample, capture, train_block");
  ResidentDenoiser resident(job.open_model(), job.choices);
  load_loras(job, resident);
  nn::Recorder recorder(job.order);
  const nn::Probe probe(recorder);
  Trace trace;
  SparseMethod sparse = SparseMethod::none;
  if (kind.string() == "train_block") {
    trace.stages = train_block(job, resident.model(), progress);
  } else if (kind.string() == "capture") {
    const BlockCall block(resident, job.options()["block"].integer_or(0), job.input("position_ids"),
                          job.input("timesteps"), job.input("segments"));
    block(host_floats(job.input("hidden"), "hidden"), probe);
  } else if (const SampleJob run = read_job(job, resident); kind.string() == "forward") {
    const h3::Latents velocity =
        forward(resident, run, job.options(), probe, [&] { progress ? progress(0, 1) : void(); });
    sparse = run.sampling.sparse.method;
    trace.stages = {{"velocity.video", velocity.video}, {"velocity.audio", velocity.audio}};
  } else {
    const h3::Latents latents = sample(resident, run, plan_job(resident, run), progress, probe).latents;
    sparse = run.sampling.sparse.method;
    trace.stages = {{"video", latents.video}, {"audio", latents.audio}};
  }
  for (const std::string& stage : job.order) trace.stages.try_emplace(stage, recorder.result(stage));
  trace.run = resident.describe_run();
  trace.run.set("sparse", h3::sparse_name(sparse));
  return trace;
}

}  // namespace halfbyte::jobs
