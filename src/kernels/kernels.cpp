#include "kernels/kernels.h"

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/gpu/gpu_kernels.h"
#include "kernels/reference/reference.h"
#include "kernels/tiers.h"
#include "kernels/with_sm90.h"

namespace halfbyte {

Prepared Prepared::copy(int index) const {
  const auto slice = [&](const Tensor& all) { return all.slice_rows(index * rows, (index + 1) * rows); };
  return {recipe, dtype, rows, cols, slice(values), slice(block_scales), slice(row_scales), source, {}, interleaved};
}

}  // namespace halfbyte

namespace halfbyte::kernels {
namespace {

struct Substitute {
  const Kernels* kernels = nullptr;
};

}  // namespace

Tier tier_of(const Context& ctx) {
  const KernelSet set = ctx.options().kernels;
  if (!ctx.device().is_gpu()) return set == KernelSet::reference ? Tier::reference : Tier::cpu;
  return tier_of(set, ctx.card());
}

Tier tier_of(KernelSet kernels, const gpu::Properties& card) {
  if (kernels == KernelSet::generic) return Tier::generic;
  if (card.capability == 0) return Tier::hip;
  if (kernels != KernelSet::best || card.capability < 90) return Tier::sm80;
  if (card.capability > 90) return Tier::sm100;
  return kWithSm90 ? Tier::sm90 : Tier::sm80;
}

void substitute(Context& ctx, const Kernels& kernels) { ctx.backend_state<Substitute>().kernels = &kernels; }

const Kernels& select(Context& ctx) {
  if (const Kernels* substituted = ctx.backend_state<Substitute>().kernels) return *substituted;
  if (ctx.device().is_gpu()) return gpu_kernels(tier_of(ctx));
  static const Reference kReference;
  return tier_of(ctx) == Tier::reference ? kReference : cpu_kernels();
}

}  // namespace halfbyte::kernels
