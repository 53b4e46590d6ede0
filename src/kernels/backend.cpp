#include "kernels/backend.h"

#include <cstdio>
#include <set>

#include "core/error.h"
#include "kernels/cpu/cpu.h"
#include "kernels/recipes.h"

namespace halfbyte {

Prepared Prepared::copy(int index) const {
  const auto slice = [&](const Tensor& all) { return all.slice_rows(index * rows, (index + 1) * rows); };
  return {recipe, dtype, rows, cols, slice(values), slice(block_scales), slice(row_scales), source, {}, interleaved};
}

bool takes_recipe(const QuantMatrix& w, Recipe recipe) {
  if (recipe == Recipe::wide || is_fp4(w.format)) return true;
  // Quantisers take 16 columns at a time.
  if (w.format == Format::dense || w.cols % 16 != 0) return false;
  if (w.rotation_group != 0) return shares_rotation(w, recipe);
  if (recipe == Recipe::int8_hadamard) return w.block_cols % 16 == 0 && !is_packed_int(w.format);
  return recipe == Recipe::e4m3_token && w.format == Format::fp8 && w.codes.dtype() != DType::e5m2 && w.block_cols == 0;
}

bool shares_rotation(const QuantMatrix& w, Recipe recipe) {
  return recipe == Recipe::int8_hadamard && is_integer(w.format) && w.rotation_group == kHadamardGroup;
}

}  // namespace halfbyte

namespace halfbyte::kernels {
namespace {

struct State {
  const Backend* backend = nullptr;
  bool forbids_fallbacks = false;
  std::set<std::string> announced;
};

const Backend& resolve(const Context& ctx) {
  static const Reference kReference;
  static const cpu::Cpu kCpu;
  if (ctx.device().is_gpu()) return gpu_backend(tier_of(ctx.options().kernels, ctx.gpu()));
  return ctx.options().kernels == KernelSet::reference ? kReference : kCpu;
}

}  // namespace

Tier tier_of(KernelSet kernels, const gpu::Properties& gpu) {
  if (kernels == KernelSet::generic) return Tier::generic;
  if (gpu.capability == 0) return Tier::hip;
  if (kernels != KernelSet::best || gpu.capability < 90) return Tier::sm80;
  if (gpu.capability > 90) return Tier::sm100;
  return kWithSm90 ? Tier::sm90 : Tier::sm80;
}

const Backend& backend(Context& ctx) {
  const Backend*& chosen = ctx.backend_state<State>().backend;
  if (chosen == nullptr) chosen = &resolve(ctx);
  return *chosen;
}

void substitute(Context& ctx, const Backend& replacement) { ctx.backend_state<State>().backend = &replacement; }

void announce_fallback(std::string_view gpu, std::string_view what, std::string_view why, std::string_view instead) {
  const std::string line = cat("halfbyte: ", what, " failed on ", gpu, " (", why, "). Using ", instead,
                               " instead. Please send us the report of `halfbyte doctor`.\n");
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

void fall_back(Context& ctx, std::string_view what, std::string_view why, std::string_view instead) {
  auto& state = ctx.backend_state<State>();
  require(!state.forbids_fallbacks, why);
  if (state.announced.emplace(what).second) announce_fallback(ctx.gpu().name, what, why, instead);
}

void forbid_fallbacks(Context& ctx) { ctx.backend_state<State>().forbids_fallbacks = true; }

}  // namespace halfbyte::kernels
