#include "jobs/families.h"

#include <array>

#include "core/error.h"
#include "models/deepseek_v4/model.h"
#include "models/h3/layout.h"
#include "models/qwen/model.h"

namespace halfbyte::jobs {
namespace {

// docs/precision.md has the measurements behind these.
constexpr Defaults kLanguageDefaults{.cpu = {DType::f32, Precision::w4a8, Recipe::int8_block},
                                     .gpu = {DType::bf16, Precision::w4a16, Recipe::e4m3_token}};
constexpr Defaults kH3Defaults{.cpu = {DType::f32, Precision::w4a8, Recipe::int8_block},
                               .gpu = {DType::bf16, Precision::w4a8, Recipe::int8_hadamard}};

constexpr std::array kFamilies{
    Family{"h3", "video", models::h3::is_h3, kH3Defaults},
    Family{"deepseek_v4", "language", models::deepseek_v4::is_deepseek_v4, kLanguageDefaults,
           models::deepseek_v4::load},
    Family{"llama", "language", models::qwen::is_llama, kLanguageDefaults, models::qwen::load},
    Family{"qwen3", "language", models::qwen::is_qwen3, kLanguageDefaults, models::qwen::load},
    Family{"qwen3_5", "language", models::qwen::is_qwen3_5, kLanguageDefaults, models::qwen::load},
};

}  // namespace

io::Checkpoint open_checkpoint(const std::string& path, const Choices& choices, io::Shards shards) {
  return io::Checkpoint(path, io::parse_layout(choices.layout.empty() ? "auto" : choices.layout), shards);
}

Defaults defaults_for(const io::Checkpoint& checkpoint, Defaults usual) {
  if (checkpoint.dialect() == io::Dialect::paroquant) usual.cpu.precision = usual.gpu.precision = Precision::w4a8;
  return usual;
}

void require_applicable(const Choices& choices, const io::Checkpoint& checkpoint) {
  const bool is_language = family_of(checkpoint).kind == "language";
  require(!is_language || (choices.attention.empty() && choices.qkv_order.empty()), checkpoint.path(),
          " is a language model, but attention and qkv_order are H3's options");
  if (models::deepseek_v4::is_deepseek_v4(checkpoint)) return;
  require(!choices.fp8_cache, checkpoint.path(), " is not DeepSeek-V4, which alone has an FP8 cache");
  require(!is_language || choices.max_memory.empty(), checkpoint.path(),
          " has no weights that can be streamed: max_memory is for H3 and DeepSeek-V4");
}

const Family& family_of(const io::Checkpoint& checkpoint) {
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.recognises(checkpoint)) return family;
    known += cat(known.empty() ? "" : ", ", family.name);
  }
  const Json& config = checkpoint.config();
  require(!config.is_null(), checkpoint.path(), " has no config.json beside its weights, and its tensors are of no ",
          "family that can run without one. The families are ", known);
  const Json& type = config.at("model_type");
  fail(type.where(), " is '", type.string(), "', but the families that can run are ", known);
}

}  // namespace halfbyte::jobs
