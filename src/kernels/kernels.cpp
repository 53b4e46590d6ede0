#include "kernels/kernels.h"

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/gpu/gpu_kernels.h"
#include "kernels/reference/reference.h"

namespace halfbyte::kernels {
namespace {

struct Substitute {
  const Kernels* kernels = nullptr;
};

}  // namespace

void substitute(Context& ctx, const Kernels& kernels) { ctx.backend_state<Substitute>().kernels = &kernels; }

const Kernels& select(Context& ctx) {
  if (const Kernels* substituted = ctx.backend_state<Substitute>().kernels) return *substituted;
  const KernelSet set = ctx.options().kernels;
  if (ctx.device().is_gpu()) return gpu_kernels(set, ctx.card());
  static const Reference kReference;
  return set == KernelSet::reference ? kReference : cpu_kernels();
}

}  // namespace halfbyte::kernels
