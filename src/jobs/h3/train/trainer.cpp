#include "jobs/h3/train/trainer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "jobs/h3/train/outputs.h"
#include "jobs/h3/train/state.h"
#include "nn/loss.h"
#include "runtime/measure.h"

namespace halfbyte::jobs {
namespace {

/// AdaLN's layers are read once for this many draws.
constexpr int64_t kWindowDraws = 16;
constexpr int64_t kFewestValidationDraws = 8;
/// With fewer rows, attending again adds under a twentieth to a step, and keeping the results would add gigabytes.
constexpr int64_t kFewestRowsToKeepAttention = 8192;
/// The refiner's weights are read once for this many rows of text.
constexpr int64_t kRefinedRows = 4096;
/// Refined captions are kept up to this size. A larger data set has them refined for each window of draws.
constexpr int64_t kMostRefinedBytes = 1'000'000'000;
constexpr std::string_view kMemoryAdvice =
    "Stream more blocks with --max-memory, or start a run with lower --width, --height, --frames or --rank";

std::string digest_of(std::string_view bytes) { return cat(Random(0).fork(bytes).bits(0)); }

h3::Latents in_f32(const h3::Latents& latents) { return {latents.video.to(DType::f32), latents.audio.to(DType::f32)}; }

/// Checks every example.
DataSurvey survey_of(const std::vector<Example>& examples, const h3::Model& model, const models::Poll& poll) {
  model.reader().require_whole();
  DataSurvey survey;
  std::string shapes;
  for (const Example& example : examples) {
    const auto [latents, has_sound, text] = example.load();
    h3::check_latents(in_f32(latents), model.config(), example.name);
    try {
      h3::check_prompt({text, std::vector(text.rows(), h3::Tag::text)}, model.config());
    } catch (const Error& error) {
      fail(example.name, ": ", error.what());
    }
    survey.most_rows = std::max(survey.most_rows, h3::packed_rows(text.rows(), {}, h3::size_of(latents)));
    survey.most_text_rows = std::max(survey.most_text_rows, text.rows());
    survey.all_text_rows += text.rows();
    survey.silent += has_sound ? 0 : 1;
    if (!example.is_held_out)
      shapes += cat(example.name, latents.video.shape(), int{has_sound}, " ", text.rows(), "\n");
    if (poll) poll();
  }
  survey.digest = digest_of(shapes);
  return survey;
}

std::vector<size_t> indices_of(const std::vector<Example>& examples, bool held_out) {
  std::vector<size_t> indices;
  for (size_t index = 0; index < examples.size(); ++index) {
    if (examples[index].is_held_out == held_out) indices.push_back(index);
  }
  require(held_out || !indices.empty(), "there is nothing to train on");
  return indices;
}

/// Keeps attention's results where that pays and fits, and loads the model.
MemoryPlan place_model(ResidentDenoiser& resident, const DataSurvey& data, int64_t rank, bool& keeps_attention,
                       const models::Poll& poll) {
  Workload workload{.rows = data.most_rows,
                    .text_rows = data.most_text_rows + std::min(data.all_text_rows, kRefinedRows),
                    .refines_text = true,
                    .steps = kWindowDraws};
  const auto plan_with = [&](bool keeps) {
    keeps_attention = keeps;
    workload.training = {rank, keeps};
    return plan_memory(resident.model(), workload, resident.max_memory());
  };
  MemoryPlan plan = plan_with(false);
  try {
    if (workload.rows >= kFewestRowsToKeepAttention) plan = plan_with(true);
  } catch (const Error&) {
    keeps_attention = false;
  }
  apply_plan(resident.model(), plan, poll);
  return plan;
}

h3::Prompt refined_prompt(const Tensor& text) {
  return {.text = text, .text_tags = std::vector(text.rows(), h3::Tag::text), .is_text_refined = true};
}

}  // namespace

Trainer::Trainer(ResidentDenoiser& resident, const Json& settings, std::vector<Example> examples,
                 const Tensor& blank_text, Ranks ranks, const models::Poll& poll) try
    : resident_(resident),
      model_(resident.model()),
      complete_settings_(settings),
      settings_(settings),
      ranks_(std::move(ranks)),
      examples_(std::move(examples)),
      survey_(survey_of(examples_, model_, poll)),
      trained_(indices_of(examples_, /*held_out=*/false)),
      validated_(indices_of(examples_, /*held_out=*/trained_.size() < examples_.size())),
      plan_(place_model(resident, survey_, settings_.rank, keeps_attention_, poll)),
      lora_(model_, h3::whole_layers(model_.reader(), 0, model_.config().blocks), settings_.rank, settings_.alpha),
      optimizer_(lora_.split(lora_.values()), settings_.optimizer, &model_.context().threads()) {
  h3::check_prompt(refined_prompt(blank_text), model_.config());
  blank_text_ = model_.context().download(h3::refine_texts(model_, {blank_text}, poll)[0]);
  initialise_lora();
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), kMemoryAdvice);
}

