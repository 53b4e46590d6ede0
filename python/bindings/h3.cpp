// The H3 denoiser and its jobs. The Python class above these lets one thread in at a time.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/choice.h"
#include "jobs/h3/sample/sample.h"
#include "models/family.h"
#include "nn/fusion.h"

namespace halfbyte::python {
namespace {

namespace h3 = models::h3;

using jobs::ResidentDenoiser;
using jobs::SampleJob;
using jobs::SampleRequest;
using jobs::SampleResult;
using Name = std::optional<std::string>;

/// `source` is a path, or tensors by key.
template <class Source>
Json load_lora(ResidentDenoiser& self, const std::string& name, const Source& source, double strength,
               std::optional<double> alpha, const Name& qkv_order, const Name& time_grid,
               const std::vector<std::string>& grid_folders) {
  const auto order = qkv_order ? std::optional(io::parse_qkv_order(*qkv_order)) : std::nullopt;
  return self.load_lora(name, source, strength, {alpha, order, time_grid.value_or(""), grid_folders});
}

void define_request(nb::module_& module) {
  nb::class_<SampleRequest>(module, "SampleRequest")
      .def(nb::init<>())
      .def_rw("width", &SampleRequest::width)
      .def_rw("height", &SampleRequest::height)
      .def_rw("frames", &SampleRequest::frames)
      .def_rw("steps", &SampleRequest::steps)
      .def_rw("seed", &SampleRequest::seed)
      .def_rw("text_tokens", &SampleRequest::text_tokens)
      .def_rw("audit", &SampleRequest::audit)
      .def_rw("text", &SampleRequest::text)
      .def_rw("text_tags", &SampleRequest::text_tags)
      .def_rw("sigmas", &SampleRequest::sigmas)
      .def_rw("shift_video", &SampleRequest::shift_video)
      .def_rw("shift_audio", &SampleRequest::shift_audio)
      .def_rw("preset", &SampleRequest::preset)
      .def_rw("sol_tau", &SampleRequest::sol_tau)
      .def_rw("vsa_sparsity", &SampleRequest::vsa_sparsity)
      .def_rw("step_cache", &SampleRequest::step_cache)
      .def_rw("fast", &SampleRequest::fast)
      .def_rw("pipeline_folder", &SampleRequest::pipeline_folder)
      .def("set_sampler",
           [](SampleRequest& self, std::string_view name) { self.sampler = runtime::parse_sampler(name); })
      .def("set_schedule",
           [](SampleRequest& self, std::string_view name) { self.schedule = runtime::parse_schedule(name); })
      .def("set_sol_dense_blocks",
           [](SampleRequest& self, int64_t blocks) {
             require(blocks >= 0, "sol_dense_blocks must be 0 or more, not ", blocks);
             self.sol.dense_blocks = blocks;
           })
      .def("set_sparse", [](SampleRequest& self, std::string_view name) { self.sparse = h3::parse_sparse(name); })
      .def("read_text", [](SampleRequest& self, const std::string& path) { jobs::read_text(path, self); })
      .def("read_condition",
           [](SampleRequest& self, std::string_view kind, const std::string& path) {
             h3::Condition condition = h3::make_condition(kind, {});
             condition.latents = jobs::read_latents(path);
             self.conditions.push_back(condition);
           })
      .def(
          "add_condition",
          [](SampleRequest& self, std::string_view kind, const Tensor& video, const Tensor& audio) {
            self.conditions.push_back(h3::make_condition(kind, {video, audio}));
          },
          nb::arg("kind"), nb::arg("video").none(), nb::arg("audio").none());
  nb::class_<jobs::Estimate>(module, "Estimate")
      .def_ro("step", &jobs::Estimate::step)
      .def_ro("steps", &jobs::Estimate::steps)
      .def("latents", [](const jobs::Estimate& self) {
        const h3::Latents latents = h3::from_rows(self.rows, self.size);
        return std::pair{latents.video, latents.audio};
      });
  nb::class_<SampleJob>(module, "SampleJob")
      .def_ro("settings", &SampleJob::settings)
      .def_prop_ro("notes", [](const SampleJob& self) { return self.sampling.notes; });
  module.def("preset_names", &jobs::preset_names);
  module.attr("SAMPLERS") = names_of(runtime::kSamplers);
  module.attr("SCHEDULES") = names_of(runtime::kSchedules);
  module.attr("SPARSE_METHODS") = h3::sparse_names();
  module.attr("FUSIONS") = std::vector{nn::kModulateFusion, nn::kSwigluFusion, nn::kLoraProducerFusion};
  module.attr("USUAL_STEPS") = jobs::kDefaultSteps;
  module.attr("USUAL_STEP_CACHE") = runtime::StepCacheSettings{}.threshold;
  nb::class_<SampleResult>(module, "SampleResult")
      .def_prop_ro("video", [](const SampleResult& self) { return self.latents.video; })
      .def_prop_ro("audio", [](const SampleResult& self) { return self.latents.audio; })
      .def_prop_ro("report", [](const SampleResult& self) { return self.report.to_json(); })
      .def_ro("settings", &SampleResult::settings)
      .def("save", [](const SampleResult& self, const std::string& path) { jobs::save_latents(path, self); });
}

void define_jobs(nb::class_<ResidentDenoiser>& model) {
  const auto progress = nb::arg("progress").none();
  model.def("make_job", &jobs::make_job, ReleaseGil())
      .def(
          "plan",
          [](ResidentDenoiser& self, const SampleJob& job, const Name& fusion) {
            return (fusion ? jobs::plan_comparison(self, job, *fusion) : jobs::plan_job(self, job)).to_json();
          },
          nb::arg("job"), nb::arg("fusion") = nb::none())
      .def(
          "sample",
          [](ResidentDenoiser& self, SampleJob job, const Progress& report, const jobs::EstimateSink& on_estimate) {
            job.on_estimate = on_estimate;
            return jobs::sample(self, job, jobs::plan_job(self, job), report);
          },
          nb::arg("job"), progress, nb::arg("on_estimate").none(), ReleaseGil())
      .def("compare_fusion", &jobs::compare_fusion, nb::arg("job"), nb::arg("fusion"), nb::arg("warmup_steps"),
           progress, ReleaseGil())
      .def("layers",
           [](ResidentDenoiser& self) {
             const h3::Reader& reader = self.model().reader();
             std::vector<std::string> names;
             for (const auto& [name, module] : reader.modules()) {
               if (module.kind != h3::Module::Kind::gain && reader.has(module)) names.push_back(name);
             }
             return names;
           })
      .def("linear", &ResidentDenoiser::linear, ReleaseGil())
      .def(
          "tensor",
          [](ResidentDenoiser& self, std::string_view name) {
            return self.model().reader().dense(name, self.ctx().threads());
          },
          ReleaseGil());
}

void define_model(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<ResidentDenoiser> model(module, "H3Model");
  model
      .def(
          "__init__",
          [](ResidentDenoiser* self, const std::string& path, const LoadOptions& asked) {
            new (self) ResidentDenoiser(runtime::open_checkpoint(path, asked), asked);
          },
          ReleaseGil())
      .def("describe", &ResidentDenoiser::describe)
      .def("describe_run", &ResidentDenoiser::describe_run)
      .def("set_max_memory", &ResidentDenoiser::set_max_memory, nb::arg("size").none())
      .def("set_attention", &ResidentDenoiser::set_attention)
      .def("set_fusion", &ResidentDenoiser::set_fusion)
      .def("load_lora", &load_lora<std::string>, any, any, any, any, any, any, any, ReleaseGil())
      .def("bind_lora", &load_lora<std::map<std::string, Tensor>>, any, any, any, any, any, any, any, ReleaseGil())
      .def(
          "place",
          [](ResidentDenoiser& self, std::optional<int64_t> max_bytes, const Progress& check_signals) {
            self.place(max_bytes, [&] { check_signals(0, 0); });
          },
          any, any, ReleaseGil())
      .def("release", &ResidentDenoiser::release, ReleaseGil())
      .def("memory", &ResidentDenoiser::memory)
      .def("unload_lora", &ResidentDenoiser::unload_lora)
      .def("set_loras", &ResidentDenoiser::set_loras)
      .def("files", &ResidentDenoiser::files)
      .def("loras", &ResidentDenoiser::loras);
  define_jobs(model);
  nb::class_<jobs::BlockCall>(module, "H3Block")
      .def(nb::init<ResidentDenoiser&, int64_t, const Tensor&, const Tensor&, const Tensor&, std::optional<double>>(),
           nb::arg("model"), nb::arg("index"), nb::arg("position_ids"), nb::arg("timesteps"), nb::arg("segments"),
           nb::arg("sol_tau") = nb::none(), nb::keep_alive<1, 2>(), ReleaseGil())
      .def(
          "__call__", [](const jobs::BlockCall& self, const Tensor& hidden) { return self(hidden); }, ReleaseGil())
      .def("density", &jobs::BlockCall::density, ReleaseGil());
}

const Bindings kH3([](nb::module_& module) {
  define_request(module);
  define_model(module);
});

}  // namespace
}  // namespace halfbyte::python
