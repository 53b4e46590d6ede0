#include "models/h3/latents.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::models::h3 {
namespace {

constexpr int64_t kLargestSide = 1 << 16;
constexpr int64_t kMostFrames = 1 << 20;

void check_side(std::string_view name, int64_t pixels, int64_t grid) {
  require(pixels > 0 && pixels <= kLargestSide, "the ", name, " must be from ", grid, " to ", kLargestSide, ", not ",
          pixels);
  const int64_t below = pixels / grid * grid;
  require(pixels == below, "the ", name, " must be a multiple of ", grid, ", not ", pixels, ": use ",
          below > 0 ? cat(below, " or ") : "", below + grid);
}

/// Calls `visit(index in the latent, index in the rows)` for every element.
template <class Visit>
void for_each_pixel(const LatentSize& size, int64_t channels, const Visit& visit) {
  int64_t index = 0;
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t line = 0; line < size.frames * size.height; ++line) {
      for (int64_t x = 0; x < size.width; ++x) {
        const int64_t row = line / kPatch * (size.width / kPatch) + x / kPatch;
        visit(index++, ((row * channels + channel) * kPatch + line % kPatch) * kPatch + x % kPatch);
      }
    }
  }
}

Tensor transpose(const Tensor& matrix) {
  Tensor result = Tensor::empty({matrix.cols(), matrix.rows()}, DType::f32);
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    for (int64_t col = 0; col < matrix.cols(); ++col) result.row<float>(col)[row] = matrix.row<float>(row)[col];
  }
  return result;
}

}  // namespace

int64_t align_frames(int64_t frames) {
  require(frames > 0 && frames <= kMostFrames, "the number of frames must be from 1 to ", kMostFrames, ", not ",
          frames);
  return kFirstFrames + round_up(std::max<int64_t>(frames - kFirstFrames, 0), kChunkFrames);
}

int64_t whole_frames(int64_t frames) {
  return frames < kFirstFrames ? 1 : frames - (frames - kFirstFrames) % kChunkFrames;
}

int64_t frames_in(int64_t latent_frames) { return 4 * latent_frames - 3 * ceil_div(latent_frames, kChunkLatents); }

LatentSize latent_size(int64_t width, int64_t height, int64_t frames, int64_t pixels_per_latent) {
  check_side("width", width, pixels_per_latent * kPatch);
  check_side("height", height, pixels_per_latent * kPatch);
  frames = align_frames(frames);
  return {2 + kChunkLatents * (frames / kChunkFrames), height / pixels_per_latent, width / pixels_per_latent,
          std::llround(static_cast<double>(frames) * kAudioStepsPerFrame)};
}

LatentSize size_of(const Latents& latents) {
  const Tensor& video = latents.video;
  LatentSize size = video ? LatentSize{video.dim(2), video.dim(3), video.dim(4)} : LatentSize{};
  if (latents.audio) size.audio_steps = latents.audio.dim(3);
  return size;
}

bool is_finite(const Tensor& values) {
  const std::vector<float> all = values.floats();
  return std::all_of(all.begin(), all.end(), [](float value) { return std::isfinite(value); });
}

void check_latents(const Latents& latents, const Config& config, std::string_view what) {
  if (const Tensor& video = latents.video) {
    require(video.rank() == 5 && video.size() > 0 && video.dim(0) == 1 && video.dim(1) == config.video_channels &&
                video.dim(3) % kPatch == 0 && video.dim(4) % kPatch == 0,
            what, ": video is ", video.shape(), ", but must be [1, ", config.video_channels,
            ", frames, height, width] with an even height and width");
    require(is_finite(video), what, ": video holds NaN or infinity");
  }
  if (const Tensor& audio = latents.audio) {
    require(audio.rank() == 4 && audio.size() > 0 && audio.dim(0) == 1 && audio.dim(1) == config.audio_channels &&
                audio.dim(2) == 2,
            what, ": audio is ", audio.shape(), ", but must be [1, ", config.audio_channels, ", 2, steps]");
    require(is_finite(audio), what, ": audio holds NaN or infinity");
  }
}

LatentRows to_rows(const Latents& latents) {
  const LatentSize size = size_of(latents);
  LatentRows rows;
  if (latents.video) {
    const int64_t channels = latents.video.dim(1);
    rows.video = Tensor::empty({size.video_rows(), channels * kPatch * kPatch}, DType::f32);
    const auto* source = latents.video.data<float>();
    auto* target = rows.video.data<float>();
    for_each_pixel(size, channels, [&](int64_t in_latent, int64_t in_rows) { target[in_rows] = source[in_latent]; });
  }
  if (latents.audio) rows.audio = transpose(latents.audio.reshape({latents.audio.dim(1), size.audio_rows()}));
  return rows;
}

Latents from_rows(const LatentRows& rows, const LatentSize& size) {
  const int64_t channels = rows.video.cols() / (kPatch * kPatch);
  Latents latents{Tensor::empty(size.video_shape(channels), DType::f32),
                  transpose(rows.audio).reshape(size.audio_shape(rows.audio.cols()))};
  const auto* source = rows.video.data<float>();
  auto* target = latents.video.data<float>();
  for_each_pixel(size, channels, [&](int64_t in_latent, int64_t in_rows) { target[in_latent] = source[in_rows]; });
  return latents;
}

}  // namespace halfbyte::models::h3
