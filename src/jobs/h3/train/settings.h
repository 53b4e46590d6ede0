#pragma once

#include "core/json.h"
#include "models/h3/schedule.h"
#include "nn/adamw.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

/// `asked`, with activations left unquantised unless it names a precision or a recipe.
LoadOptions for_training(LoadOptions asked);

/// Checks `given`, an object of the `train` command's flags under their own names, and fills in the rest: from `saved`
/// when a run is resumed, and otherwise with the defaults. Throws if `given` contradicts `saved` in anything that
/// would change the result of a step.
Json complete_settings(const Json& given, const Json& saved = {});

/// What a step reads of complete settings.
struct TrainSettings {
  explicit TrainSettings(const Json& complete);

  int64_t rank;
  double alpha;
  int64_t accumulate;
  uint64_t seed;
  double guidance;
  double guidance_from;
  double audio_weight;
  models::Shifts shifts;
  nn::AdamWSettings optimizer;
};

}  // namespace halfbyte::jobs
