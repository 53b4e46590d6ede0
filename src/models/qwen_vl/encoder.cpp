#include "models/qwen_vl/encoder.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "core/arena.h"
#include "core/error.h"
#include "core/transfer.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"
#include "models/qwen/layer.h"
#include "models/qwen_vl/vision.h"
#include "ops/elementwise.h"

namespace halfbyte::models::qwen_vl {
namespace {

/// The arena's chunks are not all full, and a GEMM may expand its weight.
constexpr int64_t kArenaSlack = 2;
constexpr int64_t kMostExpandedBytes = int64_t{512} << 20;
/// References make tens of thousands of tokens. A layer takes them this many at a time, which bounds its memory.
constexpr int64_t kChunkRows = 4096;

/// Checks `table`, and that it accounts for every tensor that begins with one of `prefixes`.
void check_tensors(const io::Checkpoint& checkpoint, const nn::TensorTable& table,
                   const std::vector<std::string>& prefixes) {
  std::set<std::string> known;
  for (const nn::TensorSpec& spec : table) {
    nn::check_stored(checkpoint, spec);
    for (const std::string& name :
         spec.is_layer() ? checkpoint.stored(spec.stored).tensors() : std::vector{spec.stored})
      known.insert(name);
  }
  for (const std::string& prefix : prefixes) {
    for (const std::string& name : checkpoint.files().names_under(prefix)) {
      const bool is_harmless = name.ends_with(".inv_freq") || name.ends_with(".k_scale") || name.ends_with(".v_scale");
      if (!known.contains(name) && !is_harmless) checkpoint.files().refuse(name, " is no tensor of H3's text encoder");
    }
  }
}

int64_t bytes_of(const io::Checkpoint& checkpoint, std::span<const nn::TensorSpec> specs) {
  int64_t bytes = 0;
  for (const nn::TensorSpec& spec : specs)
    bytes += spec.is_layer() ? checkpoint.info(spec.stored).resident_bytes : 4 * element_count(spec.shape);
  return bytes;
}

/// One presentation on its way through the layers. Its large tensors lie outside the arena, which can then shrink.
class Sequence {
 public:
  Sequence(Context& ctx, const Config& config, const Presentation& presentation, const QuantMatrix& embedding,
           const nn::Probe& probe)
      : ctx_(ctx), config_(config), arrangement_(arrange(config, presentation)) {
    const int64_t rows = std::ssize(presentation.ids);
    probe(ctx, "position_ids", arrangement_.positions);
    h_ = Tensor::empty({rows, config.text.hidden}, ctx.dtype(), ctx.device());
    for (int64_t first = 0; first < rows; first += kChunkRows) {
      const Tensor embedded = Tensor::empty({std::min(kChunkRows, rows - first), config.text.hidden}, DType::f32);
      ctx.threads().run(embedded.rows(), [&](int64_t row, int /*worker*/) {
        embedding.dequantize_row(presentation.ids[first + row], embedded.row<float>(row));
      });
      ctx.copy(ops::cast(ctx, upload(ctx, embedded), ctx.dtype()), h_.slice_rows(first, first + embedded.rows()));
    }
    rotation_ = rotation_of(config, arrangement_.positions).to(ctx.device());
    std::vector<int32_t> order(static_cast<size_t>(rows));
    places_.sequences = Tensor::from(order).to(ctx.device());
    std::iota(order.begin(), order.end(), 0);
    places_.positions = Tensor::from(order).to(ctx.device());
  }

  const Tensor& hidden() const { return h_; }

  void add_picture(const PictureFeatures& features) {
    ctx_.copy(features.embeddings, rows_of(pictures_.size(), features.embeddings));
    std::vector<Tensor>& kept = pictures_.emplace_back();
    for (const Tensor& feature : features.deepstack)
      ctx_.copy(feature, kept.emplace_back(Tensor::empty(feature.shape(), feature.dtype(), ctx_.device())));
  }

  void pass(const qwen::Layer& layer, int64_t index, const nn::Probe& probe) {
    const Shape cache{config_.text.key_heads, h_.rows(), config_.text.head_dim};
    const KvCache past{ctx_.empty(cache, h_.dtype()), ctx_.empty(cache, h_.dtype())};
    const Tensor h = probe(ctx_, cat("hidden.", index), h_);
    for (int64_t first = 0; first < h.rows(); first += kChunkRows) {
      const auto own = [&](const Tensor& all) { return all.slice_rows(first, std::min(first + kChunkRows, h.rows())); };
      const qwen::LayerInputs inputs{
          own(rotation_), {own(places_.sequences), own(places_.positions), true}, own(h).rows(), past};
      ctx_.copy(layer.forward(ctx_, own(h), inputs, probe.scope("layers", index)), own(h_));
    }
    for (size_t picture = 0; picture < pictures_.size(); ++picture) {
      if (index >= std::ssize(pictures_[picture])) continue;
      const Tensor& feature = pictures_[picture][index];
      const Tensor rows = rows_of(picture, feature);
      ops::add_residual(ctx_, {rows}, feature, rows);
    }
  }

