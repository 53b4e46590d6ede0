#pragma once

#include <string>
#include <vector>

#include "core/json.h"
#include "io/tensor_files.h"

namespace halfbyte::io {

/// The files that travel with a model's weights, relative to its folder: the tokenizer, chat templates, generation and
/// processor settings, the licence and the model's own code. Not the configs that describe the weights.
std::vector<std::string> side_files(const TensorFiles& files);

/// Writes the largest double as Python's `Infinity`, from which `Json::parse` made it.
std::string dump_config(const Json& config);

/// "model", or "diffusion_pytorch_model" for weights that diffusers looks for under that name.
std::string weights_stem(const TensorFiles& files);

}  // namespace halfbyte::io
