#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/deepseek_v4/config.h"
#include "models/deepseek_v4/reader.h"
#include "nn/moe.h"

namespace halfbyte::models::deepseek_v4 {

/// The names in the files of one layer's routed matrices. `reader` stands under "layers.N.ffn.", here and below.
std::vector<std::string> routed_layers(const Reader& reader, const Config& config);

/// With a cache, the routed experts stay in the files until tokens ask for them.
nn::Moe load_moe(const Reader& reader, const Config& config, const LayerConfig& layer,
                 const std::shared_ptr<nn::ExpertCache>& cache);

}  // namespace halfbyte::models::deepseek_v4