// The LoRA does not reach the token refiner, so its results hold for the whole run.
void Trainer::refine(std::span<const Draw> draws, const models::Poll& poll) {
  std::set<size_t> needed;
  for (const Draw& draw : draws) needed.insert(draw.example);
  for (auto kept = refined_.begin(); kept != refined_.end() && refined_bytes_ > kMostRefinedBytes;) {
    if (needed.contains(kept->first)) {
      ++kept;
      continue;
    }
    refined_bytes_ -= kept->second.bytes();
    kept = refined_.erase(kept);
  }
  std::erase_if(needed, [&](size_t example) { return refined_.contains(example); });
  for (auto next = needed.begin(); next != needed.end();) {
    auto place = next;
    std::vector<Tensor> texts;
    for (int64_t rows = 0; rows < kRefinedRows && next != needed.end(); rows += texts.back().rows())
      texts.push_back(examples_[*next++].load().text);
    for (const Tensor& text : h3::refine_texts(model_, texts, poll)) {
      refined_.emplace(*place++, model_.context().download(text));
      refined_bytes_ += text.bytes();
    }
  }
}

// As PEFT does: A is uniform within one over the root of its inputs, and B is zero.
void Trainer::initialise_lora() {
  model_.context().threads().run(std::ssize(lora_.targets()), [&](int64_t target, int /*worker*/) {
    const Tensor down = lora_.factors(lora_.values(), target).down;
    const Random random = Random(settings_.seed).fork(lora_.targets()[target].module());
    const double bound = 1 / std::sqrt(static_cast<double>(down.cols()));
    for (int64_t i = 0, size = down.size(); i < size; ++i)
      down.data<float>()[i] = static_cast<float>((2 * random.uniform(i) - 1) * bound);
  });
  lora_.send_values();
}

Json Trainer::describe() const {
  // The meter asks a GPU's driver, but on the CPU it counts only what the model holds.
  const bool is_gpu = model_.context().device().is_gpu();
  return Json::Object{
      {"plan", plan_.to_json()},
      {"keeps_attention", keeps_attention_},
      {"trained_parameters", lora_.values().size()},
      {"batch", batch()},
      {"peak_bytes", resident_.meter().bytes_in_use(plan_, bytes_held(model_)) + (is_gpu ? 0 : plan_.adapter_bytes)},
      {"run", resident_.describe_run()}};
}

void Trainer::step_aside(const std::function<void()>& work, const models::Poll& poll) {
  resident_.release(/*keeps_weights=*/false);
  work();
  apply_plan(model_, plan_, poll);
  lora_.attach();
}

Draw Trainer::draw(int64_t number) {
  const Random run(settings_.seed);
  if (const int64_t epoch = number / std::ssize(trained_); epoch != epoch_) {
    const Random shuffle = run.fork(cat("epoch ", epoch));
    order_ = trained_;
    std::ranges::stable_sort(order_, {}, [&](size_t example) { return shuffle.bits(example); });
    epoch_ = epoch;
  }
  return {order_[number % std::ssize(order_)], run.fork("levels").uniform(number), run.fork(cat("noise ", number))};
}

NoisedClip Trainer::noised(const Draw& draw) const {
  return add_noise(in_f32(examples_[draw.example].load().latents), models::shifted(draw.level, settings_.shifts),
                   draw.noise);
}

