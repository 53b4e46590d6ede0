// A video is decoded in chunks of a clip's latents and the first few of the next. The frames of those few are a tail,
// from which the next chunk fades in.
#include <algorithm>
#include <optional>
#include <utility>

#include "core/arena.h"
#include "core/error.h"
#include "core/scalar.h"
#include "core/transfer.h"
#include "models/h3_vae/reading.h"
#include "models/h3_vae/tiles.h"
#include "models/h3_vae/transformer.h"

namespace halfbyte::models::h3_vae {
namespace {

// With this many tokens the GEMMs fill an H100 evenly; more would only take memory.
constexpr int64_t kMostBatchRows = 32768;

/// The sizes of one video's work.
struct Plan {
  Plan(const VideoConfig& config, int64_t latent_height, int64_t latent_width)
      : config(config),
        height(latent_height * config.space_ratio()),
        width(latent_width * config.space_ratio()),
        tail_latents(config.dropped_latents > 0 ? config.clip_latents() - config.dropped_latents : 0),
        tiles(config, latent_height, latent_width),
        tile{config.clip_latents() + tail_latents, tiles.height, tiles.width} {}
  Plan(const VideoConfig& config, const VideoSize& size)
      : Plan(config, ceil_div(size.height, config.space_ratio()), ceil_div(size.width, config.space_ratio())) {}

  int64_t tile_rows() const { return tile.rows(config); }
  int64_t usual_batch() const { return tiles.batch(kMostBatchRows / tile_rows()); }
  int64_t chunks(int64_t latent_frames) const {
    return std::max<int64_t>(1, ceil_div(latent_frames - tail_latents, config.clip_latents()));
  }

  /// A bound on what is taken from the arena. A chunk's frames exist stitched, finished and waiting for the sink.
  int64_t work_bytes(DType dtype, int64_t batch) const {
    const int64_t chunk_bytes =
        tiles.count() * tile_rows() * (config.patch_values() * element_bytes(dtype) + 4 * config.latent_channels);
    const int64_t frame_bytes =
        4 * (config.clip_frames + config.frames_of(tail_latents)) * height * (width * kColours + 1);
    return chunk_bytes + 3 * frame_bytes + batch * tile_rows() * Transformer::row_bytes(config, dtype) +
           Transformer::scratch_bytes(config);
  }

  const VideoConfig& config;
  int64_t height;  ///< in pixels
  int64_t width;
  int64_t tail_latents;
  Tiles tiles;
  TileSize tile;
};

/// The rows of all tiles of the chunk that starts at `first_latent`, not normalised. The last latent is repeated.
Tensor chunk_rows(const Plan& plan, const Tensor& latents, int64_t first_latent, ThreadPool& threads) {
  const VideoConfig& config = plan.config;
  const int64_t frames = latents.dim(1), height = latents.dim(2), width = latents.dim(3), channel_size = latents.cols();
  const float *means = config.latents_mean.data(), *deviations = config.latents_std.data();
  Tensor rows = Tensor::zeros({plan.tiles.count() * plan.tile_rows(), config.latent_channels}, DType::f32);
  threads.run(plan.tiles.count(), [&](int64_t tile, int /*worker*/) {
    auto* target = rows.row<float>(tile * plan.tile_rows());
    for (int64_t line = 0; line < plan.tile.frames * plan.tile.height; ++line) {
      const int64_t t = std::min(first_latent + line / plan.tile.height, frames - 1);
      const int64_t y = plan.tiles.top(tile) + line % plan.tile.height;
      const float* source = latents.data<float>() + (t * height + y) * width + plan.tiles.left(tile);
      for (int64_t x = 0; x < plan.tile.width; ++x) {
        for (int64_t channel = 0; channel < config.latent_channels; ++channel)
          *target++ = source[channel * channel_size + x] * deviations[channel] + means[channel];
      }
    }
  });
  return rows;
}

/// Frames on their way from the device to the sink.
struct Delivery {
  int64_t first;
  Download pixels;
  Download faults;
};

/// One call of `VideoDecoder::decode`.
class Decoding {
 public:
  Decoding(Context& ctx, Transformer& transformer, const Plan& plan, int64_t batch, const VideoDecodeOptions& options)
      : ctx_(ctx),
        transformer_(transformer),
        plan_(plan),
        config_(plan.config),
        options_(options),
        batch_(batch),
        constants_(transformer.constants(plan.tile, batch)),
        grid_(plan.tiles.grid(ctx, plan.tile_rows(), config_.time_ratio(), config_.space_ratio())) {}

