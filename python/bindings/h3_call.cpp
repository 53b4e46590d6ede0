// The H3 denoiser inside another runtime, which packs the tokens and runs the sampler.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/error.h"
#include "jobs/h3/sample/denoiser_call.h"

namespace halfbyte::python {
namespace {

namespace h3 = models::h3;

using jobs::DenoiserCall;
using jobs::ResidentDenoiser;

/// Must not outlive the call that `callable` was passed to.
h3::BlockWrapper wrapper_of(nb::handle callable) {
  if (callable.is_none()) return {};
  return [callable](int64_t index, const Tensor& hidden, const std::function<void()>& run) {
    const nb::gil_scoped_acquire gil;
    const auto current = std::make_shared<std::function<void()>>(run);
    const nb::object result = callable(index, hidden, nb::cpp_function([weak = std::weak_ptr(current)] {
                                         const auto block = weak.lock();
                                         require(block != nullptr, "run serves only until wrap_block returns");
                                         const nb::gil_scoped_release released;
                                         (*block)();
                                       }));
    require(result.is_none(), "wrap_block must change the hidden rows in place, and return nothing");
  };
}

/// The `shapes` of the tensors under their original names, as if dense, and any `vsa_sparsity` that the file declares.
Json outline(ResidentDenoiser& resident) {
  const h3::Reader& reader = resident.model().reader();
  reader.require_whole();
  const h3::Config& config = reader.config();
  Json::Object shapes{{std::string(h3::kRopeFrequencies), Json::Array{config.rope_frequencies}}};
  if (config.is_pruned()) shapes.emplace_back(h3::kTimeTable, Json::Array{config.time_table_rows, config.time_width});
  for (const auto& [name, module] : reader.modules()) {
    Json::Array shape{module.rows};
    if (module.has_bias()) shapes.emplace_back(name + ".bias", shape);
    if (module.kind != h3::Module::Kind::gain) shape.emplace_back(module.cols);
    shapes.emplace_back(name + ".weight", shape);
  }
  Json sparsity;
  for (const h3::DeclaredSampling& declared : h3::declared_by_checkpoint(reader.checkpoint())) {
    if (sparsity.is_null() && declared.vsa_sparsity) sparsity = *declared.vsa_sparsity;
  }
  return Json::Object{{"shapes", shapes}, {"vsa_sparsity", sparsity}};
}

Tensor time_embedding(ResidentDenoiser& resident, const std::vector<float>& timesteps) {
  resident.select_device();
  return resident.ctx().download(h3::time_embedding(resident.model(), timesteps));
}

std::pair<Tensor, Tensor> call(DenoiserCall& self, const Tensor& video, const Tensor& audio, double sigma,
                               const Tensor& timesteps, std::optional<double> next_sigma, int64_t index,
                               DenoiserCall::CallerStream stream, const std::map<int64_t, Tensor>& additions,
                               nb::handle wrap_block, const std::optional<Progress>& on_block,
                               const Tensor& block_adaln, const Tensor& final_adaln) {
  const DenoiserCall::Step step{sigma,
                                timesteps,
                                next_sigma,
                                index,
                                stream,
                                additions,
                                wrapper_of(wrap_block),
                                on_block.value_or(Progress()),
                                block_adaln,
                                final_adaln};
  const nb::gil_scoped_release released;
  return self(video, audio, step);
}

const Bindings kH3Call([](nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("h3_outline", &outline);
  module.def("h3_time_embedding", &time_embedding, ReleaseGil());
  module.def("h3_has_gates", [](ResidentDenoiser& resident) { return resident.model().has_gates(); });
  nb::class_<DenoiserCall>(module, "H3Call")
      .def(nb::init<ResidentDenoiser&, const jobs::SampleRequest&, const Tensor&, const DenoiserCall::Segments&,
                    const std::array<int64_t, 3>&, const std::optional<std::vector<Tensor>>&,
                    DenoiserCall::CallerStream>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), any, any, nb::keep_alive<1, 2>(), ReleaseGil())
      .def("prepare", &DenoiserCall::prepare, ReleaseGil())
      .def("report", &DenoiserCall::report)
      .def("__call__", &call, nb::arg(), nb::arg(), nb::arg(), any, any, nb::arg(), any, nb::arg(), any, any, any, any);
});

}  // namespace
}  // namespace halfbyte::python
