#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "io/safetensors.h"
#include "models/deepseek_v4/attention.h"
#include "models/deepseek_v4/family.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

namespace v4 = models::deepseek_v4;

constexpr int64_t kHidden = 16;
constexpr int kTokens = 30;

v4::Config tiny_config() {
  v4::Config config;
  config.hidden = kHidden;
  config.eps = 1e-6F;
  config.heads = 4;
  config.head_dim = 12;
  config.rope_dim = 4;
  config.query_rank = 8;
  config.output_groups = 2;
  config.output_rank = 8;
  config.window = 5;
  config.index_heads = 6;
  config.index_head_dim = 8;
  config.index_topk = 2;
  config.compressed_rope.theta = 100;
  return config;
}

void write_layer(const std::string& path) {
  const std::vector<std::pair<std::string, Shape>> shapes{{"wq_a.weight", {8, kHidden}},
                                                          {"wq_b.weight", {48, 8}},
                                                          {"wkv.weight", {12, kHidden}},
                                                          {"q_norm.weight", {8}},
                                                          {"kv_norm.weight", {12}},
                                                          {"attn_sink", {4}},
                                                          {"wo_a.weight", {16, 24}},
                                                          {"wo_b.weight", {kHidden, 16}},
                                                          {"compressor.wkv.weight", {24, kHidden}},
                                                          {"compressor.wgate.weight", {24, kHidden}},
                                                          {"compressor.ape", {4, 24}},
                                                          {"compressor.norm.weight", {12}},
                                                          {"indexer.compressor.wkv.weight", {16, kHidden}},
                                                          {"indexer.compressor.wgate.weight", {16, kHidden}},
                                                          {"indexer.compressor.ape", {4, 16}},
                                                          {"indexer.compressor.norm.weight", {8}},
                                                          {"indexer.wq_b.weight", {48, 8}},
                                                          {"indexer.weights_proj.weight", {6, kHidden}}};
  std::vector<io::NamedTensor> tensors;
  tensors.reserve(shapes.size());
  for (const auto& [name, shape] : shapes)
    tensors.push_back({"layers.0.attn." + name, random_normal(shape, DType::f32, tensors.size())});
  io::write_safetensors(path, tensors);
}

/// Goes on with a copy of one stage, or with zeros in its place.
class Replacer final : public nn::Observer {
 public:
  Replacer(std::string stage, bool zeroes) : stage_(std::move(stage)), zeroes_(zeroes) {}

  bool wants(const std::string& stage) const override { return stage == stage_; }
  Tensor observe(Context& ctx, const std::string& /*stage*/, const Tensor& value) override {
    Tensor replacement = ctx.upload(value);
    if (zeroes_) ctx.fill_zero(replacement);
    return replacement;
  }

 private:
  std::string stage_;
  bool zeroes_;
};

class DeepSeekAttention : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    write_layer(folder_ / "model.safetensors");
    v4::Config config = tiny_config();
    config.layers = {kLayer};
    const nn::Loader loader(ctx(), io::Checkpoint(folder_ / "model.safetensors"), v4::tensors_of(config));
    layer_ = std::make_unique<v4::Attention>(loader.under("layers.0.attn."), tiny_config(), kLayer);
  }

  const v4::Attention& layer() const { return *layer_; }
  static v4::AttentionCache make_cache(int64_t sequences) { return {tiny_config(), kLayer, sequences}; }
  static Tensor tokens(int sequence) { return random_normal({kTokens, kHidden}, DType::f32, 100 + sequence); }

  Tensor feed(v4::AttentionCache& cache, int sequence, int begin, int end, const nn::Probe& probe = {}) {
    if (cache.capacity() < end) cache.resize(ctx(), end);
    std::vector<int32_t> positions(end - begin);
    std::iota(positions.begin(), positions.end(), begin);
    const TokenPositions places{Tensor::from(std::vector<int32_t>(end - begin, sequence)).to(device()),
                                Tensor::from(positions).to(device()), true};
    return ctx().download(
        layer().forward(ctx(), tokens(sequence).slice_rows(begin, end).to(device()), places, cache, probe));
  }

  Tensor in_two_chunks(const nn::Probe& probe) {
    v4::AttentionCache cache = make_cache(1);
    return join_rows({feed(cache, 0, 0, 14, probe), feed(cache, 0, 14, kTokens, probe)});
  }

 private:
  static constexpr v4::LayerConfig kLayer{.ratio = v4::kCsaRatio};

  ScratchFolder folder_;
  std::unique_ptr<v4::Attention> layer_;
};

TEST_P(DeepSeekAttention, ARecordedStepOfSeveralSequencesEqualsOnePassOverEach) {
  v4::AttentionCache cache = make_cache(3);
  const std::vector<Tensor> whole{feed(cache, 0, 0, kTokens), feed(cache, 1, 0, kTokens), feed(cache, 2, 0, kTokens)};
  // The cache grows between the prompts, and moves what it holds.
  cache = make_cache(3);
  const std::vector<int32_t> sequences{2, 0, 1};
  std::vector<int32_t> positions{3, 9, 18};
  for (int i = 0; i < 3; ++i) feed(cache, sequences[i], 0, positions[i]);
  cache.resize(ctx(), kTokens);

  const Tensor x = Tensor::zeros({3, kHidden}, DType::f32, device());
  const Tensor y = Tensor::zeros({3, kHidden}, DType::f32, device());
  const TokenPositions places{Tensor::from(sequences).to(device()), Tensor::from(positions).to(device())};
  const auto step = ctx().record([&] { ctx().copy(layer().forward(ctx(), x, places, cache, {}), y); });
  while (positions.back() < kTokens) {
    copy(Tensor::from(positions), places.positions);
    std::vector<Tensor> expected;
    for (int i = 0; i < 3; ++i) {
      const int position = positions[i]++;
      copy(tokens(sequences[i]).slice_rows(position, position + 1), x.slice_rows(i, i + 1));
      expected.push_back(whole[sequences[i]].slice_rows(position, position + 1));
    }
    step();
    // Only the order of f32 sums differs.
    EXPECT_LE(relative_error(ctx().download(y), join_rows(expected)), 1e-5) << positions.back();
  }
}

TEST_P(DeepSeekAttention, WatchingChangesNoBitAndReplacingAStageTakesEffect) {
  const std::vector<std::string> stages{
      "q", "kv", "compressed_kv", "index_k", "index_choices", "attn_out", "attn_unrotated", "wo_a", "wo_b"};
  const Tensor plain = in_two_chunks({});
  nn::Recorder recorder(stages);
  EXPECT_TRUE(same_bits(in_two_chunks(nn::Probe(recorder)), plain));
  for (const std::string& stage : stages) {
    Replacer by_copy(stage, false);
    Replacer by_zeros(stage, true);
    EXPECT_LE(relative_error(in_two_chunks(nn::Probe(by_copy)), plain), 1e-5) << stage;
    EXPECT_GE(relative_error(in_two_chunks(nn::Probe(by_zeros)), plain), 0.05) << stage;
  }
}

HB_TEST_ON_EVERY_BACKEND(DeepSeekAttention);

}  // namespace
}  // namespace halfbyte::test
