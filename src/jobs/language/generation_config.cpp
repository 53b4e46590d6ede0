#include "jobs/language/generation_config.h"

#include <algorithm>
#include <limits>
#include <set>

#include "core/error.h"
#include "models/settings.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kUsualTopK = 50;
/// transformers' default, which its older versions wrote into config.json.
constexpr int64_t kUsualMaxLength = 20;
constexpr float kBanned = -std::numeric_limits<float>::infinity();

/// What a caller may set although transformers' generation config has no such key, and how to give it instead.
constexpr std::pair<std::string_view, std::string_view> kOwnOptions[] = {
    {"drafts", "--drafts"},
    {"frequency_penalty", "generate's --frequency-penalty, or a request's frequency_penalty"},
    {"logit_bias", "the key sequence_bias, or a request's logit_bias"},
    {"logprobs", "generate's --logprobs, or a request's logprobs"},
    {"max_tokens", "the key max_new_tokens, or generate's --max-tokens"},
    {"presence_penalty", "generate's --presence-penalty, or a request's presence_penalty"},
    {"seed", "generate's --seed, or a request's seed"},
    {"stop", "the key stop_strings, or generate's --stop"}};

/// The caller's settings over the model's.
class Settings {
 public:
  Settings(const runtime::ResidentModel& model, const std::string& overrides)
      : overrides_(overrides.empty() ? Json(Json::Object{}) : Json::parse(overrides, "the generation config given")) {
    documents_ = {model.generation_config()};
    if (!documents_[0].is_null()) return;
    documents_ = {model.checkpoint().config(), model.checkpoint().config()["text_config"]};
    for (Json& document : documents_) {
      if (document["max_length"].integer_or(0) == kUsualMaxLength) document.erase("max_length");
    }
  }

  /// Null for transformers' default. A null among the caller's hides the model's.
  const Json& operator[](std::string_view key) {
    known_.emplace(key);
    if (const Json* given = models::find_setting({&overrides_}, key)) return *given;
    for (const Json& document : documents_) {
      if (!document[key].is_null()) return document[key];
    }
    return overrides_[key];
  }

  bool is_given(std::string_view key) const { return !overrides_[key].is_null(); }

  /// A model's file may hold other programs' keys, but the caller's would be mistakes.
  void refuse_unknown_overrides() const {
    for (const auto& [key, value] : overrides_.object()) {
      for (const auto& [option, instead] : kOwnOptions)
        require(key != option, value.where(), " is no key of generation_config.json; use ", instead);
      require(known_.contains(key), value.where(), " is no setting that halfbyte applies");
    }
  }

 private:
  Json overrides_;
  std::vector<Json> documents_;
  std::set<std::string, std::less<>> known_;
};

Json::Array list_of(const Json& one_or_list) {
  if (one_or_list.is_null()) return {};
  return one_or_list.is_array() ? one_or_list.array() : Json::Array{one_or_list};
}

/// Configs write -1 for no token.
std::vector<int32_t> read_ids(const Json& one_or_list) {
  std::vector<int32_t> ids;
  for (const Json& id : list_of(one_or_list)) {
    if (id.integer() >= 0 && id.integer() <= INT32_MAX) ids.push_back(static_cast<int32_t>(id.integer()));
  }
  return ids;
}

std::vector<int32_t> read_sequence(const Json& list) {
  std::vector<int32_t> ids = read_ids(list);
  require(!ids.empty() && ids.size() == list.array().size(), list.where(), " must be a list of token ids");
  return ids;
}

const Json::Array& pair_of(const Json& list) {
  require(list.array().size() == 2, list.where(), " must have two entries");
  return list.array();
}

int64_t read_count(const Json& value, int64_t usual) {
  return value.is_null() ? usual : models::size_setting(value, INT64_MAX, 0);
}

double read_share(const Json& value, double usual) {
  return value.is_null() ? usual : models::number_setting(&value, usual, 0, 1);
}

std::vector<runtime::SequenceBias> read_biases(Settings& config, const std::vector<int32_t>& stop_ids) {
  std::vector<runtime::SequenceBias> biases;
  for (const Json& entry : list_of(config["sequence_bias"])) {
    const double bias = pair_of(entry)[1].number();
    const runtime::SequenceBias sequence{read_sequence(pair_of(entry)[0]),
                                         bias < -1e30 ? kBanned : static_cast<float>(std::min(bias, 1e30))};
    std::erase_if(biases, [&](const runtime::SequenceBias& earlier) { return earlier.ids == sequence.ids; });
    biases.push_back(sequence);
  }
  for (const Json& entry : list_of(config["bad_words_ids"])) {
    const std::vector<int32_t> ids = read_sequence(entry);
    if (ids.size() > 1 || std::ranges::count(stop_ids, ids[0]) == 0) biases.push_back({ids, kBanned});
  }
  return biases;
}

