// H3's stages, one block run by itself, and that block restated as a graph.
#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/random.h"
#include "core/scalar.h"
#include "io/lora.h"
#include "models/h3/adaln.h"
#include "models/h3/denoiser.h"
#include "models/h3/family.h"
#include "models/h3/sparsity.h"
#include "ops/elementwise.h"

namespace halfbyte::models::h3 {
namespace {

using enum Step::Kind;

/// From a trace's "adaln_rows" or "segments"; empty without either.
Modalities modalities_of(const io::TraceSource& source) {
  constexpr std::array<std::string_view, kTags> kByTag{"video", "text", "audio"};
  const auto is_index = [](float value) { return value >= 0 && value <= 0x1p24F; };
  const auto read = [&](const char* name) { return source.rows(name, 0, source.stage(name).rows()).floats(); };
  Modalities modalities;
  if (source.has("adaln_rows")) {
    for (const float row : read("adaln_rows")) {
      if (!is_index(row)) return {};
      modalities.push_back(kByTag.at(static_cast<size_t>(row) % kTags));
    }
  } else if (source.has("segments") && source.stage("segments").cols() == 3) {
    const std::vector<float> table = read("segments");
    for (size_t i = 0; i < table.size(); i += 3) {
      if (!is_index(table[i + 1]) || !is_index(table[i + 2])) return {};
      modalities.resize(static_cast<size_t>(table[i + 1]), kByTag.at(static_cast<size_t>(table[i + 2]) % kTags));
    }
  }
  return modalities;
}

/// A prefix of one block. VSA gets tiles of three lengths over the rows in reverse, and keeps a third of them.
BlockSparsity ragged_sparsity(SparseMethod method, int64_t rows) {
  if (method != SparseMethod::vsa) return {.method = method, .prefix_blocks = 1};
  constexpr std::array kLengths{kSparseBlock, 13, 4};
  std::vector<int32_t> map;
  auto left = static_cast<int32_t>(rows);
  for (size_t tile = 0; left > 0; ++tile) {
    for (int slot = 0; slot < kSparseBlock; ++slot)
      map.push_back(slot < kLengths.at(tile % kLengths.size()) && left > 0 ? --left : -1);
  }
  const int64_t tiles = std::ssize(map) / kSparseBlock;
  return {.method = method,
          .prefix_blocks = 1,
          .top_k = ceil_div(tiles - 1, 3),
          .row_map = Tensor::from(map, {tiles, kSparseBlock})};
}

class Runner final : public LayerRunner {
 public:
  explicit Runner(const LayerRequest& request)
      : LayerRunner(request),
        order_(request.options.qkv_order.empty() ? std::nullopt
                                                 : std::optional(io::parse_qkv_order(request.options.qkv_order))),
        model_(request.ctx, request.checkpoint, order_),
        reader_(model_.reader()),
        config_(model_.config()) {
    std::vector<ActiveAdapter> adapters;
    for (const auto& [path, strength] : request.loras)
      adapters.push_back({std::make_shared<const Adapter>(io::read_lora(path, request.ctx.threads()), reader_),
                          static_cast<float>(strength)});
    model_.set_adapters(adapters);
    method_ = sparse_method(request.sparse, model_.has_gates(), request.checkpoint.path());
    if (request.captures != nullptr) accept_captures(*request.captures);
  }

  std::vector<int64_t> stored_layers() const override {
    std::vector<int64_t> stored;
    for (int64_t index = 0; index < config_.blocks; ++index) {
      if (has(cat(block_prefix(index), kBlockLayers[0]))) stored.push_back(index);
    }
    return stored;
  }

