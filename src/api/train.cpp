#include "halfbyte/train.h"

#include "jobs/h3/train/probe.h"
#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte {

TrainingProbeResult probe_training(const std::string& model, const LoadOptions& options,
                                   const TrainingProbeOptions& probe) {
  const Json report = jobs::probe_training(runtime::open_checkpoint(model, options, io::Shards::some), options,
                                           {probe.output, probe.block, probe.seed});
  return {report["passed"].boolean(), report.dump()};
}

}  // namespace halfbyte
