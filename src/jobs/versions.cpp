#include "jobs/versions.h"

#include "core/gpu.h"

namespace halfbyte::jobs {

Json versions(const Context& ctx) {
  Json all = Json::Object{{"halfbyte", HALFBYTE_VERSION}, {"compiler", __VERSION__}};
  if (!ctx.device().is_gpu()) return all;
  if (gpu::platform() == gpu::Platform::hip) {
    all.set("hip", gpu::versions().runtime);
    all.set("hip_runtime", gpu::versions().driver);
    all.set("architecture", ctx.gpu().architecture);
    return all;
  }
  all.set("cuda", gpu::versions().runtime);
  all.set("cuda_driver", gpu::versions().driver);
  all.set("compute_capability", ctx.gpu().capability);
  return all;
}

}  // namespace halfbyte::jobs