  /// An eighth of the rows are text, an eighth audio and the rest video, half way through a run.
  LayerInput random_input(int64_t layer, int64_t rows, DType dtype) override {
    constexpr float kPositionSpread = 16;
    positions_ = Random(0).fork("positions").normal_tensor({rows, 3}, kPositionSpread);
    times_ = {{0.077F, 0.25F}, std::vector(rows, static_cast<int32_t>(Tag::video))};
    std::fill_n(times_.adaln_rows.begin(), rows / 4, static_cast<int32_t>(kTags) + static_cast<int32_t>(Tag::audio));
    std::fill_n(times_.adaln_rows.begin(), rows / 8, static_cast<int32_t>(Tag::text));
    const bool knows_time = config_.is_pruned() || (has("time_embedder.proj_in") && has("time_embedder.proj_out"));
    time_ = knows_time ? embed_time() : Random(0).fork("time").normal_tensor({2, config_.time_width}, 0.25F);
    sparsity_ = ragged_sparsity(method_, rows);
    return {.layer = layer,
            .hidden = Random(layer).normal_tensor({rows, config_.hidden}).to(dtype).to(DType::f32),
            .call_ends = {rows},
            .has_head = model_.bank_heads() > 0 && layer + 1 == config_.blocks && has("final_layer.norm")};
  }

  /// A capture of one block has its input as "hidden", whichever block that is.
  std::optional<LayerInput> captured_input(int64_t layer) override {
    const io::TraceSource& captures = *request_.captures;
    require(layer < config_.blocks, request_.checkpoint.path(), " has no block ", layer);
    std::string source = block_prefix(layer - 1) + "out";
    if (!captures.has(source) && (layer == 0 || request_.captured_layers.size() == 1)) source = "hidden";
    if (!captures.has(source)) return {};
    LayerInput input{.layer = layer, .sources = {"position_ids", "timesteps", "segments", "adaln_rows"}};
    input.hidden = read_capture(source, config_.hidden, input);
    input.call_ends = {input.hidden.rows()};

    const io::TraceStage& places = captures.stage("position_ids");
    require(places.rows() == input.rows() && places.cols() == 3, places.where, " has the shape ", places.shape,
            ", but the rows of ", source, " need ", Shape{input.rows(), 3});
    positions_ = captures.rows("position_ids", 0, places.rows());
    times_ = {captures.tensor("timesteps").floats(), {}};
    if (captures.has("segments")) {
      times_.adaln_rows = adaln_rows_of(captures.tensor("segments").to(DType::f32), input.rows());
    } else {
      for (const float row : captures.tensor("adaln_rows").floats())
        times_.adaln_rows.push_back(std::abs(row) < 1e9F ? static_cast<int32_t>(row) : -1);
    }
    check_block_inputs(positions_, times_);
    time_ = embed_time();
    if (request_.repeats_roundings && !config_.is_pruned()) time_ = time_.to(DType::bf16).to(DType::f32);
    return input;
  }

  std::vector<Recipe> run(Context& ctx, const LayerInput& input, std::span<const nn::Probe> probes) override {
    Model model(ctx, request_.checkpoint, order_);
    model.set_adapters(model_.adapters());
    const Block block = model.block(input.layer);
    BlockInputs inputs{block_adaln(model, input.layer, {times_.timesteps, ctx.upload(time_)}),
                       ctx.upload(Tensor::from(times_.adaln_rows)), ctx.upload(rotation()), ctx.options().attention,
                       sparsity_};
    BlockSparsity& sparse = inputs.sparsity;
    for (Tensor* table : {&sparse.row_map, &sparse.block_mask}) *table = table->to(ctx.device());
    if (const int64_t blocks = sparse.blocks(input.rows()); sparse && !sparse.block_mask)
      sparse.chosen_blocks = ctx.empty({config_.heads, blocks, blocks}, DType::u8);
    for (const nn::Probe& probe : probes) {
      probe(ctx, "adaln_rows", inputs.adaln_rows);
      const Tensor out = block.forward(ctx, ctx.upload(input.hidden.to(ctx.dtype())), inputs, probe);
      if (input.has_head) run_head_banks(model, out, probe);
    }
    ctx.synchronize();
    // A near tie may fall either way, so the reference takes the blocks that the first run chose.
    if (sparse.chosen_blocks) sparsity_.block_mask = ctx.download(sparse.chosen_blocks);
    return model.recipes();
  }

