// What the user chooses about a run. Strings stop here: each choice has `name_of` and a parser that lists the names.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/device.h"
#include "core/dtype.h"

namespace halfbyte {

enum class Precision : uint8_t { w4a16, w4a8, w4a4 };

/// How one linear layer rounds its operands. `kernels/recipes.h` has the formulas.
enum class Recipe : uint8_t { wide, int8_block, int8_hadamard, e4m3_token, nvfp4, mxfp4 };

/// `best` uses all that the machine has; `portable` leaves out what is special to one GPU or instruction set;
/// `generic` is the untuned GPU code; `reference` is plain loops on the CPU.
enum class KernelSet : uint8_t { best, portable, generic, reference };

/// Operands of unmasked attention: as they come; 8-bit QK; 8-bit QK and PV.
enum class AttentionMode : uint8_t { exact, int8, int8_fp8 };

/// Work that may be joined into one kernel. No switch changes a bit of the result.
struct Fusions {
  bool modulate = true;       ///< a norm, with its modulation, writes a linear layer's quantised input
  bool swiglu = true;         ///< so do gates; SwiGLU may also run in the epilogue of the GEMM before it
  bool lora_producer = true;  ///< both stay fused while an adapter reads the unquantised rows
};

struct Options {
  Device device{};
  DType dtype = DType::f32;  ///< of activations: f32 or bf16
  Precision precision = Precision::w4a16;
  Recipe eight_bit_recipe = Recipe::int8_block;  ///< what w4a8 means
  KernelSet kernels = KernelSet::best;
  AttentionMode attention = AttentionMode::exact;
  Fusions fusions{};
  int threads = 0;               ///< 0 for every core
  bool fp8_cache = false;        ///< DeepSeek-V4 keeps its cache rows in E4M3
  int64_t max_memory_bytes = 0;  ///< of a language model's weights on the device; 0 for no limit
};

std::string_view name_of(Precision precision);
std::string_view name_of(Recipe recipe);
std::string_view name_of(KernelSet kernels);
std::string_view name_of(AttentionMode mode);

DType parse_activation_dtype(std::string_view text);
Precision parse_precision(std::string_view text);
Recipe parse_eight_bit_recipe(std::string_view text);
KernelSet parse_kernel_set(std::string_view text);
AttentionMode parse_attention_mode(std::string_view text);

}  // namespace halfbyte
