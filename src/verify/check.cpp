#include "verify/check.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/random.h"
#include "core/scalar.h"
#include "kernels/backend.h"
#include "models/deepseek_v4/family.h"
#include "models/family.h"
#include "models/h3/sparsity.h"
#include "models/qwen/config.h"
#include "models/qwen/family.h"
#include "runtime/options.h"
#include "verify/blocks.h"
#include "verify/check_deepseek.h"
#include "verify/patterns.h"
#include "verify/replay.h"

namespace halfbyte::jobs {
namespace {

using namespace compare;
namespace h3 = models::h3;

constexpr int64_t kCacheGranule = 256;

/// Keeps host copies of a layer's stages under their last names, and gives a language model its input.
class LayerRecorder final : public nn::Observer {
 public:
  explicit LayerRecorder(bool only_output) : only_output_(only_output) {}

  void set_input(const Tensor& rows) { input_ = rows; }
  bool wants(const std::string& stage) const override {
    return !only_output_ || stage == "embedded" || role_of(stage) == "out";
  }
  Tensor observe(Context& ctx, const std::string& stage, const Tensor& value) override {
    if (stage == "embedded") return ctx.upload(input_);
    parts_[std::string(role_of(stage))].push_back(ctx.download(value).to(DType::f32));
    return value;
  }

  Tensor output() const { return join_rows(parts_.at("out")); }
  std::vector<io::NamedTensor> stages() const {
    std::vector<io::NamedTensor> all;
    all.reserve(parts_.size());
    for (const auto& [name, parts] : parts_) all.push_back({name, join_rows(parts)});
    return all;
  }

 private:
  bool only_output_;
  Tensor input_;
  std::map<std::string, std::vector<Tensor>> parts_;
};

/// One layer's run: watched stage by stage, and again with the fusions that watching prevents.
struct LayerRun {
  LayerRecorder watched{false};
  LayerRecorder fused{true};
  Graph graph{};
  std::vector<Recipe> recipes{};
};

/// What `check` needs of a family. `hidden` is on the host, in the fast path's dtype.
class Subject {
 public:
  virtual ~Subject() = default;
  virtual std::string stem() const = 0;
  virtual int64_t width() const = 0;
  virtual std::vector<int64_t> layers() const = 0;
  /// Adds the family's own keys to the report's `run`.
  virtual void describe(const Options& /*how*/, Json& /*run*/) const {}
  virtual Modalities modalities(int64_t /*rows*/) const { return {}; }
  virtual void run(Context& fast, Context& exact, int64_t index, const Tensor& hidden, LayerRun& result) const = 0;
};

class H3Subject final : public Subject {
 public:
  H3Subject(const io::Checkpoint& checkpoint, const Choices& choices, std::optional<SparseMethod> sparse)
      : order_(parse_given(choices.qkv_order, io::parse_qkv_order)),
        reader_(checkpoint, order_),
        sparse_(h3::sparse_method(sparse, reader_.config().has_gates, checkpoint.path())) {}

  std::string stem() const override { return "blocks."; }
  int64_t width() const override { return reader_.config().hidden; }

  std::vector<int64_t> layers() const override {
    std::vector<int64_t> held;
    for (int64_t index = 0; index < reader_.config().blocks; ++index) {
      if (reader_.has(reader_.module(cat(h3::block_prefix(index), h3::kBlockLayers[0])))) held.push_back(index);
    }
    return held;
  }

  void describe(const Options& how, Json& run) const override {
    run.set("attention", name_of(how.attention));
    run.set("sparse", h3::sparse_name(sparse_));
  }

  Modalities modalities(int64_t rows) const override {
    return modalities_of(*io::trace_in_memory("", {{"adaln_rows", Tensor::from(adaln_rows(rows))}}));
  }

  void run(Context& fast, Context& exact, int64_t index, const Tensor& hidden, LayerRun& result) const override {
    const std::vector<int32_t> table_rows = adaln_rows(hidden.rows());
    const Tensor time = time_features(exact);
    result.graph =
        h3_block(reader_, index, hidden.to(DType::f32), positions(hidden.rows()), time, table_rows, exact.threads());
    h3::Model model(fast, reader_.checkpoint(), order_);
    const h3::Block block = model.block(index);
    const h3::BlockInputs inputs{h3::block_adaln(model, index, {timesteps(), fast.upload(time)}),
                                 fast.upload(Tensor::from(table_rows)), fast.upload(result.graph.rotation),
                                 fast.options().attention, sparsity(fast, hidden.rows())};
    for (LayerRecorder* recorder : {&result.watched, &result.fused})
      block.forward(fast, fast.upload(hidden), inputs, nn::Probe(*recorder));
    fast.synchronize();
    result.recipes = model.recipes();
    // A near tie may fall either way, so the reference takes the same blocks.
    BlockSparsity same = inputs.sparsity;
    same.row_map = same.row_map.to(Device::cpu());
    same.block_mask = std::exchange(same.chosen_blocks, {}).to(Device::cpu());
    make_sparse(result.graph, reader_, index, same, exact.threads());
  }

