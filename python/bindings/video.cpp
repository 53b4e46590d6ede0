// The H3 pipeline. The Python class above these lets one thread in at a time.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/choice.h"
#include "jobs/h3/video/fingerprint.h"
#include "jobs/h3/video/pipeline.h"
#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte::python {
namespace {

using namespace jobs;
using namespace nb::literals;
using Paths = std::map<std::string, std::string>;
using Sink = std::function<void(Tensor)>;

Json find(const std::string& model, const Paths& named, const std::vector<std::string>& needed,
          const LoadOptions& asked, bool with_pictures, bool for_references,
          const std::vector<std::string>& other_folders) {
  std::vector<Part> parts;
  parts.reserve(needed.size());
  for (const std::string& part : needed) parts.push_back(parse_part(part));
  const PipelineFiles files =
      find_parts(model, files_of(named), parts, asked, {with_pictures, for_references, other_folders});
  Json paths = Json::Object{};
  for (const Part part : parts) {
    if (!files[part].empty()) paths.set(name_of(part), files[part]);
  }
  return Json::Object{{"paths", paths},
                      {"folder", files.folder},
                      {"canvas", Json::Array{files.canvas.grid, files.canvas.short_side, files.canvas.most_pixels}},
                      {"reference_side", files.canvas.reference_side},
                      {"is_for_references", files.is_for_references},
                      {"notes", Json::Array(files.notes.begin(), files.notes.end())}};
}

h3_vae::FrameSink frame_sink(const Sink& sink) {
  return [&sink](int64_t /*first*/, const Tensor& frames) { sink(frames); };
}

/// Decoding without a denoiser.
struct LoneDecoder {
  LoneDecoder(const Paths& paths, const LoadOptions& how)
      : asked(how), decoder(files_of(paths), runtime::resolve(how)) {}