h3::AdalnCache Trainer::tables_for(const std::vector<Draw>& draws, const models::Poll& poll) const {
  std::set<float> timesteps;
  for (const Draw& draw : draws) {
    for (const h3::Role role : {h3::Role::video, h3::Role::audio})
      timesteps.insert(h3::timestep_of(role, models::shifted(draw.level, settings_.shifts)));
  }
  return {model_, {timesteps.begin(), timesteps.end()}, poll};
}

Trainer::Outcome Trainer::run(const Draw& draw, const h3::AdalnCache& tables, std::optional<double> share,
                              const models::Poll& poll) {
  const Encoded example = examples_[draw.example].load();
  const auto denoiser_for = [&](const Tensor& text) {
    return h3::Denoiser(model_, h3::pack(refined_prompt(text), h3::size_of(example.latents)),
                        {.poll = poll, .adaln = tables});
  };
  const models::Sigmas sigmas = models::shifted(draw.level, settings_.shifts);
  const NoisedClip clip = noised(draw);
  const auto velocity_for = [&](const Tensor& text) {
    const models::LatentRows rows = denoiser_for(text).velocity(clip.noisy, {sigmas}, {});
    return models::LatentRows{model_.context().download(rows.video), model_.context().download(rows.audio)};
  };
  const bool is_guided = settings_.guidance != 1 && draw.level >= settings_.guidance_from;
  const models::LatentRows target =
      is_guided ? guided_target(clip.velocity, velocity_for(blank_text_), settings_.guidance) : clip.velocity;
  const double audio_weight = example.has_sound ? settings_.audio_weight : 0;
  if (!share) return {flow_loss(velocity_for(refined_.at(draw.example)), target, audio_weight, 0)};
  h3::Denoiser denoiser = denoiser_for(refined_.at(draw.example));
  const h3::Denoiser::Pass pass = denoiser.forward_keeping(clip.noisy, sigmas, keeps_attention_);
  const FlowLoss loss = flow_loss(pass.velocity, target, audio_weight, *share);
  return {loss, denoiser.backward(pass, loss.gradient, lora_.sums())};
}

Trainer::Outcome Trainer::differentiate(int64_t number, double share, const models::Poll& poll) {
  // Windows start at fixed numbers, so that a draw's tables have the same bits wherever the run began.
  const int64_t window = number / kWindowDraws;
  const Draw wanted = draw(number);
  if (window != window_ || !refined_.contains(wanted.example)) {
    std::vector<Draw> draws;
    for (int64_t i = 0; i < kWindowDraws; ++i) draws.push_back(draw(window * kWindowDraws + i));
    window_ = -1;
    tables_ = {};
    refine(draws, poll);
    tables_ = tables_for(draws, poll);
    window_ = window;
  }
  return run(wanted, tables_, share, poll);
}

void Trainer::add_up(const Tensor& values) const {
  if (ranks_.count > 1) ranks_.add_up(values);
}

Json Trainer::step(const models::Poll& poll) try {
  enum Measure : uint8_t { kVideo, kAudio, kInputNorm, kMeasures };
  const runtime::Stopwatch stopwatch;
  const int64_t first = steps_done() * batch();
  const auto clips_at_once = static_cast<double>(batch());
  const Tensor measures = Tensor::zeros({batch(), kMeasures}, DType::f32);
  for (int64_t own = ranks_.rank; own < batch(); own += ranks_.count) {
    const auto [loss, d_noisy] = differentiate(first + own, 1 / clips_at_once, poll);
    const double norm = std::hypot(nn::euclidean_norm(d_noisy.video), nn::euclidean_norm(d_noisy.audio));
    measures.row<float>(own)[kVideo] = static_cast<float>(loss.video);
    measures.row<float>(own)[kAudio] = static_cast<float>(loss.audio);
    measures.row<float>(own)[kInputNorm] = static_cast<float>(norm * clips_at_once);
  }
  lora_.collect_gradients();
  add_up(lora_.gradients());
  add_up(measures.reshape({measures.size()}));

  const double learning_rate = nn::learning_rate_at(settings_.optimizer, steps_done());
  const double norm = optimizer_.step(lora_.split(lora_.gradients()), &model_.context().threads());
  Json::Array clips;
  std::array<double, kMeasures> means{};
  for (int64_t index = 0; index < batch(); ++index) {
    clips.emplace_back(examples_[draw(first + index).example].name);
    for (size_t measure = 0; measure < means.size(); ++measure)
      means[measure] += measures.row<float>(index)[measure] / clips_at_once;
  }
  has_diverged_ = !std::isfinite(norm);
  require(!has_diverged_, "the gradient of step ", steps_done() + 1, ", on ", Json(clips).dump(),
          ", is not finite. The last checkpoint is intact; a new run with a lower --learning-rate may help");
  lora_.send_values();
  return Json::Object{{"step", steps_done()},
                      {"loss", means[kVideo] + means[kAudio]},
                      {"video_loss", means[kVideo]},
                      {"audio_loss", means[kAudio]},
                      {"adapter_grad_norm", norm},
                      {"input_grad_norm", means[kInputNorm]},
                      {"learning_rate", learning_rate},
                      {"seconds", stopwatch.seconds()},
                      {"clips", clips}};
} catch (const OutOfMemory& shortage) {
  shortage.advise(model_.context().arena(), kMemoryAdvice);
}