 private:
  Tensor rows_of(size_t picture, const Tensor& feature) const {
    const int64_t first = arrangement_.picture_rows.at(picture);
    return h_.slice_rows(first, first + feature.rows());
  }

  Context& ctx_;
  const Config& config_;
  Arrangement arrangement_;
  Tensor h_;
  Tensor rotation_;
  TokenPositions places_;
  std::vector<std::vector<Tensor>> pictures_;
};

}  // namespace

Encoder::Encoder(io::Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)), config_(Config::of(checkpoint_)) {
  std::vector<std::string> prefixes{config_.text_root + "embed_tokens."};
  for (int64_t index = 0; index < config_.text.layers(); ++index)
    prefixes.push_back(cat(config_.text_root, "layers.", index, "."));
  check_tensors(checkpoint_, text_tensors(config_), prefixes);
}

void Encoder::check(const Presentation& presentation) const {
  arrange(config_, presentation);
  if (!presentation.pictures.empty()) check_tensors(checkpoint_, vision_tensors(config_), {config_.vision_root});
}

int64_t Encoder::bytes(const Options& options, std::span<const Presentation> presentations) const {
  const qwen::Config& text = config_.text;
  const VisionConfig& vision = config_.vision;
  const int64_t wide = element_bytes(options.dtype);
  int64_t rows = 0;
  int64_t longest = 0;
  int64_t patches = 0;
  for (const Presentation& presentation : presentations) {
    rows += std::ssize(presentation.ids);
    longest = std::max(longest, std::ssize(presentation.ids));
    for (const Tensor& picture : presentation.pictures)
      patches = std::max(patches, grid_of(vision, picture).tokens() * vision.merge * vision.merge);
  }
  const int64_t kept = rows * ((2 + std::ssize(vision.deepstack)) * text.hidden * wide + 4 * text.head_dim + 8);

  const nn::TensorTable table = text_tensors(config_);
  const size_t per_layer = (table.size() - 1) / static_cast<size_t>(text.layers());
  int64_t layer = 0;
  for (size_t first = 0; first + 1 < table.size(); first += per_layer)
    layer = std::max(layer, bytes_of(checkpoint_, std::span(table).subspan(first, per_layer)));
  const int64_t heads = (text.query_heads + 2 * text.key_heads) * text.head_dim;
  layer += std::min(longest, kChunkRows) * wide * (4 * text.intermediate + 3 * heads + 3 * text.hidden) +
           2 * longest * wide * text.key_heads * text.head_dim +
           std::min(2 * text.intermediate * text.hidden * wide, kMostExpandedBytes);

  const int64_t pixels = 3 * vision.patch_frames * vision.patch * vision.patch;
  const int64_t tower = patches == 0 ? 0
                                     : bytes_of(checkpoint_, vision_tensors(config_)) / kArenaSlack +
                                           patches * 4 * (2 * vision.ffn + 8 * vision.width + pixels);
  return kept + kArenaSlack * std::max(layer, tower);
}

std::vector<Tensor> Encoder::encode(Context& ctx, std::span<const Presentation> presentations, const Progress& progress,
                                    const nn::Probe& probe) const {
  const qwen::Config& text = config_.text;
  const auto report = [&](int64_t done) {
    if (progress) progress(done, text.layers());
  };
  std::vector<Sequence> sequences;
  {
    const QuantMatrix embedding =
        checkpoint_.linear(config_.text_root + "embed_tokens", ctx.threads(), {text.vocabulary, text.hidden}).matrix;
    std::optional<VisionTower> tower;
    for (const Presentation& presentation : presentations) {
      check(presentation);
      sequences.emplace_back(ctx, config_, presentation, embedding, probe);
      for (const Tensor& picture : presentation.pictures) {
        if (!tower) tower.emplace(ctx, checkpoint_, config_);
        sequences.back().add_picture(tower->see(
            picture, [&] { report(0); }, probe));
      }
    }
  }
  ctx.synchronize();
  ctx.arena().trim();
  const nn::Loader loader(ctx, checkpoint_, text_tensors(config_), {nn::Storage::arena});
  for (int64_t index = 0; index < text.layers(); ++index) {
    const qwen::Layer layer(loader.under(cat("layers.", index, ".")), text, index);
    for (Sequence& sequence : sequences) {
      sequence.pass(layer, index, probe);
      report(index);
    }
  }
  std::vector<Tensor> results;
  results.reserve(sequences.size());
  for (const Sequence& sequence : sequences) results.push_back(ctx.download(sequence.hidden()));
  report(text.layers());
  return results;
}

}  // namespace halfbyte::models::qwen_vl