  void run(const Tensor& latents, const FrameSink& sink, const std::string& model_path) {
    const int64_t chunks = plan_.chunks(latents.dim(1));
    frames_ = config_.frames_of(latents.dim(1));
    steps_ = chunks * ceil_div(plan_.tiles.count(), batch_) * config_.blocks;
    std::vector<Delivery> waiting;
    for (int64_t chunk = 0; chunk <= chunks; ++chunk) {
      // A chunk is queued before the last one is fetched, so that a GPU works while the sink does.
      std::vector<Delivery> queued =
          chunk < chunks ? decode_chunk(latents, chunk, chunk + 1 == chunks) : std::vector<Delivery>();
      for (const Delivery& delivery : std::exchange(waiting, std::move(queued))) deliver(delivery, sink, model_path);
    }
  }

 private:
  Tensor decode_tiles(const Tensor& host_rows, const nn::Probe& probe) {
    const Tensor rows = upload(ctx_, host_rows);
    Tensor patches = ctx_.empty({rows.rows(), config_.patch_values()}, transformer_.dtype());
    for (int64_t first = 0; first < rows.rows(); first += batch_ * plan_.tile_rows()) {
      const int64_t end = std::min(rows.rows(), first + batch_ * plan_.tile_rows());
      transformer_.forward(rows.slice_rows(first, end), constants_, patches.slice_rows(first, end),
                           first == 0 ? probe : nn::Probe(), [&] {
                             if (options_.progress) options_.progress(++steps_done_, steps_);
                           });
    }
    if (probe.wants("tile0.pixels")) probe(ctx_, "tile0.pixels", first_tile(patches));
    return patches;
  }

  Tensor first_tile(const Tensor& patches) const {
    TileGrid alone = grid_;
    alone.tops = alone.lefts = grid_.tops.slice_rows(0, 1);
    const int64_t side = config_.space_ratio();
    return ops::stitch(
        ctx_, patches.slice_rows(0, plan_.tile_rows()), alone, 0,
        {plan_.tile.frames * config_.time_ratio(), plan_.tile.height * side, plan_.tile.width * side, kColours});
  }

  std::vector<Delivery> decode_chunk(const Tensor& latents, int64_t chunk, bool is_last) {
    const Tensor patches = decode_tiles(chunk_rows(plan_, latents, chunk * config_.clip_latents(), ctx_.threads()),
                                        chunk == 0 ? options_.probe : nn::Probe());
    // A clip's first latent gives as many frames as any other, but only the last of them belong to the video.
    const int64_t decoded_frames = config_.clip_latents() * config_.time_ratio();
    const auto stitch_clip = [&](int64_t clip, int64_t frames) {
      const int64_t first = (clip + 1) * decoded_frames - config_.clip_frames;
      return frames > 0 ? ops::stitch(ctx_, patches, grid_, first, {frames, plan_.height, plan_.width, kColours})
                        : Tensor();
    };
    std::vector<Delivery> deliveries;
    finish(stitch_clip(0, config_.clip_frames), std::exchange(tail_, {}), chunk * config_.clip_frames, deliveries);
    tail_ = stitch_clip(1, config_.frames_of(plan_.tail_latents));
    if (is_last && tail_) finish(tail_, {}, (chunk + 1) * config_.clip_frames, deliveries);
    return deliveries;
  }

  /// Leaves out the frames of repeated latents.
  void finish(const Tensor& frames, const Tensor& fading, int64_t first, std::vector<Delivery>& deliveries) const {
    if (first >= frames_) return;
    const Tensor wanted = frames.slice_rows(0, std::min(frames.rows(), frames_ - first));
    const ops::FinishedFrames finished = ops::finish_frames(ctx_, wanted, fading, kPixelScale, options_.pixels);
    deliveries.push_back({first, {ctx_, finished.pixels}, {ctx_, finished.faults}});
  }

