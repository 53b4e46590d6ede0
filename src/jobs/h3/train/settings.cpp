#include "jobs/h3/train/settings.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "models/h3/latents.h"

namespace halfbyte::jobs {
namespace {

enum class Kind : uint8_t { number, count, free_count };

struct Setting {
  std::string_view name;
  Kind kind;  ///< a `free_count` may change when a run is resumed
  double usual;
  double least;
  double most;
};

using enum Kind;

// `accumulate` is free because the trainer checks its product with the number of processes.
constexpr std::array kSettings{
    Setting{"steps", free_count, 1000, 1, 1e9},
    Setting{"rank", count, 16, 1, 1024},
    Setting{"alpha", number, 16, 1e-6, 1e6},
    Setting{"learning_rate", number, 1e-4, 1e-12, 10},
    Setting{"warmup_steps", count, 10, 0, 1e9},
    Setting{"weight_decay", number, 0.01, 0, 100},
    Setting{"max_grad_norm", number, 1, 0, 1e12},
    Setting{"accumulate", free_count, 1, 1, 65536},
    Setting{"guidance", number, 4, 1, 100},
    Setting{"guidance_from", number, 0.15, 0, 1},
    Setting{"audio_weight", number, 1, 0, 1000},
    Setting{"shift_video", number, 12, 1e-3, 1e3},
    Setting{"shift_audio", number, 3, 1e-3, 1e3},
    Setting{"seed", count, 0, 0, 9e15},
    Setting{"width", count, 512, 32, 65536},
    Setting{"height", count, 512, 32, 65536},
    Setting{"frames", count, 39, 1, 1e6},
    Setting{"save_every", free_count, 100, 1, 1e9},
    Setting{"validate_every", free_count, 100, 0, 1e9},
};

std::string flag_of(const Setting& setting) {
  std::string flag = cat("--", setting.name);
  std::replace(flag.begin(), flag.end(), '_', '-');
  return flag;
}

}  // namespace

LoadOptions for_training(LoadOptions asked) {
  if (asked.precision.empty() && asked.recipe.empty()) asked.precision = "w4a16";
  return asked;
}

Json complete_settings(const Json& given, const Json& saved) {
  Json complete;
  for (const Setting& setting : kSettings) {
    const double usual = setting.name == "alpha" ? complete["rank"].number() : setting.usual;
    const double before = saved[setting.name].number_or(usual);
    const double value = given[setting.name].number_or(before);
    const bool is_whole = setting.kind != number;
    require(value >= setting.least && value <= setting.most && (!is_whole || value == std::floor(value)),
            flag_of(setting), " must be from ", setting.least, " to ", setting.most, ", not ", value);
    require(saved.is_null() || value == before || setting.kind == free_count, "the run was started with ",
            flag_of(setting), " ", before, ", so it cannot be resumed with ", value);
    complete.set(setting.name, is_whole ? Json(static_cast<int64_t>(value)) : Json(value));
  }
  models::h3::latent_size(complete["width"].integer(), complete["height"].integer(), complete["frames"].integer());
  return complete;
}

TrainSettings::TrainSettings(const Json& complete)
    : rank(complete.at("rank").integer()),
      alpha(complete.at("alpha").number()),
      accumulate(complete.at("accumulate").integer()),
      seed(static_cast<uint64_t>(complete.at("seed").integer())),
      guidance(complete.at("guidance").number()),
      guidance_from(complete.at("guidance_from").number()),
      audio_weight(complete.at("audio_weight").number()),
      shifts{complete.at("shift_video").number(), complete.at("shift_audio").number()},
      optimizer{.learning_rate = complete.at("learning_rate").number(),
                .weight_decay = complete.at("weight_decay").number(),
                .max_gradient_norm = complete.at("max_grad_norm").number(),
                .warmup_steps = complete.at("warmup_steps").integer()} {}

}  // namespace halfbyte::jobs
