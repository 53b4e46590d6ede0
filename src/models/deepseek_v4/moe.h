#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/deepseek_v4/config.h"
#include "models/deepseek_v4/reader.h"
#include "nn/expert_linear.h"
#include "nn/probe.h"

namespace halfbyte::models::deepseek_v4 {

/// The names in the files of one layer's routed matrices. `reader` stands under "layers.N.ffn.", here and below.
std::vector<std::string> routed_layers(const Reader& reader, const Config& config);

/// A layer's routed experts and its shared one. Its stages:
///
///   expert_choices  i32 [rows, experts_per_token]   may be replaced
///   router          f32 [rows, experts]             dense view of the weights; 0 for an expert that is not chosen
///   moe_out         [rows, hidden]
class Moe {
 public:
  /// With a cache, the routed experts stay in the files until rows ask for them.
  Moe(const Reader& reader, const Config& config, const LayerConfig& layer,
      const std::shared_ptr<nn::ExpertCache>& cache);

  /// x: [rows, hidden].  ids: i32 [rows], the rows' tokens.
  Tensor forward(Context& ctx, const Tensor& x, const Tensor& ids, const nn::Probe& probe) const;

 private:
  Routing route(Context& ctx, const Tensor& x, const Tensor& ids, const nn::Probe& probe) const;

  float limit_;
  nn::Linear gate_;
  Router router_;
  nn::ExpertLinear gate_up_;
  nn::ExpertLinear down_;
  nn::Linear shared_gate_up_;
  nn::Linear shared_down_;
};

}  // namespace halfbyte::models::deepseek_v4
