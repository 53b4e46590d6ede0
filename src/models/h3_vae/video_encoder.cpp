// The encoder: causal convolutions on each tile of each clip alone.
#include <algorithm>
#include <map>
#include <utility>

#include "core/arena.h"
#include "core/error.h"
#include "core/scalar.h"
#include "core/transfer.h"
#include "io/layer_reader.h"
#include "models/h3_vae/inventory.h"
#include "models/h3_vae/reading.h"
#include "models/h3_vae/tiles.h"
#include "models/h3_vae/video_vae.h"
#include "nn/convolution.h"
#include "nn/weight_store.h"
#include "ops/vae.h"

namespace halfbyte::models::h3_vae {
namespace {

constexpr int64_t kMostBatchPixels = int64_t{1} << 18;
/// The later levels have too few positions in one batch to fill a GPU, so they take several together.
constexpr int64_t kBatchesTogether = 7;

int64_t early_levels(const VideoConfig& config) { return std::min<int64_t>(2, std::ssize(config.widths)); }

/// The activations of a batch of tiles.
struct Volume {
  Tensor x;
  int frames;
  int height;
  int width;
};

/// Reads each weight when it is first used, and keeps it on the device.
class Network {
 public:
  Network(Context& ctx, const VideoVae& vae, DType dtype)
      : ctx_(ctx),
        dtype_(dtype),
        checkpoint_(vae.checkpoint()),
        config_(vae.config()),
        names_{vae.has_diffusers_names()} {}

  /// The early levels, on normalised pixels in f32.
  Volume begin(Volume pixels) {
    const Tensor colours =
        std::exchange(pixels.x, ctx_.empty({pixels.x.rows(), dtype_ == DType::f16 ? kF16Channels : kColours}, dtype_));
    ctx_.fill_zero(pixels.x);
    ops::convert(ctx_, colours, pixels.x.slice_cols(0, kColours));
    return run_levels(convolve("encoder.conv_in", pixels), 0, early_levels(config_));
  }

  /// From there to moments.
  Tensor finish(const Volume& begun) {
    const Volume h = run_levels(begun, early_levels(config_), std::ssize(config_.widths));
    return pointwise("quant_conv", convolve("encoder.conv_out", activate("encoder.norm_out", h)).x);
  }

 private:
  Volume run_levels(Volume h, int64_t first, int64_t end) {
    for (int64_t level = first; level < end; ++level) {
      for (int64_t index = 0; index < config_.blocks_per_level; ++index)
        h = residual_block(names_.residual_block(level, index), h);
      if (config_.space_strides[level] > 1)
        h = convolve(names_.downsampler(level), h, {}, config_.space_strides[level], config_.time_strides[level]);
    }
    return h;
  }

  Volume residual_block(const std::string& block, const Volume& x) {
    Volume h = convolve(block + "conv1", activate(block + "norm1", x));
    h = activate(block + "norm2", h);
    return convolve(block + "conv2", h, h.x.cols() == x.x.cols() ? x.x : pointwise(block + names_.shortcut(), x.x));
  }

  Volume activate(const std::string& name, Volume h) {
    const GroupNorm norm{vector(name + ".weight"), vector(name + ".bias"), config_.norm_groups, config_.group_norm_eps};
    h.x = ops::group_norm_silu(ctx_, h.x, int64_t{h.height} * h.width, norm);
    return h;
  }

  /// Zero frames come before the first, so a lone frame needs only a kernel's last taps. A stride in space leaves the
  /// padding at the far edges alone.
  Volume convolve(const std::string& name, const Volume& h, const Tensor& base = {}, int64_t space_stride = 1,
                  int64_t time_stride = 1) {
    const int time_taps = h.frames == 1 ? 1 : kVideoTaps;
    const auto side = [&](int size) {
      return WindowAxis{size, kVideoTaps, static_cast<int>(space_stride), 1, space_stride == 1 ? 1 : 0, 1, true};
    };
    const Window window{
        {h.frames, time_taps, static_cast<int>(time_stride), 1, time_taps - 1}, side(h.height), side(h.width)};
    return {slide(name, h.x, window, base), window.time.outputs(), window.y.outputs(), window.x.outputs()};
  }

  Tensor pointwise(const std::string& name, const Tensor& x) { return slide(name, x, {}, {}); }

  Tensor slide(const std::string& name, const Tensor& x, const Window& window, const Tensor& base) {
    auto known = layers_.find(name);
    if (known == layers_.end() || known->second.inputs() != window.taps() * x.cols()) {
      layers_.erase(name);
      known = layers_.emplace(name, load_convolution(ctx_, checkpoint_, name, window.taps(), x.cols(), dtype_)).first;
    }
    return nn::convolve(ctx_, known->second, x, window, base);
  }

  const Tensor& vector(const std::string& name) {
    Tensor& values = vectors_[name];
    if (!values) values = keep_on_device(ctx_, read_vector(checkpoint_, name));
    return values;
  }

