// The scheduler, for the server.
#include "runtime/language/scheduler.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>

#include "bindings.h"

namespace halfbyte::python {
namespace {

using runtime::Event, runtime::Scheduler;

/// With a decode step and some error in the estimate, a stream still waits under 0.2 s.
constexpr double kMostStallSeconds = 0.12;

auto pairs_of(const std::vector<TokenLogprobs>& tokens) {
  std::vector<std::pair<float, std::vector<std::pair<int32_t, float>>>> pairs;
  pairs.reserve(tokens.size());
  for (const TokenLogprobs& token : tokens) pairs.emplace_back(token.logprob, token.top);
  return pairs;
}

std::string message_of(const Event& event) {
  try {
    if (event.error) std::rethrow_exception(event.error);
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

Json counters_of(const Scheduler& scheduler) {
  const runtime::Counters now = scheduler.counters();
  return Json::Object{{"waiting", now.waiting},
                      {"running", now.running},
                      {"cache_bytes", now.cache_bytes},
                      {"cache_budget_bytes", now.cache_budget_bytes},
                      {"cached_tokens", now.cached_tokens},
                      {"steps", now.steps},
                      {"prompt_tokens", now.prompt_tokens},
                      {"reused_tokens", now.reused_tokens},
                      {"generated_tokens", now.generated_tokens},
                      {"drafted_tokens", now.drafted_tokens},
                      {"accepted_drafts", now.accepted_drafts},
                      {"preemptions", now.preemptions},
                      {"evictions", now.evictions},
                      {"recorded_graphs", now.recorded_graphs}};
}

const Bindings kScheduler([](nb::module_& module) {
  nb::class_<Event>(module, "SchedulerEvent")
      .def_ro("request", &Event::request)
      .def_ro("ids", &Event::ids)
      .def_prop_ro("logprobs", [](const Event& self) { return pairs_of(self.logprobs); })
      .def_prop_ro("prompt_logprobs", [](const Event& self) { return pairs_of(self.prompt_logprobs); })
      .def_ro("finish", &Event::finish)
      .def_prop_ro("error", &message_of)
      .def_ro("reused_tokens", &Event::reused_tokens);
  nb::class_<Scheduler>(module, "Scheduler")
      .def(
          "__init__",
          [](Scheduler* self, runtime::ResidentModel& model, int64_t max_sequences, int64_t cache_bytes,
             std::optional<int64_t> drafts) {
            new (self) Scheduler(model, {.sequences = max_sequences,
                                         .cache_bytes = cache_bytes,
                                         .serves_chats = true,
                                         .uses_draft_head = runtime::wants_draft_head(model, drafts),
                                         .most_stall_seconds = kMostStallSeconds});
          },
          nb::arg("model"), nb::arg("max_sequences") = 16, nb::arg("cache_bytes") = 0, nb::arg("drafts") = nb::none(),
          nb::keep_alive<1, 2>(), ReleaseGil())
      .def_prop_ro("max_context", &Scheduler::max_context)
      .def("submit", &Scheduler::submit, nb::arg("prompt_ids"), nb::arg("settings"))
      .def("cancel", &Scheduler::cancel, nb::arg("request"))
      .def("has_work", &Scheduler::has_work)
      .def("counters", &counters_of)
      .def("step", &Scheduler::step, ReleaseGil())
      .def(
          "run", [](Scheduler& self, int eventfd) { self.run([eventfd] { eventfd_write(eventfd, 1); }); },
          nb::arg("eventfd"), ReleaseGil())
      .def("take_events", &Scheduler::take_events)
      .def("stop", &Scheduler::stop);
});

}  // namespace
}  // namespace halfbyte::python
