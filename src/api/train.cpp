#include "halfbyte/train.h"

#include "jobs/families.h"
#include "jobs/h3/train/probe.h"

namespace halfbyte {

TrainingProbeResult probe_training(const std::string& model, const LoadOptions& options,
                                   const TrainingProbeOptions& probe) {
  const Json report = jobs::probe_training(jobs::open_checkpoint(model, options, io::Shards::some), options,
                                           {probe.output, probe.block, probe.seed});
  return {report["passed"].boolean(), report.dump()};
}

}  // namespace halfbyte
