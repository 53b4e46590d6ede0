#include "jobs/h3/video/edit.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::jobs {
namespace {

/// Three chunks of frames last a whole number of audio steps, so two clips' latents can be joined only there.
constexpr int64_t kJointChunks = 3;
/// Lossy files leave a mask's black and white about this far off.
constexpr int kMaskNoise = 16;
/// The source's own sound gives way to the decoded one over this many audio steps, 50 ms.
constexpr double kFadeSteps = 2;

double steps_in(int64_t frames) { return static_cast<double>(frames) * 5 / 3; }

/// A stream as rows that run through time: a channel of video, or a side of a channel of audio.
Tensor along_time(const Tensor& stream) {
  const int64_t rows = stream.dim(1) * (stream.rank() == 4 ? stream.dim(2) : 1);
  return stream.reshape({rows, stream.size() / rows});
}

int time_axis(const Tensor& stream) { return stream.rank() == 4 ? 3 : 2; }

/// Times `begin` to `end` of a stream.
Tensor cut(const Tensor& stream, int64_t begin, int64_t end) {
  Shape shape = stream.shape();
  const int64_t width = along_time(stream).cols() / std::exchange(shape[time_axis(stream)], end - begin);
  return along_time(stream).slice_cols(begin * width, end * width).clone().reshape(shape);
}

/// `target` with its beginning replaced by as much of `start` as fits.
Tensor overlaid(const Tensor& target, const Tensor& start) {
  if (!start) return target;
  const Tensor result = target.clone();
  const int64_t cols = std::min(along_time(start).cols(), along_time(result).cols());
  copy(along_time(start).slice_cols(0, cols), along_time(result).slice_cols(0, cols));
  return result;
}

Tensor concatenate(const Tensor& first, const Tensor& second) {
  Shape shape = first.shape();
  shape[time_axis(first)] += second.dim(time_axis(first));
  const Tensor both = overlaid(Tensor::zeros(shape, DType::f32), first), rows = along_time(both);
  copy(along_time(second), rows.slice_cols(along_time(first).cols(), rows.cols()));
  return both;
}

/// Silence follows a sound that is too short.
Tensor fit_sound(const Tensor& sound, int64_t samples) {
  const Tensor fitted = Tensor::zeros({2, samples}, DType::f32);
  if (sound) copy(sound, fitted.slice_cols(0, sound.cols()));
  return fitted;
}

}  // namespace

Edit::Edit(const EditRequest& request, const h3::LatentSize& size, int64_t pixels_per_latent, int64_t samples_per_step)
    : size_(size), pixels_per_latent_(pixels_per_latent), samples_per_step_(samples_per_step) {
  const int64_t frames = h3::frames_in(size.frames);
  // The last audio step may end a little before the frames do.
  const int64_t samples = (size.audio_steps + 1) * samples_per_step;
  redone_ = request.redone.value_or(FrameRange{0, frames});
  if (request.latents.video) take_latents(request);
  require(redone_.begin >= 0 && redone_.begin < std::min(redone_.end, frames), "frames ", redone_.begin, " to ",
          redone_.end - 1, " cannot be made anew in a clip of ", frames, " frames, counted from 0");
  redone_.end = std::min(redone_.end, frames);
  if (request.source) {
    media_ = checked_copy(request.source, frames, samples, "the source");
    const Tensor& own = media_.frames;
    require(own && own.dim(1) == size.height * pixels_per_latent && own.dim(2) == size.width * pixels_per_latent,
            "the source has no frames of the clip's size");
  }
  const bool has_source = media_ || latents_.video;
  require(has_source || (!request.mask && !request.redone), "a mask needs a --source, the clip that it keeps parts of");
  const int64_t own = media_ ? media_.frames.rows() : h3::frames_in(size_of(latents_).frames);
  require(!has_source || own >= frames || (own == redone_.begin && redone_.end == frames), "the source has ", own,
          " frames, but the clip has ", frames, ". Lower --frames, or go on from it with --extend");
  if (request.mask) take_mask(request.mask);

  const bool has_sound = media_.sound || latents_.audio;
  redone_steps_ = {
      static_cast<int64_t>(steps_in(redone_.begin)),
      redone_.end == frames ? size.audio_steps + 1 : static_cast<int64_t>(std::ceil(steps_in(redone_.end)))};
  if (!has_sound) redone_steps_ = {0, size.audio_steps + 1};
  if (request.soundtrack || (has_sound && mask_)) redone_steps_ = {};
  if (request.soundtrack) media_.sound = checked_copy({{}, request.soundtrack}, 0, samples, "the soundtrack").sound;
  if (media_) media_.sound = fit_sound(media_.sound, samples);
}

