#include "kernels/cpu/instruction_sets.h"

#include <array>
#include <optional>

#include "core/error.h"
#include "kernels/cpu/routines.h"

namespace halfbyte::kernels::cpu {
namespace {

struct Choice {
  std::optional<InstructionSet> set;
};

// Null for a set that cannot run here.
const Routines* find_routines(InstructionSet set) {
#ifdef HB_X86
  // These also ask whether the system saves the registers. Every processor with AVX2 and FMA has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512vnni");
  if (set == InstructionSet::avx2 && has_avx2) return &avx2::kRoutines;
  if (set == InstructionSet::avx512 && has_avx512) return &avx512::kRoutines;
#endif
  return set == InstructionSet::portable ? &portable::kRoutines : nullptr;
}

InstructionSet widest_available() {
  for (const InstructionSet set : {InstructionSet::avx512, InstructionSet::avx2}) {
    if (is_available(set)) return set;
  }
  return InstructionSet::portable;
}

}  // namespace

std::string_view name_of(InstructionSet set) {
  return std::array{"portable", "avx2", "avx512"}.at(static_cast<size_t>(set));
}

bool is_available(InstructionSet set) { return find_routines(set) != nullptr; }

InstructionSet instruction_set(Context& ctx) {
  std::optional<InstructionSet>& set = ctx.backend_state<Choice>().set;
  if (!set) set = ctx.options().kernels == KernelSet::best ? widest_available() : InstructionSet::portable;
  return *set;
}

void use_instruction_set(Context& ctx, InstructionSet set) {
  require(is_available(set), "this processor or this build lacks ", name_of(set));
  ctx.backend_state<Choice>().set = set;
}

const Routines& routines(Context& ctx) { return *find_routines(instruction_set(ctx)); }

}  // namespace halfbyte::kernels::cpu
