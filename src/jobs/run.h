// What every job shares: the user's choices, and the description of the run.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/context.h"
#include "core/json.h"
#include "core/progress.h"

namespace halfbyte::jobs {

/// What the user asked for, in the words of the command line. What is left open takes a default.
struct Choices {
  std::optional<std::string> device{};
  std::optional<std::string> dtype{};
  std::optional<std::string> precision{};
  std::optional<std::string> recipe{};
  std::optional<std::string> kernels{};
  std::optional<std::string> attention{};
  std::optional<std::string> layout{};      ///< settles a checkpoint whose tensors fit several dialects
  int threads = 0;                          ///< 0 for every core
  std::optional<std::string> qkv_order{};   ///< of H3's fused rows
  std::optional<std::string> max_memory{};  ///< such as "8G"
  bool fp8_cache = false;
};

/// What open choices become on each kind of device.
struct Defaults {
  struct Numbers {
    DType dtype = DType::f32;
    Precision precision = Precision::w4a16;
    Recipe eight_bit_recipe = Recipe::int8_block;
  };
  Numbers cpu{};
  Numbers gpu{DType::bf16, Precision::w4a16, Recipe::e4m3_token};
};

/// The device defaults to `auto`, or to the CPU for the reference kernels. A recipe alone implies w4a8.
/// Throws for an unknown name, a contradiction or a GPU that cannot be used.
Options resolve_as_asked(const Choices& choices, const Defaults& defaults = {});

/// The same, without what fails the card's self-check (`doctor/self_check.h`). Every job starts from this.
Options resolve(const Choices& choices, const Defaults& defaults = {});

/// How the work on `ctx` so far has run: `device`, `card` (on a GPU), `threads`, `dtype`, `precision`, the distinct
/// `recipes` among those given, the set of `kernels` and the ones `used`. Every job's report has this under "run".
Json describe_run(Context& ctx, std::vector<Recipe> recipes);

}  // namespace halfbyte::jobs
