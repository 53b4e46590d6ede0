#include "halfbyte/train.h"

#include "api/choices.h"
#include "jobs/families.h"
#include "jobs/train/probe.h"

namespace halfbyte {

TrainingProbeResult probe_training(const std::string& model, const TrainingProbeOptions& probe,
                                   const LoadOptions& options) {
  jobs::Choices choices = api::choices_of(options);
  choices.qkv_order = api::given(probe.qkv_order);
  const Json report = jobs::probe_training(jobs::open_checkpoint(model, choices, io::Shards::some), choices,
                                           {probe.output, probe.block, probe.seed});
  return {report["passed"].boolean(), report.dump()};
}

}  // namespace halfbyte
