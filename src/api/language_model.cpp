#include "halfbyte/language_model.h"

#include <mutex>

#include "core/error.h"
#include "jobs/language/generate.h"

namespace halfbyte {

struct LanguageModel::State {
  State(const std::string& path, const LoadOptions& options)
      : resident(runtime::open_checkpoint(path, options), options) {}

  template <class Asked>
  jobs::GenerateSettings settings(const Asked& asked) const {
    const auto max_tokens = asked.max_tokens == INT64_MAX ? std::nullopt : std::optional(asked.max_tokens);
    jobs::GenerateSettings complete =
        jobs::generate_settings(resident, asked.sampling, max_tokens, asked.generation_config);
    require(complete.stop_strings.empty(), "stop_strings in the generation config of ", resident.checkpoint().path(),
            " need a tokenizer, which the library lacks. Watch for them in on_token, and set "
            "generation_config to {\"stop_strings\": null}");
    return complete;
  }

  runtime::ResidentModel resident;
  std::recursive_mutex turn;  ///< a callback may call the model
};

LanguageModel::LanguageModel(const std::string& path, const LoadOptions& options)
    : state_(std::make_unique<State>(path, options)) {}

LanguageModel::LanguageModel(LanguageModel&& other) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&& other) noexcept = default;
LanguageModel::~LanguageModel() = default;

int64_t LanguageModel::vocabulary() const { return state_->resident.model().vocabulary(); }

std::string LanguageModel::describe_run() const {
  const std::lock_guard lock(state_->turn);
  return state_->resident.describe_run().dump();
}

std::vector<int32_t> LanguageModel::generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  const std::lock_guard lock(state_->turn);
  jobs::Request request{
      {prompt.begin(), prompt.end()}, state_->settings(options), options.on_token, options.on_logprobs};
  request.settings.drafts = options.drafts;
  if (options.on_logprobs) request.settings.logprobs = options.top_logprobs;
  return jobs::Generator(state_->resident).generate(request).ids;
}

std::vector<std::vector<int32_t>> LanguageModel::generate_batch(std::span<const std::vector<int32_t>> prompts,
                                                                const BatchOptions& options) {
  const std::lock_guard lock(state_->turn);
  const jobs::GenerateSettings settings = state_->settings(options);
  std::vector<jobs::Request> requests;
  for (int64_t index = 0; index < std::ssize(prompts); ++index) {
    requests.push_back({prompts[index], settings,
                        [&options, index](int32_t id) { return !options.on_token || options.on_token(index, id); }});
  }
  std::vector<std::vector<int32_t>> answers;
  for (jobs::Generation& generation : jobs::generate_batch(state_->resident, requests, options.batch))
    answers.push_back(std::move(generation.ids));
  return answers;
}

std::vector<float> LanguageModel::logits(std::span<const int32_t> ids) {
  const std::lock_guard lock(state_->turn);
  return runtime::all_logits(state_->resident, ids, std::ssize(ids)).floats();
}

}  // namespace halfbyte
