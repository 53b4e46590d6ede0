#include "models/deepseek_v4/reader.h"

#include <array>
#include <utility>

#include "core/error.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

// Applied in order to a name with a dot at each end.
constexpr std::array kRenamings{
    Renaming{".embed.", ".embed_tokens."},
    Renaming{".hc_head_", ".hc_head.hc_"},
    Renaming{".hc_attn_", ".attn_hc."},
    Renaming{".hc_ffn_", ".ffn_hc."},
    Renaming{".attn_norm.", ".input_layernorm."},
    Renaming{".ffn_norm.", ".post_attention_layernorm."},
    Renaming{".attn.", ".self_attn."},
    Renaming{".ffn.", ".mlp."},
    Renaming{".compressor.norm.", ".compressor.kv_norm."},
    Renaming{".indexer.compressor.", ".indexer."},
    Renaming{".indexer.", ".compressor.indexer."},
    Renaming{".attn_sink.", ".sinks."},
    Renaming{".ape.", ".position_bias."},
    Renaming{".q_norm.", ".q_a_norm."},
    Renaming{".wq_a.", ".q_a_proj."},
    Renaming{".wq_b.", ".q_b_proj."},
    Renaming{".wkv.", ".kv_proj."},
    Renaming{".wgate.", ".gate_proj."},
    Renaming{".wo_a.", ".o_a_proj."},
    Renaming{".wo_b.", ".o_b_proj."},
    Renaming{".gate.bias.", ".gate.e_score_correction_bias."},
    Renaming{".w1.", ".gate_proj."},
    Renaming{".w3.", ".up_proj."},
    Renaming{".w2.", ".down_proj."},
};

constexpr std::string_view kModel = "model.";
// Newer versions of transformers have a `scorer`, and save nearly DeepSeek's names under "model.".
constexpr Renaming kScorer{".weights_proj", ".scorer.weights_proj"};
constexpr Renaming kSavedNorm{".attn.kv_norm.", ".attn.norm."};

std::string replaced(std::string text, const Renaming& renaming) {
  const size_t at = text.find(renaming.first);
  return at == std::string::npos ? text : text.replace(at, renaming.first.size(), renaming.second);
}

std::string restored(std::string text, const Renaming& renaming) {
  return replaced(std::move(text), {renaming.second, renaming.first});
}

}  // namespace

std::string transformers_name(std::string_view name) {
  if (name == "head" || name.starts_with("head.")) return cat("lm_", name);
  std::string dotted = cat(".", name, ".");
  for (const Renaming& renaming : kRenamings) dotted = replaced(std::move(dotted), renaming);
  return cat(kModel, dotted.substr(1, dotted.size() - 2));
}

TransformersNames::TransformersNames(const io::Checkpoint& checkpoint) {
  for (const auto* names : {&checkpoint.names(), &checkpoint.layers()}) {
    for (const std::string& stored : *names) {
      // It has either transformers' name already, or DeepSeek's.
      stored_[restored(stored, kScorer)] = stored;
      const std::string official = restored(stored.substr(stored.starts_with(kModel) ? kModel.size() : 0), kSavedNorm);
      stored_.emplace(transformers_name(official), stored);
    }
  }
}

std::string TransformersNames::stored_name(const std::string& name) const {
  const auto found = stored_.find(restored(name, kScorer));
  return found == stored_.end() ? name : found->second;
}

bool is_draft(std::string_view name) { return name.starts_with("mtp.") || name.starts_with("model.mtp."); }

Reader::Reader(Context& ctx, io::Checkpoint checkpoint, Loaded& loaded)
    : ctx_(&ctx), checkpoint_(std::move(checkpoint)), loaded_(&loaded) {}

Reader Reader::under(std::string_view prefix) const {
  Reader inner = *this;
  inner.prefix_ += prefix;
  return inner;
}

std::string Reader::stored_name(std::string_view name) const {
  const auto is_stored = [&](const std::string& stored) {
    return checkpoint_.has(stored) || checkpoint_.has_layer(stored);
  };
  std::string official = cat(prefix_, name);
  if (is_stored(official)) return official;
  std::string renamed = transformers_name(official);
  for (const std::string& stored :
       {renamed, replaced(renamed, kScorer), cat(kModel, official), cat(kModel, replaced(official, kSavedNorm))}) {
    if (is_stored(stored)) return stored;
  }
  return checkpoint_.names().back().starts_with(kModel) || checkpoint_.has("lm_head.weight") ? renamed : official;
}

bool Reader::has(std::string_view name) const {
  const std::string stored = stored_name(name);
  return checkpoint_.has(stored) || checkpoint_.has_layer(stored);
}

Tensor Reader::floats(std::string_view name, const Shape& shape) const {
  return place(checkpoint_.floats(stored_name(name), shape));
}

LinearWeights Reader::weights(std::string_view name, int64_t rows, int64_t cols) const {
  return checkpoint_.linear(stored_name(name), ctx_->threads(), {rows, cols});
}

nn::Linear Reader::linear(const std::vector<Part>& parts, int64_t cols) const {
  std::vector<LinearWeights> layers;
  for (const Part& part : parts) {
    layers.push_back(weights(part.name, part.rows, cols));
    require(!layers.back().bias, checkpoint_.path(), ": ", stored_name(part.name),
            ".bias is present, but DeepSeek-V4's linear layers have none");
  }
  return place(layers);
}

nn::Linear Reader::place(const std::vector<LinearWeights>& parts) const {
  nn::Linear layer(*ctx_, parts);
  layer.move_to(ctx_->device());
  loaded_->bytes += layer.bytes();
  for (const Recipe recipe : layer.recipes()) loaded_->recipes.push_back(recipe);
  return layer;
}

QuantMatrix Reader::place(const QuantMatrix& matrix) const {
  loaded_->bytes += matrix.bytes();
  return matrix.to(ctx_->device());
}

void Reader::count(int64_t bytes, Recipe recipe) const {
  loaded_->bytes += bytes;
  loaded_->recipes.push_back(recipe);
}

Tensor Reader::place(const Tensor& tensor) const {
  loaded_->bytes += tensor.bytes();
  return tensor.to(ctx_->device());
}

}  // namespace halfbyte::models::deepseek_v4
