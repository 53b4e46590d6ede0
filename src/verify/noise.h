// How far a correct run lies from the exact one. Every figure is an RMS error relative to the values' own RMS.
#pragma once

#include <optional>
#include <string>

#include "core/options.h"
#include "halfbyte/load_options.h"
#include "io/trace_source.h"

namespace halfbyte::verify {

/// The arithmetic of the run that is judged.
struct Numbers {
  DType dtype = DType::f32;
  Precision precision = Precision::w4a16;
  std::optional<Recipe> recipe{};  ///< of w4a8, if known
  AttentionMode attention = AttentionMode::exact;
  bool fp8_cache = false;

  bool operator==(const Numbers&) const = default;
};

/// Hopper's FP8 tensor cores keep about 14 bits of a sum between promotions to f32.
constexpr double kFp8SumNoise = 0x1p-11;

/// Of one step of a model that computes in `dtype`. 0 for integers.
double step_noise(DType dtype);
/// Of a linear layer, from the quantising of its operands.
double quantizing_noise(const Numbers& numbers);
/// Of q and k, and of the result, in an attention mode.
double score_noise(AttentionMode mode);
double mixing_noise(AttentionMode mode);

/// Whichever of two types rounds more.
DType coarser(DType first, DType second);
bool is_eight_bit_float(DType dtype);

/// The type that a stage was rounded to: as stored, or bf16 or f16 if its first rows all fit that.
DType rounded_type(const io::TraceSource& source, const io::TraceStage& stage);

/// What a trace's metadata says about its run.
Numbers declared_numbers(const io::TraceSource& source);
/// `numbers`, but for what the user said.
Numbers chosen_numbers(const LoadOptions& asked, Numbers numbers);

}  // namespace halfbyte::verify
