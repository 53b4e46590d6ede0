// A trainer's gradients, and single blocks with their backward pass.
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "jobs/h3/train/trainer.h"

namespace halfbyte::python {
namespace {

using namespace jobs;

/// One draw with its loss and gradients, for comparing with another framework's.
std::map<std::string, Tensor> examine(Trainer& self, int64_t number) {
  const Draw draw = self.draw(number);
  const NoisedClip clip = self.noised(draw);
  self.lora().send_values();
  const auto [loss, d_noisy] = self.differentiate(number, 1);
  self.lora().collect_gradients();
  const auto scalar = [](double value) { return Tensor::from(std::vector{static_cast<float>(value)}); };
  return {{"level", scalar(draw.level)},           {"loss", scalar(loss.video + loss.audio)},
          {"noisy.video", clip.noisy.video},       {"noisy.audio", clip.noisy.audio},
          {"velocity.video", clip.velocity.video}, {"velocity.audio", clip.velocity.audio},
          {"gradient.video", d_noisy.video},       {"gradient.audio", d_noisy.audio}};
}

const Bindings kTraining([](nb::module_& module) {
  using h3::TrainedLora;
  nb::class_<TrainedLora>(module, "TrainedLora")
      .def(
          "__init__",
          [](TrainedLora* self, ResidentDenoiser& resident, int64_t block, int64_t rank, double alpha) {
            h3::Model& model = resident.model();
            new (self) TrainedLora(model, h3::whole_layers(model.reader(), block, block + 1), rank, alpha);
          },
          nb::keep_alive<1, 2>())
      .def_prop_ro("values", [](TrainedLora& self) { return self.split(self.values()); })
      .def_prop_ro("gradients", [](TrainedLora& self) { return self.split(self.gradients()); })
      .def("send_values", &TrainedLora::send_values)
      .def("collect_gradients", &TrainedLora::collect_gradients)
      .def("forward_and_backward",
           [](TrainedLora& self, const BlockCall& block, const Tensor& hidden, const Tensor& dy) {
             return block.forward_and_backward(hidden, dy, self.sums());
           });
  module.def("train_example",
             [](const std::string& name, const Tensor& video, const Tensor& audio, bool has_sound, const Tensor& text) {
               return Example{name, [=] { return Encoded{{video, audio}, has_sound, text}; }, false};
             });
  module.def("lora_of", &Trainer::lora, nb::rv_policy::reference, nb::keep_alive<0, 1>());
  module.def("examine", &examine);
});

}  // namespace
}  // namespace halfbyte::python
