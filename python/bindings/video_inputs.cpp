// What a clip is made from, beside its prompt.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "jobs/h3/video/clip.h"
#include "jobs/h3/video/preview.h"

namespace halfbyte::python {
namespace {

using namespace jobs;
using namespace nb::literals;

void define_inputs(nb::module_& module) {
  nb::class_<Media>(module, "Media")
      .def(
          "__init__",
          [](Media* self, const Tensor& frames, const Tensor& sound) {
            new (self) Media{frames, sound};
          },
          "frames"_a.none(), "sound"_a.none());
  nb::class_<ClipInputs>(module, "ClipInputs")
      .def(nb::init<>())
      .def_rw("guides", &ClipInputs::guides)
      .def_rw("references", &ClipInputs::references)
      .def_rw("strength", &ClipInputs::strength)
      .def_rw("has_preview", &ClipInputs::has_preview)
      .def(
          "set_keyframes",
          [](ClipInputs& self, const Tensor& first, const Tensor& last) {
            self.first_frame = first;
            self.last_frame = last;
          },
          "first"_a.none(), "last"_a.none())
      .def("set_source", [](ClipInputs& self, const Media& source) { self.edit.source = source; })
      .def("set_mask", [](ClipInputs& self, const Tensor& mask) { self.edit.mask = mask; })
      .def("set_redone",
           [](ClipInputs& self, int64_t begin, int64_t end) {
             self.edit.redone = {begin, end};
           })
      .def("set_soundtrack", [](ClipInputs& self, const Tensor& sound) { self.edit.soundtrack = sound; })
      .def(
          "set_latents",
          [](ClipInputs& self, const h3::Latents& latents, std::optional<int64_t> overlap) {
            self.edit.latents = latents;
            self.edit.overlap = overlap;
          },
          "latents"_a, "overlap"_a.none());
  module.def("check_references", [](const std::vector<std::string>& names) {
    std::vector<h3::ConditionKind> kinds;
    kinds.reserve(names.size());
    for (const std::string& name : names) kinds.push_back(h3::make_condition(name, {}).kind);
    check_references(kinds);
  });
  module.def("resample", &resample, ReleaseGil());
  module.def("align_frames", &h3::align_frames);
  module.def("whole_frames", &h3::whole_frames);
}

/// Of its conditions and its source.
std::vector<Tensor> media_of(const Clip& clip) {
  std::vector<Tensor> tensors = clip.edit.contents();
  for (const Encoding& condition : clip.conditions)
    tensors.insert(tensors.end(), {condition.media.frames, condition.media.sound});
  std::erase_if(tensors, [](const Tensor& tensor) { return !tensor; });
  return tensors;
}

void define_clip(nb::module_& module) {
  nb::class_<Clip>(module, "Clip")
      .def_ro("is_text_cached", &Clip::is_text_cached)
      .def_prop_ro("token_ids", [](const Clip& clip) { return clip.presentation.ids; })
      .def_prop_ro("pictures", [](const Clip& clip) { return clip.presentation.pictures; })
      .def_prop_ro("media", &media_of)
      .def(
          "restore_frames",
          [](const Clip& clip, int64_t first, const Tensor& frames) { clip.edit.restore_frames(first, frames); },
          ReleaseGil())
      .def("restore_sound", [](const Clip& clip, const Sound& sound) {
        const Tensor waveform = sound.waveform.clone();
        clip.edit.restore_sound(waveform);
        Sound restored = finish_sound(waveform, waveform.cols(), sound.report.at("sample_rate").integer());
        return sound.report.at("not_finite").integer() > 0 ? Sound{restored.waveform, sound.report} : restored;
      });
  module.def("contact_sheet", &contact_sheet, ReleaseGil());
}

const Bindings kVideoInputs([](nb::module_& module) {
  define_inputs(module);
  define_clip(module);
});

}  // namespace
}  // namespace halfbyte::python