  void deliver(const Delivery& delivery, const FrameSink& sink, const std::string& model_path) const {
    const Tensor faults = delivery.faults.fetch();
    const auto* lines = faults.data<int32_t>();
    const int64_t line = std::find(lines, lines + faults.size(), 1) - lines;
    require(line == faults.size(), "frame ", delivery.first + line / plan_.height,
            " decodes to NaN or infinity: ", model_path,
            " may be damaged, or the latents far too large. If it ran in f16, try --dtype f32");
    sink(delivery.first, delivery.pixels.fetch());
  }

  Context& ctx_;
  Transformer& transformer_;
  const Plan& plan_;
  const VideoConfig& config_;
  const VideoDecodeOptions& options_;
  int64_t batch_;
  Transformer::Constants constants_;
  TileGrid grid_;
  Tensor tail_;
  int64_t frames_ = 0;
  int64_t steps_ = 0;
  int64_t steps_done_ = 0;
};

}  // namespace

int64_t VideoVae::decoder_bytes(const Options& options, const VideoSize& size) const {
  const Plan plan(config_, size);
  return Transformer::weight_bytes(*this, options) + plan.work_bytes(options.dtype, plan.usual_batch());
}

int64_t VideoVae::least_decoder_bytes(const Options& options, const VideoSize& size) const {
  return Transformer::weight_bytes(*this, options) + Plan(config_, size).work_bytes(options.dtype, 1);
}

class VideoDecoder::State {
 public:
  State(Context& ctx, VideoVae vae) : ctx_(ctx), vae_(std::move(vae)) { vae_.check_decoder(); }

  const VideoConfig& config() const { return vae_.config(); }

  void decode(const Tensor& latents, const FrameSink& sink, const VideoDecodeOptions& options) {
    require(latents.rank() == 4 && latents.rows() == config().latent_channels && latents.size() > 0,
            "the video latents are ", latents.shape(), ", but this VAE needs [", config().latent_channels,
            ", frames, height, width]");
    const Tensor values = finite_input(latents, "the video latents");
    const Plan plan(config(), latents.dim(2), latents.dim(3));
    const int64_t batch = batch_within(plan, options.max_bytes);
    ctx_.arena().reserve(plan.work_bytes(ctx_.dtype(), batch));
    if (!transformer_) transformer_.emplace(ctx_, vae_);
    Decoding(ctx_, *transformer_, plan, batch, options).run(values, sink, vae_.checkpoint().path());
  }

 private:
  int64_t batch_within(const Plan& plan, int64_t max_bytes) const {
    int64_t batch = plan.usual_batch();
    if (max_bytes == 0) return batch;
    const int64_t weight_bytes = Transformer::weight_bytes(vae_, ctx_.options());
    while (batch > 0 && weight_bytes + plan.work_bytes(ctx_.dtype(), batch) > max_bytes) --batch;
    require(batch > 0, "decoding ", plan.width, "x", plan.height, " needs ",
            format_bytes(weight_bytes + plan.work_bytes(ctx_.dtype(), 1)), ", but the limit is ",
            format_bytes(max_bytes));
    return plan.tiles.batch(batch);
  }

  Context& ctx_;
  VideoVae vae_;
  std::optional<Transformer> transformer_;
};

VideoDecoder::VideoDecoder(Context& ctx, const VideoVae& vae) : state_(std::make_unique<State>(ctx, vae)) {}
VideoDecoder::~VideoDecoder() = default;

void VideoDecoder::decode(const Tensor& latents, const FrameSink& sink, const VideoDecodeOptions& options) {
  state_->decode(latents, sink, options);
}

Tensor VideoDecoder::decode_all(const Tensor& latents, const VideoDecodeOptions& options) {
  Tensor all;
  const auto keep = [&](int64_t first, const Tensor& frames) {
    if (!all)
      all = Tensor::empty({state_->config().frames_of(latents.dim(1)), frames.dim(1), frames.dim(2), kColours},
                          frames.dtype());
    copy(frames, all.slice_rows(first, first + frames.rows()));
  };
  decode(latents, keep, options);
  return all;
}

}  // namespace halfbyte::models::h3_vae
