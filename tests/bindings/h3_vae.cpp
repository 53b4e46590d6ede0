// H3's VAEs alone, for the benchmark and the tests.
#include <nanobind/stl/function.h>

#include <optional>

#include "bindings.h"
#include "core/error.h"
#include "jobs/synth/synth.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/presets.h"
#include "models/h3_vae/video_vae.h"

namespace halfbyte::python {
namespace {

namespace vae = models::h3_vae;

/// A context, and the video decoder that it keeps loaded.
class Vaes {
 public:
  explicit Vaes(const LoadOptions& asked) : ctx_(runtime::resolve(asked)) {}

  void open_decoder(const std::string& path) { decoder_.emplace(ctx_, vae::VideoVae::open(path)); }

  void decode_video(const Tensor& latents, const vae::FrameSink& sink, bool as_floats) {
    if (!decoder_) fail("no video decoder is open");
    decoder_->decode(latents, sink, {.pixels = as_floats ? DType::f32 : DType::u8});
  }

  Tensor encode_video(const std::string& path, const Tensor& frames, bool in_f32) {
    const std::optional<DType> dtype = in_f32 ? std::optional(DType::f32) : std::nullopt;
    return vae::VideoEncoder(ctx_, vae::VideoVae::open(path), dtype).moments(frames);
  }
  Tensor decode_audio(const std::string& path, const Tensor& latents) {
    return vae::AudioVae(io::Checkpoint(path)).decode(ctx_, latents);
  }
  Tensor encode_audio(const std::string& path, const Tensor& waveform) {
    return vae::AudioVae(io::Checkpoint(path)).encode(ctx_, waveform);
  }
  Json describe_run() { return runtime::describe_run(ctx_, {Recipe::wide}); }

 private:
  Context ctx_;
  std::optional<vae::VideoDecoder> decoder_;
};

void synth_vaes(const std::string& video_path, const std::string& audio_path, bool is_tiny) {
  jobs::synth(models::h3_vae::describe_video_vae(is_tiny ? models::h3_vae::tiny_video_vae() : vae::VideoConfig{}),
              video_path);
  jobs::synth(models::h3_vae::describe_audio_vae(is_tiny ? models::h3_vae::tiny_audio_vae() : vae::AudioConfig{}),
              audio_path);
}

const Bindings kVaes([](nb::module_& module) {
  nb::class_<Vaes>(module, "Vaes")
      .def(nb::init<const LoadOptions&>())
      .def("open_decoder", &Vaes::open_decoder)
      .def("decode_video", &Vaes::decode_video, nb::arg("latents"), nb::arg("sink"), nb::arg("as_floats") = false)
      .def("encode_video", &Vaes::encode_video, nb::arg("path"), nb::arg("frames"), nb::arg("in_f32") = false)
      .def("decode_audio", &Vaes::decode_audio)
      .def("encode_audio", &Vaes::encode_audio)
      .def("describe_run", &Vaes::describe_run);
  module.def("synth_vaes", &synth_vaes, nb::arg("video_path"), nb::arg("audio_path"), nb::arg("is_tiny") = false,
             ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