void Edit::take_latents(const EditRequest& request) {
  const h3::LatentSize own = size_of(request.latents);
  require(own.height == size_.height && own.width == size_.width, "the latents are of a clip of ",
          own.width * pixels_per_latent_, "x", own.height * pixels_per_latent_,
          ", and cannot be resized. Leave out --width and --height, or start from the clip's mp4");
  latents_ = request.latents;
  if (!request.overlap) return;
  const int64_t own_frames = h3::frames_in(own.frames), frames = h3::frames_in(size_.frames);
  const int64_t chunks =
      std::max<int64_t>(own_frames - *request.overlap, 0) / h3::kChunkFrames / kJointChunks * kJointChunks;
  const int64_t first_frame = chunks * h3::kChunkLatents,
                first_step = std::llround(steps_in(chunks * h3::kChunkFrames));
  require(first_step < own.audio_steps, "the latents have ", own.audio_steps,
          " steps of audio, too few for their frames");
  if (chunks > 0) earlier_ = {cut(latents_.video, 0, first_frame), cut(latents_.audio, 0, first_step)};
  latents_ = {cut(latents_.video, first_frame, own.frames), cut(latents_.audio, first_step, own.audio_steps)};
  redone_ = {own_frames - chunks * h3::kChunkFrames, frames};
  require(redone_.begin < frames, "going on from these latents repeats their last ", redone_.begin,
          " frames, so --frames must be more than that");
}

void Edit::take_mask(const Tensor& mask) {
  const Shape one{1, size_.height * pixels_per_latent_, size_.width * pixels_per_latent_};
  const Shape all{h3::frames_in(size_.frames), one[1], one[2]};
  require(mask.dtype() == DType::u8 && (mask.shape() == one || mask.shape() == all), "the mask is ",
          name_of(mask.dtype()), " ", mask.shape(), ", but must be u8 ", one, " or ", all);
  mask_ = mask.to(Device::cpu()).clone();
  auto* levels = mask_.data<uint8_t>();
  std::transform(levels, levels + mask_.size(), levels, [](uint8_t level) -> uint8_t {
    return level < kMaskNoise ? 0 : level > UINT8_MAX - kMaskNoise ? UINT8_MAX : level;
  });
  require(std::ranges::count(kept_video(), false) > 0,
          "the mask leaves nothing to make: it must be white where the picture is to change");
}

const uint8_t* Edit::mask_of(int64_t frame) const { return mask_.row<uint8_t>(mask_.rows() == 1 ? 0 : frame); }

// A token is made anew if any of its pixels is mostly so.
std::vector<bool> Edit::kept_video() const {
  const int64_t side = pixels_per_latent_ * h3::kPatch, across = size_.width / h3::kPatch;
  const int64_t frame_rows = size_.video_rows() / size_.frames, width = across * side;
  std::vector<bool> kept(size_.video_rows(), true);
  for (int64_t latent = 0; latent < size_.frames; ++latent) {
    const auto own = kept.begin() + latent * frame_rows;
    for (int64_t frame = h3::frames_in(latent); frame < h3::frames_in(latent + 1); ++frame) {
      if (!is_redone(frame)) continue;
      if (!mask_) std::fill_n(own, frame_rows, false);
      for (int64_t pixel = 0; mask_ && pixel < mask_.cols(); pixel += side) {
        const uint8_t* run = mask_of(frame) + pixel;
        if (*std::max_element(run, run + side) > INT8_MAX)
          own[pixel / width / side * across + pixel % width / side] = false;
      }
    }
  }
  return kept;
}

