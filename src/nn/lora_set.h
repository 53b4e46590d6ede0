#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "nn/adapter.h"

namespace halfbyte::nn {

/// The LoRAs that a language model is loaded with. A module finds its layer whatever wrappers stand before "layers.N.".
class LoraSet {
 public:
  /// Reads a LoRA or a LoKr. Refuses any tensor that is not a factor or an alpha.
  void add(const std::string& path, double strength);

  /// The updates of the layer `name`, whose weight has this shape.
  std::vector<LowRank> take(std::string_view name, const Shape& shape);
  /// Throws, naming it, if a module belongs to no layer of the model at `model_path`.
  void require_all_taken(const std::string& model_path) const;

 private:
  struct Module {
    std::string path;
    std::string name;
    LowRank update;
    bool is_taken = false;
  };

  std::vector<Module> modules_;
};

}  // namespace halfbyte::nn