  /// Each runner would hold its own copy of the LoRAs.
  std::optional<int64_t> host_bytes(int64_t layer, int64_t rows) const override {
    if (!model_.adapters().empty()) return {};
    nn::TensorTable table = tensors_of(reader_.layout());
    std::erase_if(table, [&](const nn::TensorSpec& spec) { return !spec.name.starts_with(block_prefix(layer)); });
    return host_bytes_of(table, rows);
  }

  void describe(const Options& tested, Json& run) const override {
    run.set("attention", name_of(tested.attention));
    run.set("sparse", sparse_name(method_));
  }

  /// The graph knows no LoRA.
  std::optional<Graph> graph(const LayerInput& input) override {
    if (!model_.adapters().empty()) return {};
    const std::string prefix = block_prefix(input.layer);
    const auto gain = [&](std::string_view name) { return reader_.gain(cat(prefix, name)); };
    const auto gemm = [&](const char* stage, const char* x, std::string_view name) {
      return Step::gemm(stage, x, reader_.linear(cat(prefix, name), request_.ctx.threads()));
    };
    Graph graph{.steps = {gemm("adaln", "time", kAdaln),
                          {"norm1", norm, {kLayerInput, "adaln"}, 0, gain("norm1"), config_.norm_eps},
                          gemm("qkv", "norm1", "attn.qkv_proj"),
                          {"q", band, {"qkv"}, 0, gain("attn.q_norm"), config_.qk_norm_eps},
                          {"k", band, {"qkv"}, 1, gain("attn.k_norm"), config_.qk_norm_eps},
                          {"v", band, {"qkv"}, 2},
                          {"mixed", attention, {"q", "k", "v"}},
                          gemm("attention", "mixed", "attn.out_proj"),
                          {"post_attention", residual, {kLayerInput, "attention", "adaln"}, 2},
                          {"norm2", norm, {"post_attention", "adaln"}, 3, gain("norm2"), config_.norm_eps},
                          gemm("fc1", "norm2", "mlp.fc1"),
                          {"activated", swiglu, {"fc1"}},
                          gemm("fc2", "activated", "mlp.fc2"),
                          {"out", residual, {"post_attention", "fc2", "adaln"}, 5}},
                .given = {{kLayerInput, input.hidden}, {"time", time_}},
                .call_ends = input.call_ends,
                .head_dim = config_.head_dim,
                .query_heads = config_.heads,
                .key_heads = config_.heads,
                .rotation = rotation(),
                .adaln_rows = times_.adaln_rows,
                .sparsity = sparsity_};
    if (method_ == SparseMethod::vsa) {
      const auto mixed = std::ranges::find(graph.steps, "mixed", &Step::name);
      mixed->inputs.emplace_back("gate_compress");
      graph.steps.insert(mixed, gemm("gate_compress", "norm1", kGate));
    }
    if (request_.captures != nullptr && method_ != SparseMethod::none) take_attention_as_captured(graph, prefix);
    return graph;
  }

 private:
  bool has(std::string_view module) const { return reader_.has(reader_.module(module)); }
  Tensor embed_time() const { return request_.ctx.download(time_features(model_, times_.timesteps).features); }
  Tensor rotation() const { return rope_rotation(positions_, reader_.rope_frequencies(), request_.ctx.threads()); }

  void accept_captures(const io::TraceSource& captures) {
    for (const char* name : {"position_ids", "timesteps"})
      require(captures.has(name), captures.path(), " has no ", name, ", which input.pt must hold");
    require(captures.has("segments") || captures.has("adaln_rows"), captures.path(),
            " has no segments, which input.pt must hold");
    if (captures.run()["sparse"].string_or("none") != "none" && method_ == SparseMethod::none)
      method_ = SparseMethod::sol;
    const io::TraceStage* hidden = captures.find("hidden");
    const std::set<int64_t>& blocks = request_.captured_layers;
    if (request_.allow_missing || blocks.size() > 1 || hidden == nullptr ||
        hidden->where.find("input.pt") == std::string::npos)
      return;
    const int64_t block = blocks.empty() ? 0 : *blocks.begin();
    for (const std::string_view stage : {"norm2", "fc1", "activated", "fc2"}) {
      require(captures.has(cat(block_prefix(block), stage)), captures.path(), " has no block", block, "_",
              stage == "norm2" ? "" : "mlp_", stage, ".pt; pass --allow-missing to compare the other stages");
    }
  }

