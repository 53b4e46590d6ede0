#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "models/qwen/config.h"
#include "models/settings.h"
#include "nn/rope.h"

namespace halfbyte::models::qwen {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// The member `key` of `first`, or else `other_key` of `second`.
const Json& either(const Json& first, std::string_view key, const Json& second, std::string_view other_key) {
  return first[key].is_null() ? second[other_key] : first[key];
}

double positive(const Json& value) {
  require(value.number() > 0, value.where(), " is ", value.number(), ", but must be positive");
  return value.number();
}

double positive_or(const Json& value, double fallback) { return value.is_null() ? fallback : positive(value); }

// Pairs that turn less than `low_freq_factor` times over the trained length are slowed; those that turn more than
// `high_freq_factor` times are kept.
void apply_llama3(Rope& rope, const Json& parameters, double trained_length) {
  const double factor = positive(parameters.at("factor"));
  const double low = positive(parameters.at("low_freq_factor"));
  const double high = positive(parameters.at("high_freq_factor"));
  require(high >= low, parameters["high_freq_factor"].where(), " is ", high, ", below low_freq_factor, ", low);
  for (float& frequency : rope.frequencies) {
    const double turns = trained_length * frequency / kTurn;
    frequency = nn::slowed_frequency(frequency,
                                     turns >= high  ? 0
                                     : turns <= low ? 1
                                                    : (high - turns) / (high - low),
                                     factor);
  }
}

double yarn_amplitude(const Json& parameters, double factor) {
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); };
  const double above = parameters["mscale"].number_or(0);
  const double below = parameters["mscale_all_dim"].number_or(0);
  return positive_or(parameters["attention_factor"], above != 0 && below != 0 ? gain(above) / gain(below) : gain(1));
}

void apply_yarn(Rope& rope, const Json& parameters, double trained_length, double theta) {
  const double factor = positive_or(parameters["factor"], static_cast<double>(rope.max_positions) / trained_length);
  nn::slow_by_yarn(rope.frequencies, theta,
                   {factor, trained_length, positive_or(parameters["beta_fast"], 32),
                    positive_or(parameters["beta_slow"], 1), parameters["truncate"].boolean_or(true)});
  rope.amplitude = static_cast<float>(yarn_amplitude(parameters, factor));
  const double stretched = std::min<double>(trained_length * factor, INT32_MAX);
  rope.max_positions = std::max(rope.max_positions, static_cast<int64_t>(stretched));
}

}  // namespace

Rope read_rope(const Json& config, int64_t head_dim, int64_t max_positions, bool is_partial) {
  // Users add `rope_scaling` to configs of either spelling, and transformers then lets it win.
  const Json& scaling = config["rope_scaling"];
  const Json& parameters = scaling.is_null() || scaling.object().empty() ? config["rope_parameters"] : scaling;
  const double theta =
      number_setting(find_setting({&parameters, &config, &config["rope_parameters"]}, "rope_theta"), 10000, 2, 1e30);
  const Json* stated = find_setting({&parameters, &config, &config["rope_parameters"]}, "partial_rotary_factor");
  const bool is_stated = stated != nullptr && !stated->is_null();
  const double share = number_setting(is_stated ? stated : nullptr, is_partial ? 0.25 : 1, 0, 1);
  const std::string where = is_stated ? stated->where() : config.where() + ": partial_rotary_factor";
  const auto channels = static_cast<int64_t>(static_cast<double>(head_dim) * share);
  require(is_partial || share == 1, where, " is ", share, ", but this family turns whole heads");
  require(channels > 0 && channels % 2 == 0, where, " is ", share, ", which gives ", channels, " of a head's ",
          head_dim, " channels; RoPE needs whole pairs");

  Rope rope{nn::rope_frequencies(theta, channels), 1, max_positions};
  const Json& kind = either(parameters, "rope_type", parameters, "type");
  if (kind.string_or("default") == "default") return rope;
  constexpr std::string_view kTrainedLength = "original_max_position_embeddings";
  const double trained_length =
      positive_or(either(config, kTrainedLength, parameters, kTrainedLength), static_cast<double>(max_positions));
  if (kind.string() == "llama3") {
    apply_llama3(rope, parameters, trained_length);
  } else if (kind.string() == "yarn") {
    apply_yarn(rope, parameters, trained_length, theta);
  } else {
    fail(kind.where(), " is '", kind.string(), "', but the kinds of RoPE that can run are default, llama3 and yarn");
  }
  return rope;
}

}  // namespace halfbyte::models::qwen
