#include "jobs/compare/blocks.h"

#include <numeric>

#include "core/error.h"
#include "models/qwen/config.h"
#include "ops/attention.h"

namespace halfbyte::jobs::compare {
namespace {

namespace h3 = models::h3;
using enum Step::Kind;

Step linear_step(const std::string& name, const std::string& input, std::vector<LinearWeights> parts) {
  return {.name = name, .kind = linear, .inputs = {input}, .parts = std::move(parts)};
}

std::string qwen_prefix(const io::Checkpoint& checkpoint, int64_t index) {
  return cat(checkpoint.has_layer("embed_tokens") ? "" : "model.", "layers.", index, ".");
}

}  // namespace

Graph h3_block(const h3::Reader& reader, int64_t index, const Tensor& hidden, const Tensor& positions,
               const Tensor& time, const std::vector<int32_t>& adaln_rows, ThreadPool& threads) {
  const h3::Config& config = reader.config();
  const std::string prefix = h3::block_prefix(index);
  const auto gain = [&](std::string_view name) { return reader.gain(cat(prefix, name)); };
  const auto layer = [&](std::string_view name) { return reader.linear(cat(prefix, name), threads); };
  return {.steps = {linear_step("adaln", "time", layer(h3::kAdaln)),
                    {"norm1", norm, {kBlockInput, "adaln"}, 0, gain("norm1"), config.norm_eps},
                    linear_step("qkv", "norm1", layer("attn.qkv_proj")),
                    {"q", band, {"qkv"}, 0, gain("attn.q_norm"), config.qk_norm_eps},
                    {"k", band, {"qkv"}, 1, gain("attn.k_norm"), config.qk_norm_eps},
                    {"v", band, {"qkv"}, 2},
                    {"mixed", attention, {"q", "k", "v"}},
                    linear_step("attention", "mixed", layer("attn.out_proj")),
                    {"post_attention", residual, {kBlockInput, "attention", "adaln"}, 2},
                    {"norm2", norm, {"post_attention", "adaln"}, 3, gain("norm2"), config.norm_eps},
                    linear_step("fc1", "norm2", layer("mlp.fc1")),
                    {"activated", swiglu, {"fc1"}},
                    linear_step("fc2", "activated", layer("mlp.fc2")),
                    {"out", residual, {"post_attention", "fc2", "adaln"}, 5}},
          .given = {{kBlockInput, hidden}, {"time", time}},
          .head_dim = config.head_dim,
          .query_heads = config.heads,
          .key_heads = config.heads,
          .rotation = h3::rope_rotation(positions, reader.rope_frequencies(), threads),
          .adaln_rows = adaln_rows};
}

Graph qwen_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index, const Tensor& hidden) {
  const auto config = models::qwen::Config::read(checkpoint.config());
  require(index < config.layers(), checkpoint.path(), " has no layer ", index, ": its last is ", config.layers() - 1);
  const std::string prefix = qwen_prefix(checkpoint, index);
  const auto gain = [&](const char* name, int64_t size) {
    return checkpoint.floats(prefix + name + ".weight", {size});
  };
  const auto head_gain = [&](const char* name) { return config.head_norms ? gain(name, config.head_dim) : Tensor(); };
  const auto part = [&](const char* name, int64_t rows, int64_t cols) {
    return checkpoint.linear(prefix + name, ctx.threads(), {rows, cols});
  };
  const int64_t width = config.hidden;
  const int64_t queries = config.query_heads * config.head_dim;
  const int64_t keys = config.key_heads * config.head_dim;
  std::vector<int32_t> positions(hidden.rows());
  std::iota(positions.begin(), positions.end(), 0);
  const Tensor rotation =
      ctx.download(ops::rope_table(ctx, Tensor::from(positions).to(ctx.device()),
                                   Tensor::from(config.rope.frequencies).to(ctx.device()), config.rope.amplitude));
  return {.steps = {{"norm1", norm, {kBlockInput}, 0, gain("input_layernorm", width), config.eps},
                    linear_step("qkv", "norm1",
                                {part("self_attn.q_proj", queries, width), part("self_attn.k_proj", keys, width),
                                 part("self_attn.v_proj", keys, width)}),
                    {"q", band, {"qkv"}, 0, head_gain("self_attn.q_norm"), config.eps},
                    {"k", band, {"qkv"}, 1, head_gain("self_attn.k_norm"), config.eps},
                    {"v", band, {"qkv"}, 2},
                    {"attention", attention, {"q", "k", "v"}},
                    linear_step("attention_out", "attention", {part("self_attn.o_proj", width, queries)}),
                    {"post_attention", residual, {kBlockInput, "attention_out"}},
                    {"norm2", norm, {"post_attention"}, 0, gain("post_attention_layernorm", width), config.eps},
                    linear_step("fc1", "norm2",
                                {part("mlp.gate_proj", config.intermediate, width),
                                 part("mlp.up_proj", config.intermediate, width)}),
                    {"activated", swiglu, {"fc1"}},
                    linear_step("fc2", "activated", {part("mlp.down_proj", width, config.intermediate)}),
                    {"out", residual, {"post_attention", "fc2"}}},
          .given = {{kBlockInput, hidden}},
          .head_dim = config.head_dim,
          .query_heads = config.query_heads,
          .key_heads = config.key_heads,
          .rotation = rotation,
          .is_causal = true,
          .window = config.windows[index]};
}

std::vector<int64_t> qwen_layers(const io::Checkpoint& checkpoint) {
  std::vector<int64_t> held;
  const int64_t count = models::qwen::Config::read(checkpoint.config()).layers();
  for (int64_t index = 0; index < count; ++index) {
    if (checkpoint.has_layer(qwen_prefix(checkpoint, index) + "self_attn.q_proj")) held.push_back(index);
  }
  return held;
}

}  // namespace halfbyte::jobs::compare
