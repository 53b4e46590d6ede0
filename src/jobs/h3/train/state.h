// All that a run needs to go on, in one safetensors file that replaces the last one whole.
#pragma once

#include <string>

#include "core/json.h"
#include "models/h3/trained_lora.h"
#include "nn/adamw.h"

namespace halfbyte::jobs {

/// The file's metadata. Its tensors are each factor of the LoRA and its two moments.
struct TrainState {
  int64_t steps_done = 0;
  Json settings{};  ///< complete
  Json origin{};    ///< `model` and `data`, as digests, and the clips of a step as `batch`
  Json inputs{};    ///< see `Trainer::save`; null in a state of 0.1.0
};

/// Throws for another kind of file, or a format that is newer than this build.
TrainState read_train_state(const std::string& path);

void save_train_state(const std::string& path, const TrainState& state, const models::h3::TrainedLora& lora,
                      const nn::AdamW& optimizer);

/// Gives `lora` its values on the host, and `optimizer` its state.
void load_train_tensors(const std::string& path, const models::h3::TrainedLora& lora, nn::AdamW& optimizer);

}  // namespace halfbyte::jobs