double Trainer::validate(const models::Poll& poll) try {
  const bool has_held_out = trained_.size() < examples_.size();
  const int64_t count = std::max(kFewestValidationDraws, has_held_out ? std::ssize(validated_) : 0);
  std::vector<Draw> draws;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t stratum = index % kFewestValidationDraws;
    const int64_t place = count < std::ssize(validated_) ? index * std::ssize(validated_) / count : index;
    draws.push_back({validated_[place % std::ssize(validated_)],
                     (static_cast<double>(stratum) + 0.5) / kFewestValidationDraws,
                     Random(0).fork(cat("validation ", index))});
  }
  const h3::AdalnCache tables = tables_for(draws, poll);
  const Tensor losses = Tensor::zeros({count}, DType::f32);
  for (int64_t own = ranks_.rank; own < count; own += ranks_.count) {
    if (!refined_.contains(draws[own].example))
      refine(std::span(draws).subspan(own, std::min(kWindowDraws, count - own)), poll);
    const FlowLoss loss = run(draws[own], tables, std::nullopt, poll).loss;
    losses.data<float>()[own] = static_cast<float>(loss.video + loss.audio);
  }
  add_up(losses);
  double total = 0;
  for (const float loss : losses.floats()) total += loss;
  return total / static_cast<double>(count);
} catch (const OutOfMemory& shortage) {
  shortage.advise(model_.context().arena(), kMemoryAdvice);
}

Json Trainer::origin() const {
  std::string gains;
  for (const char* name : {"blocks.0.norm1", "final_layer.norm"}) {
    const Tensor gain = model_.reader().gain(name);
    gains.append(gain.data<char>(), static_cast<size_t>(gain.bytes()));
  }
  return Json::Object{{"model", digest_of(gains)}, {"data", survey_.digest}, {"batch", batch()}};
}

Json Trainer::save(const std::string& folder, const Json& inputs) const {
  const TrainOutputs outputs(folder);
  save_train_state(outputs.state(), {steps_done(), complete_settings_, origin(), inputs}, lora_, optimizer_);
  return outputs.write_lora(lora_, {{kStepsMark, cat(steps_done())}});
}

void Trainer::resume(const std::string& folder) {
  const std::string path = TrainOutputs(folder).state();
  const TrainState state = read_train_state(path);
  const Json& saved = state.origin;
  if (state.inputs.is_null()) {
    const Json present = origin();
    require(saved.at("model").string() == present["model"].string(), path, " was trained on another denoiser than ",
            model_.reader().checkpoint().path());
    require(saved.at("data").string() == present["data"].string(), path,
            " was trained on other data: a clip or a caption has been added, removed or changed");
  }
  require(saved.at("batch").integer() == batch(), path, " was trained on ", saved["batch"].integer(),
          " clip(s) a step, but --accumulate ", settings_.accumulate, " on ", ranks_.count, " process(es) makes ",
          batch());
  load_train_tensors(path, lora_, optimizer_);
  lora_.send_values();
}

}  // namespace halfbyte::jobs