  LoadOptions asked;
  ClipDecoder decoder;
};

void define_latents(nb::module_& module) {
  nb::class_<h3::Latents>(module, "Latents")
      .def("__init__", [](h3::Latents* self, const SampleResult& result) { new (self) h3::Latents(result.latents); })
      .def("__init__", [](h3::Latents* self, const std::string& path) { new (self) h3::Latents(read_latents(path)); });
  module.def("read_settings", &read_settings);
  nb::class_<Sound>(module, "Sound").def_ro("waveform", &Sound::waveform).def_ro("report", &Sound::report);
  nb::class_<std::shared_future<Sound>>(module, "ComingSound")
      .def(
          "get", [](const std::shared_future<Sound>& self) { return self.get(); }, ReleaseGil());
}

Json describe_clip(ClipDecoder& decoder, const h3::Latents& latents, const std::string& what) {
  decoder.check(latents, what);
  const h3_vae::VideoSize size = decoder.size_of(h3::size_of(latents));
  return Json::Object{{"width", size.width}, {"height", size.height}, {"frames", size.frames}};
}

void define_decoder(nb::module_& module) {
  nb::class_<LoneDecoder>(module, "ClipDecoder")
      .def(nb::init<const Paths&, const LoadOptions&>(), ReleaseGil())
      .def_prop_ro("sample_rate", [](LoneDecoder& self) { return self.decoder.audio_vae().config().sample_rate; })
      .def("check",
           [](LoneDecoder& self, const h3::Latents& latents, const std::string& what) {
             Json size = describe_clip(self.decoder, latents, what);
             decoding_limit(self.decoder, h3::size_of(latents), self.asked);
             return size;
           })
      .def(
          "sound",
          [](LoneDecoder& self, const h3::Latents& latents, const Progress& progress) {
            return self.decoder.start_sound(latents, false, progress);
          },
          "latents"_a, "progress"_a.none(), ReleaseGil())
      .def(
          "frames",
          [](LoneDecoder& self, const h3::Latents& latents, const Sink& sink, const Progress& progress) {
            const int64_t limit = decoding_limit(self.decoder, h3::size_of(latents), self.asked);
            self.decoder.frames(latents, frame_sink(sink), {.max_bytes = limit, .progress = progress});
          },
          "latents"_a, "sink"_a, "progress"_a.none(), ReleaseGil());
}

void define_pipeline(nb::module_& module) {
  nb::class_<Pipeline>(module, "Pipeline")
      .def(
          "__init__",
          [](Pipeline* self, ResidentDenoiser& denoiser, const Paths& paths, const LoadOptions& asked,
             const std::string& cache) { new (self) Pipeline(denoiser, files_of(paths), asked, cache); },
          nb::keep_alive<1, 2>(), ReleaseGil())
      .def_prop_ro("sample_rate", [](Pipeline& self) { return self.decoder().audio_vae().config().sample_rate; })
      .def("prepare", &Pipeline::prepare)
      .def_prop_ro("palette", &Pipeline::palette)
      .def("release", &Pipeline::release, ReleaseGil())
      .def("plan", &Pipeline::plan)
      .def(
          "encode",
          [](Pipeline& self, const std::vector<Clip*>& clips, const Progress& progress) {
            return self.encode(clips, progress);
          },
          "clips"_a, "progress"_a.none(), ReleaseGil())
      .def(
          "sample",
          [](Pipeline& self, const Clip& clip, const Json& settings, const Progress& progress,
             const EstimateSink& on_estimate) {
            SampleJob job = self.job(clip);
            job.on_estimate = on_estimate;
            for (const auto& [key, value] : settings.object()) job.settings.set(key, value);
            return self.sample(clip, job, progress);
          },
          "clip"_a, "settings"_a, "progress"_a.none(), "on_estimate"_a.none(), ReleaseGil())
      .def("check", [](Pipeline& self, const h3::Latents& latents,
                       const std::string& what) { return describe_clip(self.decoder(), latents, what); })
      .def("sound", &Pipeline::sound, "latents"_a, "progress"_a.none(), nb::keep_alive<0, 1>(), ReleaseGil())
      .def(
          "frames",
          [](Pipeline& self, const h3::Latents& latents, const Sink& sink, const Progress& progress) {
            self.frames(latents, frame_sink(sink), {.progress = progress});
          },
          "latents"_a, "sink"_a, "progress"_a.none(), ReleaseGil());
}

void define_parts(nb::module_& module) {
  module.def("find_parts", &find, ReleaseGil());
  module.def("is_pipeline_folder", &is_pipeline_folder);
  module.def("text_encoder_reads", &qwen_vl::reads_tensor);
  module.def(
      "fingerprint",
      [](const std::string& part, const std::string& path, const std::string& cache, bool with_pictures,
         const std::optional<LoadOptions>& asked) {
        return fingerprint(parse_part(part), path, cache, with_pictures, asked.value_or(LoadOptions{}));
      },
      "part"_a, "path"_a, "cache"_a, "with_pictures"_a = true, "options"_a = nb::none(), ReleaseGil());
  module.def("fingerprint_file", &fingerprint_file, "path"_a, "cache"_a, ReleaseGil());
  module.def(
      "choose_canvas",
      [](std::optional<int64_t> width, std::optional<int64_t> height, std::pair<int64_t, int64_t> like,
         const std::optional<std::vector<int64_t>>& sizes) {
        const CanvasRule rule = sizes ? CanvasRule{sizes->at(0), sizes->at(1), sizes->at(2)} : CanvasRule{};
        const Canvas canvas = choose_canvas(width, height, {like.first, like.second}, rule);
        h3::latent_size(canvas.width, canvas.height, 1, rule.grid / h3::kPatch);
        return std::pair{canvas.width, canvas.height};
      },
      "width"_a.none(), "height"_a.none(), "like"_a, "rule"_a = nb::none());
}

const Bindings kVideo([](nb::module_& module) {
  define_latents(module);
  define_decoder(module);
  define_pipeline(module);
  define_parts(module);
  module.def("warm_up", &warm_up, ReleaseGil());
  module.def("available_cores", &available_cores);
  module.attr("FRAMES_PER_SECOND") = kFramesPerSecond;
  module.attr("PARTS") = names_of(kParts);
});

}  // namespace
}  // namespace halfbyte::python