runtime::LogitRules read_rules(Settings& config, const std::vector<int32_t>& stop_ids) {
  const int64_t min_length = read_count(config["min_length"], 0);
  runtime::LogitRules rules{.sequence_bias = read_biases(config, stop_ids),
                            .encoder_repetition_penalty = config["encoder_repetition_penalty"].number_or(1),
                            .no_repeat_ngram_size = config["no_repeat_ngram_size"].integer_or(0),
                            .encoder_no_repeat_ngram_size = config["encoder_no_repeat_ngram_size"].integer_or(0),
                            .min_length = config["min_new_tokens"].is_null() ? min_length : 0,
                            .min_new_tokens = read_count(config["min_new_tokens"], 0),
                            .forced_bos_token_id = read_ids(config["forced_bos_token_id"]),
                            .forced_eos_token_id = read_ids(config["forced_eos_token_id"]),
                            .suppress_tokens = read_ids(config["suppress_tokens"]),
                            .begin_suppress_tokens = read_ids(config["begin_suppress_tokens"])};
  if (const Json& decay = config["exponential_decay_length_penalty"]; !decay.is_null()) {
    rules.decay_start = read_count(pair_of(decay)[0], 0);
    rules.decay_factor = models::number_setting(&pair_of(decay)[1], 1, 0, 1e6);
  }
  return rules;
}

runtime::SamplerSettings read_sampling(Settings& config, const Sampling& choices) {
  const bool is_asked_for = choices.top_k || choices.top_p || choices.min_p || config.is_given("temperature");
  const bool samples = config["do_sample"].boolean_or(false) || (is_asked_for && !config.is_given("do_sample"));
  const double own_temperature = config["temperature"].number_or(1);
  const double temperature = choices.temperature.value_or(samples ? own_temperature : 0);
  const int64_t top_k = config["top_k"].integer_or(temperature > 0 ? kUsualTopK : 0);
  // Outside (0, 1) transformers leaves these three out.
  const auto cutoff = [&](std::string_view key, double none) {
    const double value = config[key].number_or(none);
    return value > 0 && value < 1 ? value : none;
  };
  return {.temperature = temperature,
          .top_k = choices.top_k.value_or(std::max<int64_t>(top_k, 0)),
          .top_p = choices.top_p.value_or(std::min(config["top_p"].number_or(1), 1.0)),
          .seed = choices.seed,
          .top_h = read_share(config["top_h"], 0),
          .min_p = choices.min_p.value_or(read_share(config["min_p"], 0)),
          .typical_p = cutoff("typical_p", 1),
          .epsilon_cutoff = cutoff("epsilon_cutoff", 0),
          .eta_cutoff = cutoff("eta_cutoff", 0)};
}

void refuse_other_searches(Settings& config, const runtime::SamplerSettings& sampling) {
  const auto refuse_if = [&](std::string_view key, bool is_on, std::string_view what) {
    require(!is_on, config[key].where(), " asks for ", what, ", which is not supported. To generate without it, set ",
            key, " to null: --generation-config ", key, "=null");
  };
  refuse_if("num_beams", config["num_beams"].integer_or(1) > 1, "beam search");
  refuse_if("num_return_sequences", config["num_return_sequences"].integer_or(1) > 1, "several answers to a prompt");
  refuse_if("guidance_scale", config["guidance_scale"].number_or(1) != 1, "classifier-free guidance");
  refuse_if("token_healing", config["token_healing"].boolean_or(false), "token healing");
  refuse_if("penalty_alpha",
            config["penalty_alpha"].number_or(0) > 0 && sampling.temperature == 0 &&
                config["top_k"].integer_or(kUsualTopK) > 1,
            "contrastive search");
  for (const auto& [key, what] : {std::pair{"constraints", "constrained beam search"},
                                  {"force_words_ids", "constrained beam search"},
                                  {"dola_layers", "DoLa decoding"},
                                  {"watermarking_config", "a watermark"}}) {
    refuse_if(key, !config[key].is_null(), what);
  }
}

}  // namespace

GenerateSettings generate_settings(const runtime::ResidentModel& model, const Sampling& choices,
                                   std::optional<int64_t> max_tokens, const std::string& overrides) {
  const io::Checkpoint& checkpoint = model.checkpoint();
  Settings config(model, overrides);
  GenerateSettings settings{.sampling = read_sampling(config, choices)};
  refuse_other_searches(config, settings.sampling);
  for (const Json* ids : {&checkpoint.config()["text_config"]["eos_token_id"], &checkpoint.config()["eos_token_id"],
                          &config["eos_token_id"]}) {
    if (!ids->is_null()) settings.stop_ids = read_ids(*ids);
  }
  settings.rules = read_rules(config, settings.stop_ids);
  settings.penalties = {choices.repetition_penalty.value_or(config["repetition_penalty"].number_or(1)),
                        choices.presence_penalty, choices.frequency_penalty};
  const int64_t max_length = read_count(config["max_length"], INT64_MAX);
  settings.max_tokens = max_tokens.value_or(read_count(config["max_new_tokens"], INT64_MAX));
  if (!max_tokens && config["max_new_tokens"].is_null()) settings.max_length = max_length;
  settings.max_seconds = config["max_time"].number_or(settings.max_seconds);
  for (const Json& text : list_of(config["stop_strings"])) {
    require(!text.string().empty(), text.where(), " is empty");
    settings.stop_strings.push_back(text.string());
  }
  config.refuse_unknown_overrides();
  return settings;
}

}  // namespace halfbyte::jobs
