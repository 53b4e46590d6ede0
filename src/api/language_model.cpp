#include "halfbyte/language_model.h"

#include "api/choices.h"
#include "jobs/generate.h"

namespace halfbyte {

struct LanguageModel::State {
  State(const std::string& path, const jobs::Choices& choices)
      : resident(jobs::open_checkpoint(path, choices), choices) {}

  jobs::ResidentModel resident;
};

LanguageModel::LanguageModel(const std::string& path, const LoadOptions& options)
    : state_(std::make_unique<State>(path, api::choices_of(options))) {}

LanguageModel::LanguageModel(LanguageModel&& other) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&& other) noexcept = default;
LanguageModel::~LanguageModel() = default;

int64_t LanguageModel::vocabulary() const { return state_->resident.model().vocabulary(); }

std::string LanguageModel::describe_run() const { return state_->resident.describe_run().dump(); }

std::vector<int32_t> LanguageModel::generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  jobs::GenerateSettings settings = jobs::generate_settings(state_->resident.checkpoint());
  settings.sampling = options.sampling;
  settings.max_tokens = options.max_tokens;
  return jobs::Generator(state_->resident).generate(prompt, settings, options.on_token).ids;
}

std::vector<float> LanguageModel::logits(std::span<const int32_t> ids) {
  return jobs::all_logits(state_->resident, ids, std::ssize(ids)).floats();
}

}  // namespace halfbyte
