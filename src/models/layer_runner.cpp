#include "models/layer_runner.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "models/family.h"
#include "models/naming.h"

namespace halfbyte::models {

TokenPositions consecutive_positions(int64_t first, int64_t rows, Device device) {
  std::vector<int32_t> positions(rows);
  const Tensor sequences = Tensor::from(positions).to(device);
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(first));
  return {sequences, Tensor::from(positions).to(device), /*one_run=*/true};
}

int64_t LayerRunner::candidates(std::string_view stage, int64_t /*row*/) const {
  fail("the family of ", request_.checkpoint.path(), " does not say among how many ", stage, " chooses");
}

Tensor LayerRunner::read_capture(const std::string& stage, int64_t cols, LayerInput& input) const {
  const io::TraceStage& found = request_.captures->stage(stage);
  const int64_t size = element_count(found.shape);
  // A row may be split over the last two axes, as residual streams are.
  const bool is_split = found.shape.size() > 2 && found.shape.end()[-2] * found.cols() == cols;
  require(size > 0 && (found.cols() == cols || is_split || cols == 1), found.where, " has the shape ", found.shape,
          ", but the model takes rows of ", cols);
  input.sources.push_back(stage);
  return request_.captures->rows(stage, 0, found.rows()).reshape({size / cols, cols});
}

int64_t LayerRunner::host_bytes_of(const nn::TensorTable& table, int64_t rows) const {
  // The captures, the references and their noisy twins, of each GEMM's output and of the stages between.
  constexpr int64_t kBytesOfOutput = 8 * sizeof(float);
  // Routed experts stream, and each row visits few.
  constexpr int64_t kExpertsForEachHeld = 8;
  const io::Checkpoint& checkpoint = request_.checkpoint;
  int64_t total = 0;
  for (const nn::TensorSpec& spec : table) {
    if (!spec.is_layer()) continue;
    const int64_t weights = checkpoint.has_layer(spec.stored_name())
                                ? checkpoint.info(spec.stored_name()).resident_bytes
                                : 2 * element_count(spec.shape);
    if (spec.name.find(".experts.") != std::string::npos) {
      total += (weights + rows * spec.shape.end()[-2] * kBytesOfOutput) / kExpertsForEachHeld;
    } else {
      const bool has_outputs = spec.role != nn::TensorRole::embedding && spec.role != nn::TensorRole::head;
      total += weights + (has_outputs ? rows * spec.shape[0] * kBytesOfOutput : 0);
    }
  }
  return total;
}

DecoderRunner::DecoderRunner(const LayerRequest& request, bool takes_tokens)
    : LayerRunner(request),
      stages_(family_of(request.checkpoint).stages),
      takes_tokens_(takes_tokens),
      stored_(stored_part(request.checkpoint)) {
  const std::string& path = request.checkpoint.path();
  require(!request.sparse && request.loras.empty(), path,
          " is a language model, but check takes --sparse and --lora for video models");
  require(takes_tokens || request.token_ids.empty(), path, " is checked on random rows, and takes no tokens");
  stored_.has_embedding &= takes_tokens;
  stored_.has_head &= takes_tokens;
  for (nn::TensorSpec& spec : family_of(request.checkpoint).tensors(request.checkpoint)) {
    if (spec.role == nn::TensorRole::embedding)
      std::tie(vocabulary_, hidden_size_) = std::pair(spec.shape[0], spec.shape[1]);
    const std::optional<int64_t> layer = spec.name.starts_with(stages_.stem) ? block_of(spec.name) : std::nullopt;
    if (layer && *layer >= std::ssize(layer_tables_)) layer_tables_.resize(*layer + 1);
    (layer ? layer_tables_[*layer] : outer_table_).push_back(std::move(spec));
  }
  width_ = hidden_size_;
}

nn::TensorTable DecoderRunner::table_of(int64_t layer) const {
  nn::TensorTable table = layer_tables_.at(layer);
  table.insert(table.end(), outer_table_.begin(), outer_table_.end());
  return table;
}

nn::Loader DecoderRunner::loader(int64_t layer) const {
  return nn::Loader(request_.ctx, request_.checkpoint, table_of(layer)).under(stages_.prefix(layer));
}

std::optional<int64_t> DecoderRunner::host_bytes(int64_t layer, int64_t rows) const {
  return host_bytes_of(takes_tokens_ ? table_of(layer) : layer_tables_.at(layer),
                       std::max(rows, std::ssize(request_.token_ids)));
}

