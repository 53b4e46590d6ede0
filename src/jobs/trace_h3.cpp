// Cases of the family "h3". options.kind is "forward" for one model call, "sample" for a run from given noise, or
// "capture" for one block on given hidden rows.
#include "core/error.h"
#include "jobs/sample.h"
#include "jobs/trace.h"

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

}  // namespace

Trace trace_h3(const TraceCase& job, const Progress& progress) {
  const Json& kind = job.description.at("options").at("kind");
  require(kind.string() == "forward" || kind.string() == "sample" || kind.string() == "capture", kind.where(), " is '",
          kind.string(), "': expected one of forward, sample, capture");
  ResidentDenoiser resident(job.open_model(), job.choices);
  load_loras(job, resident);
  nn::Recorder recorder(job.order);
  const nn::Probe probe(recorder);
  Trace trace;
  if (kind.string() == "capture") {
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
