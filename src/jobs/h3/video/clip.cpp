#include "jobs/h3/video/clip.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace halfbyte::jobs {
namespace {

using h3::ConditionKind;

/// Before the shift, which makes it a sigma of 0.92 for the video.
constexpr double kUsualStrength = 0.5;

/// Gives a clip its conditions.
class Conditioner {
 public:
  Conditioner(Clip& clip, const ClipDecoder& vaes)
      : clip_(clip), vaes_(vaes), frames_(h3::align_frames(clip.request.frames)) {}

  Media add_keyframe(ConditionKind kind, const Tensor& picture) {
    const Shape canvas{clip_.request.height, clip_.request.width, 3};
    require(picture.dtype() == DType::u8 && picture.shape() == canvas, "the ", name_of(kind), " frame is ",
            name_of(picture.dtype()), " ", picture.shape(), ", but must be u8 ", canvas);
    Media own = checked_copy({picture.reshape({1, canvas[0], canvas[1], 3})}, 1, 0, "a keyframe");
    add(kind, {own, /*is_sampled=*/true});
    return own;
  }

  /// Its sound ends with the clip's.
  void add_guide(const Media& guide, int64_t given_frame) {
    const int64_t frame = given_frame < 0 ? frames_ + given_frame : given_frame;
    const int64_t count = h3::whole_frames(guide.frames.rows());
    require(frame >= 0 && frame <= frames_ - count, "a guide", count > 1 ? cat(" of ", count, " frames") : "",
            " at frame ", given_frame, " does not fit into the clip's ", frames_, ", counted from 0");
    const int64_t steps = std::max<int64_t>((3 * clip_.request.size().audio_steps - 5 * frame) / 3, 1);
    add(ConditionKind::guide, {checked_copy(guide, count, steps * vaes_.audio_vae().config().hop(), "a guide")}, frame);
  }

  /// The text encoder sees as many frames as the clip has, and the VAE the whole chunks among them.
  Media add_reference(const Media& reference, size_t index) {
    const std::string what = cat("reference ", index + 1);
    Media own =
        checked_copy(reference, frames_, frames_ * vaes_.audio_vae().config().sample_rate / kFramesPerSecond, what);
    Media encoded = own;
    if (reference.kind() == ConditionKind::video) {
      const int64_t count = own.frames.rows();
      require(count > kFramesBetweenSeen, what, " gives ", count, " frames, but a clip must give ",
              kFramesBetweenSeen + 1, " or more", count == frames_ ? "; raise --frames, to which it is cut" : "");
      const int64_t whole = std::max(h3::whole_frames(count), h3::kFirstFrames + h3::kChunkFrames);
      encoded.frames = own.frames.slice_rows(0, std::min(count, whole));
    }
    add(reference.kind(), {encoded, /*is_sampled=*/true});
    return own;
  }

 private:
  void add(ConditionKind kind, const Encoding& encoding, int64_t frame = 0) {
    const Tensor& frames = encoding.media.frames;
    const int64_t grid = clip_.request.pixels_per_latent * h3::kPatch;
    require(!frames || (frames.dim(1) % grid == 0 && frames.dim(2) % grid == 0), "the sides of frames of ",
            frames.shape(), " are not multiples of ", grid);
    clip_.request.conditions.push_back({kind, blank_latents(vaes_, encoding.media), frame});
    clip_.conditions.push_back(encoding);
  }

  Clip& clip_;
  const ClipDecoder& vaes_;
  int64_t frames_;
};

double strength_of(const ClipInputs& inputs) {
  const EditRequest& edit = inputs.edit;
  const bool has_source = edit.source || edit.latents.video;
  require(!inputs.strength || has_source, "--strength needs a --source, the clip to start from");
  return inputs.strength.value_or(has_source && !edit.mask && !edit.redone && !edit.overlap ? kUsualStrength : 1);
}

}  // namespace

Clip::Clip(const SampleRequest& asked, std::string words, const ClipInputs& inputs, const ClipDecoder& vaes,
           const qwen_vl::Encoder& encoder, const Tokenize& tokenize)
    : request(asked), prompt(std::move(words)), has_preview(inputs.has_preview) {
  request.pixels_per_latent = vaes.video_vae().config().space_ratio();
  request.strength = strength_of(inputs);
  if (inputs.edit.latents.video || inputs.edit.latents.audio) vaes.check(inputs.edit.latents, "the earlier clip");
  edit = Edit(inputs.edit, request.size(), request.pixels_per_latent, vaes.audio_vae().config().hop());
  blank_latents(vaes, edit.media());
  if (has_preview) vaes.video_vae().check_encoder();

  std::vector<ConditionKind> kinds;
  kinds.reserve(inputs.references.size());
  for (const Media& reference : inputs.references) kinds.push_back(reference.kind());
  check_references(kinds);
  Conditioner conditioner(*this, vaes);
  std::vector<Media> shown;
  if (inputs.first_frame) shown.push_back(conditioner.add_keyframe(ConditionKind::first, inputs.first_frame));
  if (inputs.last_frame) shown.push_back(conditioner.add_keyframe(ConditionKind::last, inputs.last_frame));
  for (const auto& [guide, frame] : inputs.guides) conditioner.add_guide(guide, frame);
  // The prompt numbers the references alone, so beside them a keyframe is only a guide.
  if (!inputs.references.empty()) shown.clear();
  for (const Media& reference : inputs.references) shown.push_back(conditioner.add_reference(reference, shown.size()));

  presentation = present(encoder, tokenize, prompt, shown);
  request.text_tokens = std::ssize(presentation.ids);
  request.text_tags = tags_of(encoder.config(), presentation);
}

std::vector<Encoding> Clip::encodings() const {
  std::vector<Encoding> all = conditions;
  if (edit.media()) all.push_back({edit.media()});
  return all;
}

void Clip::set_latents(std::span<const h3::Latents> latents, const ClipDecoder& vaes) {
  for (size_t index = 0; index < conditions.size(); ++index) request.conditions[index].latents = latents[index];
  const h3::LatentSize size = request.size();
  const h3::Latents blank{Tensor::zeros(size.video_shape(vaes.video_vae().config().latent_channels), DType::f32),
                          Tensor::zeros(size.audio_shape(vaes.audio_vae().config().latent_channels), DType::f32)};
  request.source = edit.source(edit.media() ? latents.back() : h3::Latents{}, blank);
}

h3::LatentSize Clip::joined_size() const {
  return h3::latent_size(request.width, request.height, edit.earlier_frames() + h3::align_frames(request.frames),
                         request.pixels_per_latent);
}

}  // namespace halfbyte::jobs