std::vector<bool> Edit::kept_audio() const {
  std::vector<bool> kept(size_.audio_rows());
  for (int64_t row = 0; row < size_.audio_rows(); ++row)
    kept[row] = row % size_.audio_steps < redone_steps_.begin || row % size_.audio_steps >= redone_steps_.end;
  return kept;
}

Source Edit::source(const h3::Latents& encoded, const h3::Latents& blank) const {
  if (!media_ && !latents_.video) return {};
  const auto unless_none = [](std::vector<bool> kept) {
    if (std::ranges::count(kept, true) == 0) kept.clear();
    return kept;
  };
  return {{overlaid(blank.video, encoded.video ? encoded.video : latents_.video),
           overlaid(blank.audio, encoded.audio ? encoded.audio : latents_.audio)},
          unless_none(kept_video()),
          unless_none(kept_audio())};
}

int64_t Edit::earlier_frames() const { return h3::frames_in(size_of(earlier_).frames); }

h3::Latents Edit::joined(const h3::Latents& sampled) const {
  if (!earlier_.video) return sampled;
  return {concatenate(earlier_.video, sampled.video), concatenate(earlier_.audio, sampled.audio)};
}

void Edit::restore_frames(int64_t first, const Tensor& frames) const {
  const int64_t end = std::min(first + frames.rows(), media_.frames ? media_.frames.rows() : 0);
  for (int64_t frame = first; frame < end; ++frame) {
    const auto* own = media_.frames.row<uint8_t>(frame);
    auto* made = frames.row<uint8_t>(frame - first);
    if (!is_redone(frame)) std::copy_n(own, frames.cols(), made);
    if (!is_redone(frame) || !mask_) continue;
    const uint8_t* levels = mask_of(frame);
    for (int64_t i = 0, count = frames.cols(); i < count; ++i) {
      const int level = levels[i / 3];
      made[i] = static_cast<uint8_t>((level * made[i] + (UINT8_MAX - level) * own[i] + INT8_MAX) / UINT8_MAX);
    }
  }
}

// The fade lies within what stays, so at the seam both sides are the decoder's, and join smoothly.
void Edit::restore_sound(const Tensor& waveform) const {
  if (!media_.sound) return;
  const auto [begin, end] = redone_steps_;
  for (int64_t sample = 0; sample < std::min(waveform.cols(), media_.sound.cols()); ++sample) {
    const double step = static_cast<double>(sample) / static_cast<double>(samples_per_step_);
    const double away = std::max(static_cast<double>(begin) - step, step - static_cast<double>(end));
    const auto share = static_cast<float>(begin == end ? 1 : std::clamp(away / kFadeSteps, 0.0, 1.0));
    for (int64_t track = 0; track < waveform.rows(); ++track) {
      float& made = waveform.row<float>(track)[sample];
      made = std::lerp(made, media_.sound.row<float>(track)[sample], share);
    }
  }
}

std::vector<Tensor> Edit::contents() const {
  if (!media_ && !latents_.video) return {};
  std::vector<int32_t> ranges;
  for (const int64_t edge : {redone_.begin, redone_.end, redone_steps_.begin, redone_steps_.end})
    ranges.push_back(static_cast<int32_t>(edge));
  return {media_.frames,  media_.sound,   latents_.video, latents_.audio,
          earlier_.video, earlier_.audio, mask_,          Tensor::from(ranges)};
}

}  // namespace halfbyte::jobs
