// Operations that only one model family needs have a small interface of their own, beside `Kernels`:
//
//   class DeltaNetKernels {
//    public:
//     static const DeltaNetKernels& on_cpu(Tier tier);  // defined under reference/ or cpu/
//     static const DeltaNetKernels& on_gpu(Tier tier);  // defined under gpu/
//     virtual void step(...) const = 0;
//   };
#pragma once

#include "core/context.h"

namespace halfbyte::kernels {

/// The folder whose kernels run. Each hands what it does not cover to a plainer one on the same device:
///   reference <- cpu        generic <- sm80 <- sm90 or sm100        generic <- hip
enum class Tier : uint8_t { reference, cpu, generic, sm80, sm90, sm100, hip };

/// The tier that the context's device and options ask for.
Tier tier_of(const Context& ctx);
Tier tier_of(KernelSet kernels, const gpu::Properties& card);

template <class Interface>
const Interface& select(const Context& ctx) {
#ifdef HALFBYTE_WITH_GPU
  if (ctx.device().is_gpu()) return Interface::on_gpu(tier_of(ctx));
#endif
  return Interface::on_cpu(tier_of(ctx));
}

}  // namespace halfbyte::kernels