  Context& ctx_;
  DType dtype_;
  const io::Checkpoint& checkpoint_;
  const VideoConfig& config_;
  VideoNames names_;
  std::map<std::string, nn::Linear> layers_;
  std::map<std::string, Tensor> vectors_;
};

/// The sizes of one video's work.
struct Plan {
  Plan(const VideoConfig& config, const VideoSize& size)
      : config(config),
        height(ceil_div(size.height, config.space_ratio())),
        width(ceil_div(size.width, config.space_ratio())),
        tiles(config, height, width),
        clip{size.frames == 1 ? 1 : config.clip_frames, tiles.height * config.space_ratio(),
             tiles.width * config.space_ratio()},
        clip_latents(ceil_div(clip.frames, config.time_ratio())),
        batch(tiles.batch(kMostBatchPixels / tile_pixels())) {}

  int64_t tile_pixels() const { return clip.frames * clip.height * clip.width; }
  int64_t tile_latents() const { return clip_latents * tiles.height * tiles.width; }

  /// A bound on what is taken from the arena. A residual block holds four volumes, and a fifth allows for gaps.
  int64_t work_bytes() const {
    int64_t pixels = clip.height * clip.width, frames = clip.frames, largest = 0, joined = 0;
    for (int64_t level = 0; level < std::ssize(config.widths); ++level) {
      const bool is_early = level < early_levels(config);
      const int64_t width = std::max(config.widths[level], config.widths[level > 0 ? level - 1 : 0]);
      largest = std::max(largest, (is_early ? 1 : kBatchesTogether) * frames * pixels * width);
      pixels /= config.space_strides[level] * config.space_strides[level];
      frames = ceil_div(frames, config.time_strides[level]);
      if (is_early) joined = kBatchesTogether * frames * pixels * config.widths[level];
    }
    const int64_t moments = 2 * config.latent_channels * tiles.count() * tile_latents();
    return 4 * (batch * (5 * largest + joined + (kColours + kF16Channels) * tile_pixels()) + 2 * moments) +
           nn::kConvolutionScratchBytes;
  }

  const VideoConfig& config;
  int64_t height;  ///< in latents
  int64_t width;
  Tiles tiles;
  VideoSize clip;  ///< of one tile
  int64_t clip_latents;
  int64_t batch;
};

/// The normalised pixels of tiles `first` to `end` in the clip that starts at `first_frame`. The last frame is
/// repeated.
Tensor tile_pixels(const Plan& plan, const Tensor& frames, int64_t first_frame, int64_t first, int64_t end,
                   ThreadPool& threads) {
  const VideoSize& clip = plan.clip;
  const Tensor lines = Tensor::empty({(end - first) * clip.frames * clip.height, clip.width * kColours}, DType::f32);
  const int64_t side = plan.config.space_ratio(), count = lines.cols();
  const float brightest = frames.dtype() == DType::u8 ? 255 : 1;
  threads.run(lines.rows(), [&](int64_t line, int /*worker*/) {
    const int64_t tile = first + line / clip.height / clip.frames;
    const int64_t frame = std::min(first_frame + line / clip.height % clip.frames, frames.rows() - 1);
    const int64_t pixel =
        (plan.tiles.top(tile) * side + line % clip.height) * frames.dim(2) + plan.tiles.left(tile) * side;
    auto* values = lines.row<float>(line);
    load_floats(frames.row<std::byte>(frame) + pixel * kColours * element_bytes(frames.dtype()), frames.dtype(), count,
                values);
    for (int64_t i = 0; i < count; ++i)
      values[i] = (values[i] / brightest - kPixelScale.means[i % kColours]) / kPixelScale.deviations[i % kColours];
  });
  return lines.reshape({lines.size() / kColours, kColours});
}

DType usual_dtype(Context& ctx, const VideoConfig& config) {
  const auto fits = [](int64_t channels) { return channels % kF16Channels == 0; };
  const bool suits_f16 = std::ranges::all_of(config.widths, fits) && fits(2 * config.latent_channels);
  return ctx.dtype() == DType::bf16 && suits_f16 && ops::offers_f16(ctx) ? DType::f16 : DType::f32;
}

}  // namespace

int64_t VideoVae::encoder_bytes(const Options& options, const VideoSize& size) const {
  int64_t bytes = Plan(config_, size).work_bytes();
  for (const Parameter& parameter : video_encoder_inventory(config_, {has_diffusers_names_}).parameters) {
    const int64_t time_taps = parameter.kind == Parameter::Kind::kernel ? parameter.shape[2] : 1;
    bytes +=
        nn::allocated_bytes(options.device, 4 * element_count(parameter.shape) / (size.frames == 1 ? time_taps : 1));
  }
  return bytes;
}

class VideoEncoder::State {
 public:
  State(Context& ctx, VideoVae vae, DType dtype)
      : ctx_(ctx), vae_(std::move(vae)), dtype_(dtype), network_(ctx, vae_, dtype) {
    vae_.check_encoder();
  }