 private:
  /// Of video and of audio, half way through a run.
  static std::vector<float> timesteps() { return {0.077F, 0.25F}; }

  /// An eighth text, an eighth audio and the rest video.
  static std::vector<int32_t> adaln_rows(int64_t rows) {
    std::vector<int32_t> table_rows(rows, static_cast<int32_t>(h3::Tag::video));
    std::fill_n(table_rows.begin(), rows / 4, static_cast<int32_t>(h3::kTags) + static_cast<int32_t>(h3::Tag::audio));
    std::fill_n(table_rows.begin(), rows / 8, static_cast<int32_t>(h3::Tag::text));
    return table_rows;
  }

  static Tensor positions(int64_t rows) {
    constexpr float kSpread = 16;
    return Random(0).fork("positions").normal_tensor({rows, 3}, kSpread);
  }

  /// Random where the shard with the time embedder is absent.
  Tensor time_features(Context& exact) const {
    const bool has_embedder = !reader_.config().is_pruned() && reader_.has(reader_.module("time_embedder.proj_in")) &&
                              reader_.has(reader_.module("time_embedder.proj_out"));
    if (!reader_.config().is_pruned() && !has_embedder)
      return Random(0).fork("time").normal_tensor({std::ssize(timesteps()), reader_.config().time_width}, 0.25F);
    return exact.download(h3::time_features(h3::Model(exact, reader_.checkpoint(), order_), timesteps()).features);
  }

  /// A prefix of one block. VSA gets tiles of three lengths over the rows in reverse, and keeps a third of them.
  BlockSparsity sparsity(Context& ctx, int64_t rows) const {
    BlockSparsity made{.method = sparse_, .prefix_blocks = 1};
    if (!made) return {};
    if (sparse_ == SparseMethod::vsa) {
      constexpr std::array kLengths{kSparseBlock, 13, 4};
      std::vector<int32_t> map;
      auto left = static_cast<int32_t>(rows);
      for (size_t tile = 0; left > 0; ++tile) {
        for (int slot = 0; slot < kSparseBlock; ++slot)
          map.push_back(slot < kLengths.at(tile % kLengths.size()) && left > 0 ? --left : -1);
      }
      made.row_map = ctx.upload(Tensor::from(map, {std::ssize(map) / kSparseBlock, kSparseBlock}));
      made.top_k = ceil_div(made.row_map.rows() - 1, 3);
    }
    made.chosen_blocks = ctx.empty({reader_.config().heads, made.blocks(rows), made.blocks(rows)}, DType::u8);
    return made;
  }

