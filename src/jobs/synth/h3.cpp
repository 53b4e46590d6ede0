#include "jobs/synth/h3.h"

#include <cmath>
#include <numbers>

#include "core/error.h"
#include "models/h3/modules.h"

namespace halfbyte::jobs {
namespace {

using Kind = h3::Module::Kind;

constexpr float kBiasDeviation = 0.02F;
/// With these, shifts, scales and gates have a deviation of 0.36, of which 0.2 varies with time.
constexpr float kAdalnBiasDeviation = 0.3F;
constexpr float kAdalnWeightDeviation = 0.1F;
constexpr float kUpdateShare = 0.1F;

/// Smooth curves over time, as a real table's are.
Tensor time_table(const h3::Config& config) {
  Tensor table = Tensor::empty({config.time_table_rows, config.time_width}, DType::f32);
  for (int64_t row = 0; row < table.rows(); ++row) {
    const double time = static_cast<double>(row) / static_cast<double>(table.rows() - 1);
    for (int64_t k = 0; k < table.cols(); ++k)
      table.row<float>(row)[k] = static_cast<float>(std::cos(std::numbers::pi * static_cast<double>(k + 1) * time / 2));
  }
  return table;
}

bool is_block_layer(const h3::Module& module) {
  return module.name.starts_with("blocks.") && module.kind != Kind::gain && module.kind != Kind::adaln;
}

void add_dense_layer(const h3::Module& module, SynthInventory& inventory) {
  const bool is_adaln = module.kind == Kind::adaln;
  const DType dtype = is_adaln ? DType::f16 : module.kind == Kind::precise ? DType::f32 : DType::bf16;
  inventory.tensors.push_back({module.name + ".weight",
                               {module.rows, module.cols},
                               dtype,
                               0,
                               is_adaln ? kAdalnWeightDeviation : keeping_size(module.cols)});
  if (!module.has_bias()) return;
  inventory.tensors.push_back(
      {module.name + ".bias", {module.rows}, dtype, 0, is_adaln ? kAdalnBiasDeviation : kBiasDeviation});
}

}  // namespace

SynthInventory describe_h3(const h3::Config& config) {
  HB_ASSERT(config.is_pruned());
  SynthInventory inventory{.dialect = io::Dialect::comfy};
  const auto add_exact = [&](std::string_view name, const Tensor& values) {
    inventory.tensors.push_back(
        {.name = std::string(name), .shape = values.shape(), .dtype = DType::f32, .values = values});
  };
  add_exact(h3::kTimeTable, time_table(config));
  add_exact(h3::kRopeFrequencies, Tensor::from(h3::usual_rope_frequencies(config)));
  for (const h3::Module& module : h3::modules_of(config)) {
    if (module.kind == Kind::gain) {
      inventory.tensors.push_back(synth_gain(module.name, module.rows));
    } else if (is_block_layer(module)) {
      inventory.layers.push_back({module.name, module.rows, module.cols});
    } else {
      add_dense_layer(module, inventory);
    }
  }
  return inventory;
}

SynthInventory describe_h3_lora(const h3::Config& config, int64_t rank) {
  SynthInventory inventory{.dialect = io::Dialect::comfy};
  for (const h3::Module& module : h3::modules_of(config)) {
    if (!is_block_layer(module)) continue;
    const std::string name = "diffusion_model." + module.name;
    inventory.tensors.push_back(
        {name + ".lora_A.weight", {rank, module.cols}, DType::bf16, 0, keeping_size(module.cols)});
    inventory.tensors.push_back(
        {name + ".lora_B.weight", {module.rows, rank}, DType::bf16, 0, kUpdateShare * keeping_size(rank)});
  }
  return inventory;
}

}  // namespace halfbyte::jobs
