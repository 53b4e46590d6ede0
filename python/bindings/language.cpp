// Language models and their jobs. The Python classes above these let one thread in at a time.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "jobs/language/evaluate.h"
#include "jobs/language/generate.h"
#include "jobs/single_layer.h"

namespace halfbyte::python {
namespace {

using runtime::ResidentModel;
using Ids = std::vector<int32_t>;

/// Hands each token to `on_token`, after the `labels`. It returns whether to go on.
template <class... Labels>
jobs::OnToken calling(const nb::callable& on_token, Labels... labels) {
  return [&on_token, labels...](int32_t id) {
    const nb::gil_scoped_acquire gil;
    check_signals();
    return nb::cast<bool>(on_token(labels..., id));
  };
}

Json report_of(const jobs::Generation& generation, const jobs::GenerateSettings& settings) {
  const runtime::SamplerSettings& sampling = settings.sampling;
  Json report = generation.report();
  Json chosen = Json::Object{{"temperature", sampling.temperature},
                             {"top_k", sampling.top_k},
                             {"top_p", sampling.top_p},
                             {"repetition_penalty", settings.penalties.repetition},
                             {"seed", sampling.seed}};
  for (const auto& [key, value] : {std::pair{"min_p", sampling.min_p},
                                   {"presence_penalty", settings.penalties.presence},
                                   {"frequency_penalty", settings.penalties.frequency}}) {
    if (value != 0) chosen.set(key, value);
  }
  report.set("sampling", chosen);
  return report;
}

Json generate(jobs::Generator& generator, const Ids& prompt, const jobs::GenerateSettings& settings,
              const nb::callable& on_token, const Progress& progress) {
  const nb::gil_scoped_release released;
  return report_of(generator.generate({prompt, settings, calling(on_token)}, progress), settings);
}

Json generate_batch(ResidentModel& model, const std::vector<Ids>& prompts,
                    const std::vector<jobs::GenerateSettings>& settings, int64_t batch, const nb::callable& on_token,
                    const Progress& progress) {
  const nb::gil_scoped_release released;
  std::vector<jobs::Request> requests;
  requests.reserve(prompts.size());
  for (size_t i = 0; i < prompts.size(); ++i) requests.push_back({prompts[i], settings.at(i), calling(on_token, i)});
  Json::Array reports;
  for (const jobs::Generation& generation : jobs::generate_batch(model, requests, batch, progress))
    reports.push_back(report_of(generation, settings[reports.size()]));
  return reports;
}

void define_generator(nb::module_& module) {
  module.attr("MOST_DRAFTS") = runtime::kMostDrafts;
  module.attr("MOST_TOP_TOKENS") = kMostTopTokens;
  nb::class_<jobs::GenerateSettings>(module, "GenerateSettings")
      .def(
          "__init__",
          [](jobs::GenerateSettings* self, const ResidentModel& model, std::optional<double> temperature,
             std::optional<int64_t> top_k, std::optional<double> top_p, int64_t seed,
             std::optional<double> repetition_penalty, const std::string& generation_config,
             std::optional<int64_t> max_tokens, std::optional<double> min_p, double presence_penalty,
             double frequency_penalty, const std::vector<std::pair<int32_t, double>>& logit_bias,
             std::optional<int64_t> logprobs, bool prompt_logprobs, std::optional<int64_t> drafts) {
            const Sampling asked{temperature,
                                 top_k,
                                 top_p,
                                 static_cast<uint64_t>(seed),
                                 repetition_penalty,
                                 min_p,
                                 presence_penalty,
                                 frequency_penalty};
            new (self) jobs::GenerateSettings(jobs::generate_settings(model, asked, max_tokens, generation_config));
            self->penalties.logit_bias = logit_bias;
            self->logprobs = logprobs;
            self->prompt_logprobs = prompt_logprobs;
            self->drafts = drafts;
          },
          nb::arg("model"), nb::arg("temperature") = nb::none(), nb::arg("top_k") = nb::none(),
          nb::arg("top_p") = nb::none(), nb::arg("seed") = 0, nb::arg("repetition_penalty") = nb::none(),
          nb::arg("generation_config") = "", nb::arg("max_tokens") = nb::none(), nb::arg("min_p") = nb::none(),
          nb::arg("presence_penalty") = 0.0, nb::arg("frequency_penalty") = 0.0,
          nb::arg("logit_bias") = std::vector<std::pair<int32_t, double>>(), nb::arg("logprobs") = nb::none(),
          nb::arg("prompt_logprobs") = false, nb::arg("drafts") = nb::none())
      .def_ro("stop_strings", &jobs::GenerateSettings::stop_strings)
      .def_rw("stop_ids", &jobs::GenerateSettings::stop_ids);
  nb::class_<jobs::Generator>(module, "Generator")
      .def(nb::init<ResidentModel&, bool>(), nb::arg("model"), nb::arg("is_chat") = false, nb::keep_alive<1, 2>())
      .def("generate", &generate, nb::arg("prompt"), nb::arg("settings"), nb::arg("on_token"),
           nb::arg("progress").none());
  module.def("generate_batch", &generate_batch, nb::arg("model"), nb::arg("prompts"), nb::arg("settings"),
             nb::arg("batch"), nb::arg("on_token"), nb::arg("progress").none());
}

void define_model(nb::module_& module) {
  const auto progress = nb::arg("progress").none();
  nb::class_<ResidentModel>(module, "LanguageModel")
      .def(
          "__init__",
          [](ResidentModel* self, const io::Checkpoint& checkpoint, const LoadOptions& asked, const Progress& report,
             const runtime::LoraChoices& loras) { new (self) ResidentModel(checkpoint, asked, report, loras); },
          nb::arg("checkpoint"), nb::arg("options"), progress, nb::arg("loras") = runtime::LoraChoices(), ReleaseGil())
      .def("describe_run", &ResidentModel::describe_run)
      .def("layers", [](const ResidentModel& self) { return self.checkpoint().layers(); })
      .def(
          "logits",
          [](ResidentModel& self, const Ids& ids, const Progress& report) {
            return runtime::all_logits(self, ids, std::ssize(ids), {}, report);
          },
          nb::arg("ids"), progress, ReleaseGil())
      .def(
          "perplexity",
          [](ResidentModel& self, const Ids& ids, int64_t context, std::optional<int32_t> opening_id,
             ResidentModel* reference, const Progress& report) {
            return jobs::perplexity(self, ids, {context, opening_id}, reference, report);
          },
          nb::arg("ids"), nb::arg("context"), nb::arg("opening_id").none(), nb::arg("reference").none(), progress,
          ReleaseGil())
      .def(
          "bench",
          [](ResidentModel& self, int64_t prompt_tokens, int64_t new_tokens, int64_t repeats, int64_t batch,
             int64_t drafts, const Progress& report) {
            return jobs::bench(self, {prompt_tokens, new_tokens, repeats, batch, drafts}, report);
          },
          nb::arg("prompt_tokens"), nb::arg("new_tokens"), nb::arg("repeats"), nb::arg("batch"), nb::arg("drafts"),
          progress, ReleaseGil());
}

void define_layer(nb::module_& module) {
  nb::class_<jobs::SingleLayer>(module, "SingleLayer")
      .def(
          "__init__",
          [](jobs::SingleLayer* self, ResidentModel& model, const std::vector<std::string>& names) {
            new (self) jobs::SingleLayer(model.checkpoint(), names, model.ctx().options());
          },
          ReleaseGil())
      .def("weight", &jobs::SingleLayer::weight, ReleaseGil())
      .def("__call__", &jobs::SingleLayer::operator(), nb::arg("x"), ReleaseGil());
}

const Bindings kLanguage([](nb::module_& module) {
  define_model(module);
  define_generator(module);
  define_layer(module);
});

}  // namespace
}  // namespace halfbyte::python
