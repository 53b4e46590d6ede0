#include "kernels/kernels.h"

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/gpu/gpu_kernels.h"
#include "kernels/reference/reference.h"

namespace halfbyte::kernels {

const Kernels& select(const Context& ctx) {
  const KernelSet set = ctx.options().kernels;
  if (ctx.device().is_gpu()) return gpu_kernels(set, ctx.card());
  static const Reference kReference;
  return set == KernelSet::reference ? kReference : cpu_kernels(set);
}

}  // namespace halfbyte::kernels
