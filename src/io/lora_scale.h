// The factor of an adapter's update. docs/reference/adapters.md gives the rules.
#pragma once

#include "io/lora.h"
#include "io/module_patterns.h"

namespace halfbyte::io {

class LoraScales {
 public:
  /// `lora` has its settings and modules. `chosen` is the user's alpha for every module.
  LoraScales(const LoraFile& lora, std::optional<double> chosen);

  /// Sets `scale` and `scale_source` of a module with factors. Throws where the file contradicts itself.
  void apply(LoraModule& module);
  /// The rank that the settings declare for it.
  std::optional<LoraSetting> rank_of(const LoraModule& module);

 private:
  using Setting = std::optional<LoraSetting>;
  /// What the settings say for the modules of one component.
  struct Declared {
    std::vector<LoraSetting> alphas;
    Setting rank;
    Setting alpha_pattern;
    Setting rank_pattern;
    bool is_rslora = false;
  };

  const Declared& declared_for(const LoraModule& module);
  Setting match(const Setting& patterns, const LoraModule& module);
  Setting alpha_of(const LoraModule& module);
  void apply_declared(LoraModule& module, const LoraSetting& alpha);
  void apply_to_full_lokr(LoraModule& module) const;
  void apply_own(LoraModule& module);

  const LoraFile& lora_;
  std::optional<double> chosen_;
  bool has_alpha_tensors_ = false;
  bool is_peft_lokr_ = false;
  Setting baked_;
  Setting mlx_;
  Setting multiplier_;
  std::map<std::string, Declared> components_;
  ModulePatterns patterns_;
};

}  // namespace halfbyte::io
