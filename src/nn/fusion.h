// Where fused and unfused paths part. Models describe their stages here and never choose.
#pragma once

#include <string_view>

#include "nn/linear.h"
#include "nn/probe.h"

namespace halfbyte::nn {

/// The names under which `Context::uses` lists the fusions that ran.
constexpr std::string_view kModulateFusion = "modulate_fusion";
constexpr std::string_view kSwigluFusion = "swiglu_fusion";
constexpr std::string_view kLoraProducerFusion = "lora_producer_fusion";

/// True, and noted as used, if the options let a producer of this kind run fused. Norms of whole rows follow
/// `Fusions::modulate`, and everything with a gate `Fusions::swiglu`.
bool take_fusion(Context& ctx, RowSource::Kind producer, bool has_adapter);

/// Names `rows` as a stage. They stay uncomputed unless the probe wants them.
RowSource stage(Context& ctx, const Probe& probe, std::string_view name, const RowSource& rows);

/// layer(x), where that is no stage.
Tensor project(Context& ctx, const Probe& probe, const Linear& layer, const Tensor& x);

/// layer(x) as the stage `name`.
Tensor apply_layer(Context& ctx, const Probe& probe, std::string_view name, const Linear& layer, const RowSource& x);

/// The same, with the rows of x for another layer to read.
LayerOutput apply_layer_keeping_input(Context& ctx, const Probe& probe, std::string_view name, const Linear& layer,
                                      const RowSource& x);

/// Two layers on the same rows, which are prepared once if both take them alike.
std::array<Tensor, 2> apply_layers(Context& ctx, const Probe& probe, std::string_view first_name, const Linear& first,
                                   std::string_view second_name, const Linear& second, const RowSource& x);

/// `ops::attention` as the stage `name`.
Tensor attention(Context& ctx, const Probe& probe, std::string_view name, const Heads& heads, AttentionOptions options);

/// `residual` applied to layer(x), with layer(x) as the stage `name`. `out` may be the residual's base.
Tensor add_layer(Context& ctx, const Probe& probe, std::string_view name, const Residual& residual, const Linear& layer,
                 const RowSource& x, const Tensor& out = {});

/// silu(gate) * value for [gate | value] = fc1(x), with the stages "fc1" and "activated".
RowSource swiglu(Context& ctx, const Probe& probe, const Linear& fc1, const RowSource& x);

/// Up to `count` heads of an attention call with as many for q as for k and v, from `first` on.
struct HeadRange {
  HeadRange(const Heads& all, const AttentionOptions& all_options, int64_t first, int64_t count);

  Tensor of(const Tensor& all) const { return all.slice_cols(begin, end); }

  int64_t begin;
  int64_t end;
  Heads heads;
  AttentionOptions options;
};

/// `attention` on `heads_at_once`, whose results replace their q, so that it needs little memory.
Tensor attention_in_place(Context& ctx, const Probe& probe, std::string_view name, const Heads& heads,
                          AttentionOptions options, int64_t heads_at_once);

}  // namespace halfbyte::nn