  Tensor moments(const Tensor& given, const Progress& progress) {
    const VideoConfig& config = vae_.config();
    check_frames(given);
    const Tensor frames = given.dtype() == DType::u8 ? given.to(Device::cpu()) : finite_input(given, "the frames");
    const Plan plan(config, {frames.rows(), frames.dim(1), frames.dim(2)});
    ctx_.arena().reserve(plan.work_bytes());
    Tensor all = Tensor::empty({2 * config.latent_channels, config.latents_of(frames.rows()), plan.height, plan.width},
                               DType::f32);
    const int64_t clips = ceil_div(frames.rows(), plan.clip.frames),
                  clip_size = plan.clip_latents * plan.height * plan.width;
    for (int64_t clip = 0; clip < clips; ++clip) {
      const Tensor stitched =
          encode_clip(plan, frames, clip * plan.clip.frames, [&](int64_t tiles_done, int64_t tiles) {
            if (progress) progress(clip * tiles + tiles_done, clips * tiles);
          });
      const float* source = stitched.data<float>();
      for (int64_t i = clip * clip_size; i < std::min(all.cols(), (clip + 1) * clip_size); ++i) {
        for (int64_t channel = 0; channel < all.rows(); ++channel) all.row<float>(channel)[i] = *source++;
      }
    }
    require(io::first_not_finite(all.data(), DType::f32, all.size()) < 0, vae_.checkpoint().path(),
            " encodes these frames to NaN or infinity. `halfbyte inspect --verify` finds damaged weights; if there are "
            "none, try --dtype f32");
    return all;
  }

 private:
  void check_frames(const Tensor& frames) const {
    require(frames.rank() == 4 && frames.dim(3) == kColours && frames.size() > 0, "the frames are ", frames.shape(),
            ", but [frames, height, width, 3] is needed");
    const int64_t ratio = vae_.config().space_ratio(), height = frames.dim(1), width = frames.dim(2);
    require(height % ratio == 0 && width % ratio == 0 && std::min(height, width) > ratio, "frames of ", width, "x",
            height, " cannot be encoded: both sides must be multiples of ", ratio, ", and at least ", 2 * ratio);
  }

  Volume begin_tiles(const Plan& plan, const Tensor& frames, int64_t first_frame, int64_t first, int64_t end,
                     const Progress& progress) {
    Volume joined{};
    for (int64_t tile = first; tile < end; tile += plan.batch) {
      const int64_t count = std::min(plan.batch, end - tile);
      const Volume begun = network_.begin(
          {upload(ctx_, tile_pixels(plan, frames, first_frame, tile, tile + count, ctx_.threads())),
           static_cast<int>(plan.clip.frames), static_cast<int>(plan.clip.height), static_cast<int>(plan.clip.width)});
      const int64_t rows = begun.x.rows() / count;
      if (!joined.x)
        joined = {ctx_.empty({(end - first) * rows, begun.x.cols()}, dtype_), begun.frames, begun.height, begun.width};
      ctx_.copy(begun.x, joined.x.slice_rows((tile - first) * rows, (tile + count - first) * rows));
      progress(tile + count, plan.tiles.count());
    }
    return joined;
  }

  /// On the host, as [latents, height, width, moments].
  Tensor encode_clip(const Plan& plan, const Tensor& frames, int64_t first_frame, const Progress& progress) {
    const int64_t tiles = plan.tiles.count(), channels = 2 * plan.config.latent_channels;
    const Tensor moments = ctx_.empty({tiles * plan.tile_latents(), channels}, dtype_);
    for (int64_t first = 0; first < tiles; first += kBatchesTogether * plan.batch) {
      const int64_t end = std::min(tiles, first + kBatchesTogether * plan.batch);
      ctx_.copy(network_.finish(begin_tiles(plan, frames, first_frame, first, end, progress)),
                moments.slice_rows(first * plan.tile_latents(), end * plan.tile_latents()));
    }
    return ctx_.download(ops::stitch(ctx_, moments, plan.tiles.grid(ctx_, plan.tile_latents()), 0,
                                     {plan.clip_latents, plan.height, plan.width, channels}));
  }

  Context& ctx_;
  VideoVae vae_;
  DType dtype_;
  Network network_;
};

VideoEncoder::VideoEncoder(Context& ctx, const VideoVae& vae, std::optional<DType> dtype)
    : state_(std::make_unique<State>(ctx, vae, dtype.value_or(usual_dtype(ctx, vae.config())))) {}
VideoEncoder::~VideoEncoder() = default;

Tensor VideoEncoder::moments(const Tensor& frames, const Progress& progress) {
  return state_->moments(frames, progress);
}

}  // namespace halfbyte::models::h3_vae
