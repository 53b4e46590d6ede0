// Training an H3 LoRA.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "jobs/h3/train/encoding.h"
#include "jobs/h3/train/outputs.h"
#include "jobs/h3/train/probe.h"
#include "jobs/h3/train/state.h"
#include "jobs/h3/train/trainer.h"
#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte::python {
namespace {

using namespace jobs;
using namespace nb::literals;

models::Poll polling(const Progress& progress) {
  return [&progress] { progress(0, 0); };
}

/// The `settings` of a new run in `folder`, or of the one there, and whether it `resumes`; and then also its state's
/// `steps_done` and `inputs`, and the `exported_steps` of its LoRA.
Json begin_run(const std::string& folder, const Json& given, bool resumes) {
  const TrainOutputs outputs(folder);
  const bool goes_on = resumes && outputs.has_state();
  if (!goes_on) outputs.require_fresh();
  const TrainState state = goes_on ? read_train_state(outputs.state()) : TrainState{};
  const std::optional<int64_t> exported = outputs.exported_steps();
  return Json::Object{{"settings", complete_settings(given, state.settings)},
                      {"resumes", goes_on},
                      {"steps_done", state.steps_done},
                      {"inputs", state.inputs},
                      {"exported_steps", exported ? Json(*exported) : Json()}};
}

using Paths = std::map<std::string, std::string>;

void define_encoding(nb::module_& module) {
  nb::class_<ClipEncoder>(module, "ClipEncoder")
      .def("__init__", [](ClipEncoder* self, const Paths& paths,
                          ResidentDenoiser& denoiser) { new (self) ClipEncoder(files_of(paths), denoiser); })
      .def_prop_ro("sample_rate", &ClipEncoder::sample_rate)
      .def("encode", &ClipEncoder::encode, "frames"_a, "sound"_a.none(), "path"_a, "progress"_a.none(), ReleaseGil());
  module.def("encode_captions", [](const Paths& paths, ResidentDenoiser& denoiser, const Paths& captions,
                                   const Tokenize& tokenize, const Progress& progress) {
    encode_captions(files_of(paths), denoiser, captions, tokenize, progress);
  });
  module.def("is_encoded", &is_encoded);
  module.def("read_caption", &read_caption);
}

void define_trainer(nb::module_& module) {
  nb::class_<Example>(module, "TrainExample")
      .def("__init__", [](Example* self, const std::string& name, const std::string& clip, const std::string& caption,
                          bool is_held_out) {
        new (self) Example{name, [=] { return read_encoded(clip, caption); }, is_held_out};
      });
  nb::class_<Trainer>(module, "Trainer")
      .def(
          "__init__",
          [](Trainer* self, ResidentDenoiser& resident, const Json& settings, const std::vector<Example>& examples,
             const Tensor& blank_text, int64_t rank, int64_t ranks, const std::function<void(Tensor)>& add_up,
             const Progress& progress) {
            new (self) Trainer(resident, settings, examples, blank_text, {rank, ranks, add_up}, polling(progress));
          },
          "model"_a, "settings"_a, "examples"_a, "blank_text"_a, "rank"_a = 0, "ranks"_a = 1,
          "add_up"_a.none() = nb::none(), "progress"_a.none() = nb::none(), nb::keep_alive<1, 2>(), ReleaseGil())
      .def("describe", &Trainer::describe)
      .def_prop_ro("steps_done", &Trainer::steps_done)
      .def_prop_ro("silent_examples", &Trainer::silent_examples)
      .def_prop_ro("has_diverged", &Trainer::has_diverged)
      .def(
          "step", [](Trainer& self, const Progress& progress) { return self.step(polling(progress)); },
          "progress"_a.none() = nb::none(), ReleaseGil())
      .def(
          "validate", [](Trainer& self, const Progress& progress) { return self.validate(polling(progress)); },
          "progress"_a.none() = nb::none(), ReleaseGil())
      .def(
          "step_aside", [](Trainer& self, const std::function<void()>& work) { self.step_aside(work); }, ReleaseGil())
      .def("save", &Trainer::save, ReleaseGil())
      .def("resume", &Trainer::resume, ReleaseGil());
}

const Bindings kTrain([](nb::module_& module) {
  define_trainer(module);
  define_encoding(module);
  module.def("require_trainable", [](ResidentDenoiser& resident) {
    resident.model().reader().require_whole();
    h3::require_trainable(resident.model());
  });
  module.def("for_training", &for_training);
  module.def("usual_train_settings", [] { return complete_settings({}); });
  module.def("begin_train_run", &begin_run);
  module.def(
      "probe_training",
      [](const std::string& model, const LoadOptions& asked, const std::string& output, std::optional<int64_t> block,
         uint64_t seed, const Progress& progress) {
        return probe_training(runtime::open_checkpoint(model, asked, io::Shards::some), asked, {output, block, seed},
                              progress)
            .json;
      },
      "model"_a, "options"_a, "output"_a, "block"_a.none(), "seed"_a, "progress"_a.none(), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
