#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
#include "nn/adapter.h"

namespace halfbyte::nn {

/// The LoRAs that a language model is loaded with. A module finds its layer whatever wrappers stand before "layers.N.".
class LoraSet {
 public:
  /// Reads a LoRA or a LoKr. Refuses any tensor that is not a factor, an alpha or a copy of the head or embedding.
  void add(const std::string& path, double strength, ThreadPool& threads);

  /// The updates of the layer `name`, whose weight has this shape.
  std::vector<LowRank> take(std::string_view name, const Shape& shape);
  /// Throws, naming it, if a module belongs to no layer of `model`, or if a copy differs from the model's own.
  void require_all_taken(const io::Checkpoint& model, ThreadPool& threads) const;

 private:
  struct Module {
    std::string path;
    std::string name;
    std::string plain_name;
    LowRank update;
    bool is_taken = false;
  };

  /// PEFT saves the head beside a LoRA on it, and the embedding too where it cannot rule out a change.
  struct Copy {
    std::string path;
    std::string key;
  };

  std::vector<Module> modules_;
  std::vector<Copy> copies_;
};

}  // namespace halfbyte::nn
