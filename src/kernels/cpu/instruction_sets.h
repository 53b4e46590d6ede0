#pragma once

#include <cstdint>
#include <string_view>

#include "core/context.h"

namespace halfbyte::kernels::cpu {

/// `avx2` includes FMA and F16C; `avx512` includes F, BW, DQ, VL and VNNI.
enum class InstructionSet : uint8_t { portable, avx2, avx512 };

std::string_view name_of(InstructionSet set);

/// True if this build has the set and this processor and system can run it.
bool is_available(InstructionSet set);

/// What the context's kernels use: the widest available set for `KernelSet::best`, and otherwise `portable`.
InstructionSet instruction_set(Context& ctx);

/// Overrides that choice, so that one machine can test every set it has. Throws unless `set` is available.
void use_instruction_set(Context& ctx, InstructionSet set);

struct Routines;
const Routines& routines(Context& ctx);

}  // namespace halfbyte::kernels::cpu