  /// Captures do not say which blocks sparse attention chose. So the first captured stage from "mixed" on becomes an
  /// input, and the steps that lead to it, or that read one of those, leave the graph.
  void take_attention_as_captured(Graph& graph, const std::string& prefix) const {
    std::set<std::string> unknown;
    for (const std::string stage : {"mixed", "attention", "post_attention", "norm2"}) {
      if (!request_.captures->has(prefix + stage)) {
        unknown.insert(stage);
        continue;
      }
      LayerInput unused;
      const Tensor rows = read_capture(prefix + stage, stage == "mixed" ? config_.inner() : config_.hidden, unused);
      require(rows.rows() == graph.rows(), prefix, stage, " has ", rows.rows(), " rows, but the block's input has ",
              graph.rows());
      graph.given[stage] = rows;
      std::erase_if(graph.steps, [&](const Step& step) {
        return step.name == stage || unknown.contains(step.name) || (step.name == "out" && stage == "norm2");
      });
      return;
    }
    fail(request_.captures->path(), " is of a run with sparse attention, which cannot be recomputed from captures. ",
         "Capture ", prefix, "mixed, attention, post_attention or norm2 too");
  }

  /// Both of PDD's banks, with equal shares of their heads.
  static void run_head_banks(const Model& model, const Tensor& last, const nn::Probe& probe) {
    Context& ctx = model.context();
    const std::vector shares(model.bank_heads(), 1 / static_cast<double>(model.bank_heads()));
    const RowSource x = RowSource::norm(ops::cast(ctx, last, DType::f32), model.gain("final_layer.norm"),
                                        model.config().final_norm_eps);
    for (const char* track : {"video", "audio"})
      probe(ctx, cat("velocity.", track), model.layer(cat("final_layer.", track, "_out"), shares)(ctx, x));
  }

  std::optional<QkvOrder> order_;
  Model model_;  ///< on the reference's context; none of its blocks is loaded
  const Reader& reader_;
  const Config& config_;
  SparseMethod method_;

  // Of the latest input, on the host.
  Tensor positions_;
  RowTimes times_;
  Tensor time_;  ///< AdaLN's input [timesteps, time_width]
  BlockSparsity sparsity_;
};

}  // namespace

StageTable stages() {
  return {.inputs = {{"position_ids"}, {"timesteps"}, {"segments"}, {"adaln_rows"}, {"sigmas"}, {"hidden", {2, 1}}},
          .layer = {{"norm1", {2}, {1}},
                    {"qkv", {2, 1}, {2, 1}},
                    {"q", {1}, {3, 1}},
                    {"k", {1}, {3, 1}},
                    {"v", {1}, {3, 1}},
                    {"gate_compress", {2, 1}, {3, 2}},
                    {"mixed", {3, 0, 1}, {5, 1, 1}},
                    {"attention", {2, 1}, {6, 2, 1}},
                    {"post_attention", {2}, {7, 3, 1}, Stage::Kind::diluted},
                    {"norm2", {2}, {8, 3, 1}, Stage::Kind::diluted},
                    {"fc1", {2, 1}, {9, 4, 1}},
                    {"activated", {1}, {10, 4, 1}},
                    {"fc2", {2, 1}, {11, 5, 1}},
                    {"out", {2}, {12, 5, 1}}},
          .outputs = {{"velocity.video"}, {"velocity.audio"}, {"video"}, {"audio"}},
          .stem = "blocks.",
          .modalities = modalities_of};
}

std::unique_ptr<LayerRunner> open_layers(const LayerRequest& request) { return std::make_unique<Runner>(request); }

}  // namespace halfbyte::models::h3
