#include "verify/noise.h"

#include <algorithm>
#include <cmath>

#include "core/json.h"
#include "core/scalar.h"
#include "runtime/options.h"

namespace halfbyte::verify {
namespace {

/// Rounding to `bits` of significand errs evenly over one step, and values spread evenly over a binade's logarithm.
double one_rounding(int bits) { return 0.425 * std::ldexp(1.0, -bits); }

/// An eager runtime rounds up to four times in a step: modulation does, and so does a GEMM on decoded weights.
constexpr double kRoundingsInStep = 4;
/// In f32 the order of a sum counts for more than its last rounding. The widest layers have this many terms.
constexpr double kTermsInSum = 16384;

}  // namespace

double step_noise(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::f32:
      return one_rounding(24) * std::sqrt(kRoundingsInStep * kTermsInSum);
    case DType::f16:
      return one_rounding(11) * std::sqrt(kRoundingsInStep);
    case DType::bf16:
      return one_rounding(8) * std::sqrt(kRoundingsInStep);
    case DType::e4m3:
      return one_rounding(4);
    case DType::e5m2:
      return one_rounding(3);
    default:
      return 0;
  }
}

double quantizing_noise(const Numbers& numbers) {
  // Of normal values: NVFP4 loses 0.095 and MXFP4 0.115. Int8 has steps of 1 / 127 of a largest value near 4 sigma.
  constexpr double kFp4 = 0.115;
  const double int8 = 4.0 / 127 / std::sqrt(12.0);
  if (numbers.precision != Precision::w4a8) return numbers.precision == Precision::w4a4 ? kFp4 : 0;
  if (numbers.recipe == Recipe::int8_block) return int8;
  // The other two round the weights as well.
  return std::sqrt(2.0) * (numbers.recipe == Recipe::int8_hadamard ? int8 : one_rounding(4));
}

double score_noise(AttentionMode mode) {
  return mode == AttentionMode::exact ? 0 : quantizing_noise({DType::f32, Precision::w4a8, Recipe::int8_hadamard});
}

double mixing_noise(AttentionMode mode) {
  return mode == AttentionMode::int8_fp8 ? quantizing_noise({DType::f32, Precision::w4a8, Recipe::e4m3_token}) : 0;
}

DType coarser(DType first, DType second) { return step_noise(second) > step_noise(first) ? second : first; }

bool is_eight_bit_float(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

DType rounded_type(const io::TraceSource& source, const io::TraceStage& stage) {
  constexpr int64_t kSample = 4096;
  constexpr int64_t kEnoughFractions = 8;
  if (stage.dtype != DType::f32 && stage.dtype != DType::f64) return stage.dtype;
  const int64_t rows = std::min(stage.rows(), ceil_div(kSample, std::max<int64_t>(stage.cols(), 1)));
  int64_t fractions = 0;
  bool fits_bf16 = true;
  bool fits_f16 = true;
  for (const float value : source.rows(stage.name, 0, rows).floats()) {
    if (!std::isfinite(value) || value == std::floor(value)) continue;
    ++fractions;
    fits_bf16 &= decode_bf16(encode_bf16(value)) == value;
    fits_f16 &= decode_f16(encode_f16(value)) == value;
  }
  if (fractions < kEnoughFractions || (!fits_bf16 && !fits_f16)) return DType::f32;
  return fits_bf16 ? DType::bf16 : DType::f16;
}

Numbers declared_numbers(const io::TraceSource& source) {
  Numbers numbers;
  const Json run = source.run();
  for (const DType dtype : {DType::bf16, DType::f16}) {
    if (run["dtype"].string_or("") == name_of(dtype)) numbers.dtype = dtype;
  }
  numbers.precision = parse_precision(run["precision"].string_or("w4a16"));
  numbers.attention = parse_attention_mode(run["attention"].string_or("exact"));
  numbers.fp8_cache = run["fp8_cache"].boolean_or(false);
  if (numbers.precision != Precision::w4a8 || run["recipes"].is_null()) return numbers;
  if (run["recipe"].is_string()) numbers.recipe = parse_eight_bit_recipe(run["recipe"].string());
  // A trace may lack the one that was asked for. It is listed before those that rotated layers take instead.
  for (const Json& recipe : run["recipes"].array()) {
    if (!numbers.recipe && recipe.string() != name_of(Recipe::wide))
      numbers.recipe = parse_eight_bit_recipe(recipe.string());
  }
  return numbers;
}

Numbers chosen_numbers(const LoadOptions& asked, Numbers numbers) {
  LoadOptions on_host = asked;
  on_host.device = "cpu";
  const Options options = runtime::resolve(on_host);
  if (!asked.dtype.empty()) numbers.dtype = options.dtype;
  if (!asked.precision.empty() || !asked.recipe.empty()) numbers.precision = options.precision;
  if (!asked.recipe.empty()) numbers.recipe = options.eight_bit_recipe;
  if (!asked.attention.empty()) numbers.attention = options.attention;
  numbers.fp8_cache |= asked.fp8_cache;
  return numbers;
}

}  // namespace halfbyte::verify