LayerInput DecoderRunner::random_input(int64_t layer, int64_t rows, DType dtype) {
  const std::string& path = request_.checkpoint.path();
  LayerInput input{.layer = layer, .ids = request_.token_ids, .has_head = stored_.has_head};
  require(input.ids.empty() || stored_.has_embedding, path,
          " does not hold the embedding, which tokens need. A shard may be missing");
  for (const int32_t id : input.ids) {
    require(id >= 0 && id < vocabulary_, "the token id ", id, " is outside the vocabulary of ", path,
            ", which has ids 0 to ", vocabulary_ - 1);
  }
  if (!input.ids.empty()) rows = std::ssize(input.ids);
  const Random random(layer);
  while (takes_tokens_ && std::ssize(input.ids) < rows)
    input.ids.push_back(static_cast<int32_t>(random.bits(input.ids.size()) % vocabulary_));
  if (!stored_.has_embedding) input.hidden = random.normal_tensor({rows, width_}).to(dtype).to(DType::f32);
  // Decoding has kernels of its own, so the last tokens go one at a time.
  constexpr int64_t kDecodedTokens = 2;
  for (int64_t end = std::max<int64_t>(rows - kDecodedTokens, 1); end <= rows; ++end) input.call_ends.push_back(end);
  return input;
}

std::vector<int32_t> DecoderRunner::captured_ids(LayerInput& input) const {
  std::vector<int32_t> ids;
  if (!takes_tokens_ || !request_.captures->has("input_ids")) return ids;
  for (const float id : read_capture("input_ids", 1, input).floats()) {
    require(id >= 0 && id < static_cast<float>(vocabulary_), request_.captures->stage("input_ids").where, " holds ", id,
            ", but the model has ids 0 to ", vocabulary_ - 1);
    ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

std::optional<LayerInput> DecoderRunner::captured_input(int64_t layer) {
  const io::TraceSource& captures = *request_.captures;
  const int64_t layers = std::ssize(layer_tables_);
  require(layer < layers, request_.checkpoint.path(), " has no layer ", layer, ": its last is ", layers - 1);
  LayerInput input{.layer = layer, .has_head = stored_.has_head && layer + 1 == layers};
  input.ids = captured_ids(input);
  const std::string previous = layer > 0 ? stages_.prefix(layer - 1) + "out" : std::string(stages_.inputs.back().name);
  if (captures.has(previous)) {
    input.hidden = read_capture(previous, width_, input);
  } else if (layer == 0 && captures.has("embedded")) {
    // Every residual stream starts as the embedding.
    const Tensor x = read_capture("embedded", hidden_size_, input);
    input.hidden = Tensor::empty({x.rows(), width_}, DType::f32);
    for (int64_t col = 0; col < width_; col += x.cols()) copy(x, input.hidden.slice_cols(col, col + x.cols()));
  } else if (layer > 0 || input.ids.empty() || !stored_.has_embedding) {
    return {};
  }
  input.call_ends = {input.hidden ? input.hidden.rows() : std::ssize(input.ids)};
  require(input.ids.empty() || std::ssize(input.ids) == input.rows(), captures.path(), " has ", input.ids.size(),
          " input_ids, but the input of layer ", layer, " has ", input.rows(), " rows");
  return input;
}

std::vector<Recipe> DecoderRunner::run(Context& ctx, const LayerInput& input, std::span<const nn::Probe> probes) {
  const auto model = load_language_model(nn::Loader(ctx, request_.checkpoint, table_of(input.layer)),
                                         ModelPart{{input.layer}, !input.hidden, input.has_head});
  const Tensor ids = input.ids.empty() ? Tensor::zeros({input.rows()}, DType::i32) : Tensor::from(input.ids);
  for (const nn::Probe& probe : probes) {
    const std::unique_ptr<nn::Cache> cache = model->make_cache(1);
    cache->reserve(ctx, input.rows());
    Tensor hidden;
    int64_t begin = 0;
    for (const int64_t end : input.call_ends) {
      const TokenRows tokens{ids.slice_rows(begin, end).to(ctx.device()),
                             consecutive_positions(begin, end - begin, ctx.device()), end - begin};
      hidden = model->forward(ctx, tokens, *cache, probe);
      ctx.synchronize();
      begin = end;
    }
    if (input.has_head) model->logits(ctx, hidden, ctx.empty({hidden.rows(), vocabulary_}, DType::f32), probe);
    ctx.synchronize();
  }
  return model->recipes();
}

}  // namespace halfbyte::models