  std::optional<h3::QkvOrder> order_;
  h3::Reader reader_;
  SparseMethod sparse_;
};

class QwenSubject final : public Subject {
 public:
  explicit QwenSubject(const io::Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  std::string stem() const override { return "layers."; }
  int64_t width() const override { return models::qwen::Config::read(checkpoint_.config()).hidden; }
  std::vector<int64_t> layers() const override { return qwen_layers(checkpoint_); }

  void run(Context& fast, Context& exact, int64_t index, const Tensor& hidden, LayerRun& result) const override {
    const int64_t rows = hidden.rows();
    result.graph = qwen_layer(exact, checkpoint_, index, hidden.to(DType::f32));
    const std::vector<int64_t> ends = call_ends(rows);
    result.graph.calls.assign(ends.begin(), ends.end() - 1);

    const std::unique_ptr<models::LanguageModel> model =
        models::load_language_model(fast, checkpoint_, models::ModelPart{{index}});
    const std::unique_ptr<nn::Cache> cache = model->make_cache(1);
    cache->grow(fast, round_up(rows, kCacheGranule));
    for (LayerRecorder* recorder : {&result.watched, &result.fused}) {
      int64_t begin = 0;
      for (const int64_t end : ends) {
        std::vector<int32_t> positions(end - begin);
        const Tensor zeros = Tensor::from(positions).to(fast.device());
        std::iota(positions.begin(), positions.end(), static_cast<int32_t>(begin));
        const TokenPositions places{zeros, Tensor::from(positions).to(fast.device()), /*one_run=*/true};
        recorder->set_input(hidden.slice_rows(begin, end));
        model->forward(fast, {zeros, places, end - begin}, *cache, nn::Probe(*recorder));
        fast.synchronize();
        begin = end;
      }
    }
    result.recipes = model->recipes();
  }

 private:
  const io::Checkpoint& checkpoint_;
};

}  // namespace

std::vector<int64_t> call_ends(int64_t rows) {
  constexpr int64_t kDecodedRows = 2;
  std::vector<int64_t> ends;
  for (int64_t end = std::max<int64_t>(rows - kDecodedRows, 1); end <= rows; ++end) ends.push_back(end);
  return ends;
}

KernelSet other_kernels(const Options& tested) {
  if (tested.device.is_gpu()) return KernelSet::best;
  return tested.kernels == KernelSet::best ? KernelSet::portable : KernelSet::reference;
}

std::vector<int64_t> chosen_layers(const std::vector<int64_t>& held, const CheckOptions& options,
                                   const std::string& path) {
  require(!held.empty(), path, " holds no whole layer");
  if (!options.first_layer) return held;
  const int64_t last = options.last_layer.value_or(*options.first_layer);
  require(*options.first_layer <= last, "--layers ", *options.first_layer, "-", last, " runs backwards");
  std::vector<int64_t> chosen;
  for (int64_t index = *options.first_layer; index <= last; ++index) {
    require(std::ranges::binary_search(held, index), path, " does not hold all of layer ", index, ": it has ",
            held.size(), " whole, from ", held.front(), " to ", held.back(), ". A shard may be missing");
    chosen.push_back(index);
  }
  return chosen;
}

Json check(const io::Checkpoint& checkpoint, const Choices& choices, const CheckOptions& options,
           const Progress& progress) try {
  require(options.rows > 0, "--rows must be 1 or more");
  const models::Family& family = models::family_of(checkpoint);
  runtime::require_applicable(choices, checkpoint);
  require(!options.sparse || family.kind == models::Family::Kind::video, "--sparse is for MiniMax-H3, which ",
          checkpoint.path(), " is not");
  if (models::family_of(checkpoint).name == "deepseek_v4")
    return check_deepseek(checkpoint, choices, options, progress);
  require(options.token_ids.empty(), checkpoint.path(), " is checked on random rows; only DeepSeek-V4 takes tokens");
  const std::unique_ptr<Subject> subject =
      family.kind == models::Family::Kind::video
          ? std::unique_ptr<Subject>(std::make_unique<H3Subject>(checkpoint, choices, options.sparse))
          : std::make_unique<QwenSubject>(checkpoint);
  const std::vector<int64_t> layers = chosen_layers(subject->layers(), options, checkpoint.path());
  const Options how = resolve(choices, models::defaults_for(checkpoint));
  Context fast(how);
  if (options.kernels != nullptr) kernels::substitute(fast, *options.kernels);
  // The verdict never rests on the kernels under test; the figures beside it may take the fastest.
  Context exact({.kernels = other_kernels(how), .threads = how.threads});

  Replay replay{.run = {{how.dtype, how.precision, how.eight_bit_recipe, how.attention}}};
  Context figures({.threads = how.threads});
  replay.figures = &figures;
  replay.modalities = subject->modalities(options.rows);
  int64_t done = 0;
  if (progress) replay.poll = [&] { progress(done, std::ssize(layers)); };
  Report report(cat(checkpoint.path(), " on ", name_of(how.device)), "the f32 reference");
  std::vector<Recipe> recipes;
  for (const int64_t index : layers) {
    const Tensor hidden = Random(index).normal_tensor({options.rows, subject->width()}).to(how.dtype);
    LayerRun layer;
    subject->run(fast, exact, index, hidden, layer);
    recipes.insert(recipes.end(), layer.recipes.begin(), layer.recipes.end());
    replay.shown_prefix = cat(subject->stem(), index, ".");
    replay_block(exact, layer.graph, *io::trace_in_memory("the fast path", layer.watched.stages()), replay, report);
    report.add_fused(replay.shown_prefix + "fused", layer.fused.output(), layer.watched.output(), how.dtype,
                     replay.modalities);
    ++done;
  }
  Json json = report.json(replay.run.numbers);
  json.set("layers", Json::Array(layers.begin(), layers.end()));
  Json run = describe_run(fast, recipes);
  subject->describe(how, run);
  json.set("run", run);
  return json;
} catch (const OutOfMemory& shortage) {
  shortage.advise("Lower --rows");
}

}  // namespace halfbyte::jobs
