// What an H3 adapter declares about its rows and about sampling.
#pragma once

#include <optional>
#include <vector>

#include "models/h3/modules.h"

namespace halfbyte::io {
class LoraSettings;
}  // namespace halfbyte::io

namespace halfbyte::models::h3 {

/// The settings that an adapter was distilled for. What it does not declare is absent.
struct DeclaredSampling {
  std::vector<double> levels{};  ///< one for each step, before the shift, falling within (0, 1]
  std::optional<int64_t> steps{};
  std::optional<double> shift_video{};
  std::optional<double> shift_audio{};
  std::optional<double> vsa_sparsity{};
};

/// `heads` is the size of the adapter's banks, or 0. Throws, naming it, for a setting that cannot be followed.
DeclaredSampling declared_sampling(const io::LoraSettings& settings, int64_t heads);

/// Of the rows of a fused B.
std::optional<QkvOrder> declared_qkv_order(const io::LoraSettings& settings);

/// True if fc1's rows are [gate; value] although they have diffusers' name, as SimpleTuner may train them.
bool declares_gate_first(const io::LoraSettings& settings);

}  // namespace halfbyte::models::h3
