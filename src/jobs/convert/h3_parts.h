// ComfyUI knows MiniMax-H3's parts by their tensors' names alone, and reads no config.
#pragma once

#include "jobs/convert/plan.h"
#include "models/h3/qkv_order.h"

namespace halfbyte::jobs {

/// Absent unless `source` is an H3 denoiser with fused q, k and v.
std::optional<models::h3::QkvVerdict> judge_h3(const io::Checkpoint& source, const ConvertOptions& options);

/// If `source` is a part of H3, gives `plan` the names and rows that ComfyUI loads, where the output is `for_comfy`.
/// Any output says truly how its QKV rows run, or this throws.
void arrange_h3(const io::Checkpoint& source, const std::optional<models::h3::QkvVerdict>& verdict, bool for_comfy,
                ConvertPlan& plan);

}  // namespace halfbyte::jobs
