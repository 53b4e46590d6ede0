#include "models/h3/packing.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>
#include <utility>

#include "core/choice.h"

namespace halfbyte::models::h3 {
namespace {

/// Time is counted in audio steps, 40 a second, and there are 24 frames a second.
constexpr double kFrameTime = 5.0 / 3;

/// The time that the first `count` latent frames cover. One in five holds a single frame, the others four.
double duration(int64_t count) {
  double time = 0;
  for (int64_t frame = 0; frame < count; ++frame) time += kFrameTime * (frame % 5 == 0 ? 1 : 4);
  return time;
}

/// The positions of the patches along a side of `pixels`, centred so that every frame covers an area of 32 x 32.
std::vector<double> axis(int64_t pixels, const LatentSize& frame) {
  const double share = static_cast<double>(pixels) / std::sqrt(static_cast<double>(frame.height * frame.width));
  const int64_t count = pixels / kPatch;
  std::vector<double> positions(count);
  for (int64_t j = 0; j < count; ++j) {
    positions[j] = 32 * ((1 - share) / 2 + static_cast<double>(j) * share / static_cast<double>(count));
  }
  return positions;
}

void check_condition(const Condition& condition, size_t index, const LatentSize& target) {
  const std::string what = cat("condition ", index, " (", name_of(condition.kind), ")");
  const LatentSize size = size_of(condition.latents);
  const bool has_clips_size = size.height == target.height && size.width == target.width;
  if (condition.kind == ConditionKind::guide) {
    require(size.frames > 0 || size.audio_steps > 0, what, " has no latents");
    require(size.frames == 0 || has_clips_size, what, " is ", size.width, " x ", size.height,
            " latent pixels, but the clip is ", target.width, " x ", target.height);
    const int64_t frames = frames_in(target.frames);
    require(condition.frame >= 0 && condition.frame <= frames - std::max<int64_t>(frames_in(size.frames), 1), what,
            " does not fit into the clip's ", frames, " frames from frame ", condition.frame);
    return;
  }
  if (condition.kind == ConditionKind::audio) {
    require(size.audio_steps > 0 && size.frames == 0, what, " must have audio latents and no video");
    return;
  }
  require(size.frames > 0, what, " has no video latents");
  if (condition.kind == ConditionKind::video) return;
  require(size.frames == 1, what, " must be one latent frame, not ", size.frames);
  require(size.audio_steps == 0, what, " cannot have audio");
  require(condition.kind == ConditionKind::image || has_clips_size, what, " is ", size.width, " x ", size.height,
          " latent pixels, but the clip is ", target.width, " x ", target.height);
}

}  // namespace

std::string_view name_of(ConditionKind kind) {
  return std::array{"first", "last", "image", "audio", "video", "guide"}.at(static_cast<size_t>(kind));
}

Condition make_condition(std::string_view kind, const Latents& latents) {
  using enum ConditionKind;
  int64_t frame = 0;
  const auto [end, problem] = std::from_chars(kind.data(), kind.data() + kind.size(), frame);
  if (problem == std::errc() && end == kind.data() + kind.size()) return {guide, latents, frame};
  return {parse_choice("condition", kind, {first, last, image, audio, video}), latents};
}

std::string kind_of(const Condition& condition) {
  return condition.kind == ConditionKind::guide ? cat(condition.frame) : std::string(name_of(condition.kind));
}

std::string_view name_of(Role role) {
  return std::array{"text", "video_condition", "audio_condition", "audio", "video"}.at(static_cast<size_t>(role));
}

Role parse_role(std::string_view text) {
  return parse_choice("segment", text,
                      {Role::text, Role::video_condition, Role::audio_condition, Role::audio, Role::video});
}

Packing::Packing(const std::vector<Tag>& text_tags, const std::vector<Condition>& conditions, const LatentSize& target)
    : target_(target) {
  for (const Tag tag : text_tags) add_row(tag, static_cast<double>(rows()), 0, 0);
  end_segment(Role::text);

  // References come first on the clock, and keyframes stand within the clip that follows them.
  std::vector<double> origins;
  auto clock = static_cast<double>(rows());
  for (size_t index = 0; index < conditions.size(); ++index) {
    check_condition(conditions[index], index, target);
    const ConditionKind kind = conditions[index].kind;
    const LatentSize size = size_of(conditions[index].latents);
    origins.push_back(clock);
    if (kind == ConditionKind::image) clock += 1;
    if (kind == ConditionKind::audio || kind == ConditionKind::video)
      clock += std::max(static_cast<double>(size.audio_steps), duration(size.frames));
  }
  for (size_t index = 0; index < conditions.size(); ++index) {
    const ConditionKind kind = conditions[index].kind;
    const LatentSize size = size_of(conditions[index].latents);
    double origin = origins[index];
    if (kind == ConditionKind::first) origin = clock;
    if (kind == ConditionKind::guide) origin = clock + kFrameTime * static_cast<double>(conditions[index].frame);
    if (kind == ConditionKind::last) origin = clock + duration(target.frames) - kFrameTime;
    if (size.audio_steps > 0)
      add_audio(Role::audio_condition, size.audio_steps, size.frames > 0 ? size : target, origin);
    if (size.frames > 0) add_video(Role::video_condition, size, origin);
  }
  add_audio(Role::audio, target.audio_steps, target, clock);
  add_video(Role::video, target, clock);
}

Packing::Packing(std::vector<Segment> segments, const std::vector<Tag>& text_tags, const Tensor& positions,
                 const LatentSize& target)
    : target_(target), segments_(std::move(segments)), positions_(positions.floats()) {
  require(positions.rank() == 2 && positions.cols() == 3 && is_finite(positions), "position_ids is ", positions.shape(),
          ", but must be finite rows of (time, y, x)");
  const size_t count = segments_.size();
  for (size_t index = 0; index < count; ++index) {
    const auto [role, begin, end] = segments_[index];
    const bool is_condition = role == Role::video_condition || role == Role::audio_condition;
    const bool is_in_place = index == 0          ? role == Role::text
                             : index + 2 < count ? is_condition
                                                 : role == (index + 1 < count ? Role::audio : Role::video);
    require(is_in_place && begin == rows() && end > begin && end <= positions.rows(), "segment ", index,
            " must start at row ", rows(), ", stop within the ", positions.rows(),
            " rows of position_ids and keep the order: text, conditions, audio, video");
    if (role == Role::text) tags_ = text_tags;
    require(role != Role::text || rows() == end, "the text has ", rows(), " rows, but its segment has ", end);
    tags_.resize(end, role == Role::audio || role == Role::audio_condition ? Tag::audio : Tag::video);
  }
  require(count >= 3 && rows() == positions.rows() && segment(Role::video).begin == rows() - target.video_rows() &&
              segment(Role::audio).begin == rows() - target.video_rows() - target.audio_rows(),
          "the segments must cover ", positions.rows(), " rows, and end with ", target.audio_rows(), " of audio and ",
          target.video_rows(), " of video");
}

const Segment& Packing::segment(Role role) const {
  const auto found = std::ranges::find(segments_, role, &Segment::role);
  HB_ASSERT(found != segments_.end());
  return *found;
}

void Packing::add_row(Tag tag, double time, double y, double x) {
  tags_.push_back(tag);
  for (const double position : {time, y, x}) positions_.push_back(static_cast<float>(position));
}

void Packing::end_segment(Role role) {
  segments_.push_back({role, segments_.empty() ? 0 : segments_.back().end, rows()});
}

void Packing::add_video(Role role, const LatentSize& size, double origin) {
  const std::vector<double> ys = axis(size.height, size);
  const std::vector<double> xs = axis(size.width, size);
  for (int64_t frame = 0; frame < size.frames; ++frame) {
    const double time = origin + duration(frame);
    for (const double y : ys) {
      for (const double x : xs) add_row(Tag::video, time, y, x);
    }
  }
  end_segment(role);
}

void Packing::add_audio(Role role, int64_t steps, const LatentSize& frame, double origin) {
  const std::vector<double> xs = axis(frame.width, frame);
  for (const double x : {xs.front(), xs.back()}) {
    for (int64_t step = 0; step < steps; ++step) add_row(Tag::audio, origin + static_cast<double>(step), 0, x);
  }
  end_segment(role);
}

std::vector<float> Packing::timesteps(const Sigmas& sigmas) const {
  std::set<float> distinct;
  for (const Segment& segment : segments_) distinct.insert(timestep_of(segment.role, sigmas));
  return {distinct.begin(), distinct.end()};
}

RowTimes Packing::times(const Sigmas& sigmas) const {
  std::vector<float> row_timesteps;
  for (const Segment& segment : segments_) row_timesteps.resize(segment.end, timestep_of(segment.role, sigmas));
  return times(row_timesteps);
}

RowTimes Packing::times(std::span<const float> row_timesteps) const {
  require(std::ssize(row_timesteps) == rows(), "there are timesteps for ", row_timesteps.size(), " of ", rows(),
          " rows");
  check_timesteps(row_timesteps);
  const std::set<float> distinct(row_timesteps.begin(), row_timesteps.end());
  RowTimes times{{distinct.begin(), distinct.end()}, {}};
  for (int64_t row = 0; row < rows(); ++row) {
    const int64_t index = std::ranges::lower_bound(times.timesteps, row_timesteps[row]) - times.timesteps.begin();
    times.adaln_rows.push_back(static_cast<int32_t>(kTags * index + static_cast<int64_t>(tags_[row])));
  }
  return times;
}

int64_t packed_rows(int64_t text_rows, const std::vector<Condition>& conditions, const LatentSize& target) {
  int64_t rows = text_rows + target.audio_rows() + target.video_rows();
  for (size_t index = 0; index < conditions.size(); ++index) {
    check_condition(conditions[index], index, target);
    const LatentSize size = size_of(conditions[index].latents);
    rows += size.audio_rows() + size.video_rows();
  }
  // 15 seconds of 1344 x 768 are 110,000 rows.
  constexpr int64_t kMostRows = 2'000'000;
  require(rows <= kMostRows, "this clip has ", rows, " rows, and the limit is ", kMostRows,
          ". Ask for a smaller or shorter clip");
  return rows;
}

void check_timesteps(std::span<const float> timesteps) {
  for (const float timestep : timesteps)
    require(timestep >= 0 && timestep <= 1, "timesteps are 1 - sigma, from 0 to 1, and cannot be ", timestep);
}

float timestep_of(Role role, const Sigmas& sigmas) {
  const auto video = static_cast<float>(1 - sigmas.video);
  switch (role) {
    case Role::video_condition:
      return std::max(video, kVisualConditionTime);
    case Role::audio_condition:
      return 1;
    case Role::audio:
      return static_cast<float>(1 - sigmas.audio);
    default:
      return video;
  }
}

std::vector<int32_t> adaln_rows_of(const Tensor& segments, int64_t rows) {
  require(segments.rank() == 2 && segments.cols() == 3, "segments is ", segments.shape(),
          ", not rows of (start, stop, AdaLN row)");
  std::vector<int32_t> adaln_rows;
  for (int64_t run = 0; run < segments.rows(); ++run) {
    const auto* segment = segments.row<float>(run);
    const auto covered = static_cast<float>(adaln_rows.size());
    require(segment[0] == covered && segment[1] >= covered && segment[1] <= static_cast<float>(rows) &&
                std::abs(segment[2]) < 1e9F,
            "segment ", run, " is (", segment[0], ", ", segment[1], ", ", segment[2], "), but it must start at ",
            covered, " and stop within the ", rows, " rows of position_ids");
    adaln_rows.resize(static_cast<size_t>(segment[1]), static_cast<int32_t>(segment[2]));
  }
  require(std::ssize(adaln_rows) == rows, "segments cover ", adaln_rows.size(), " of ", rows, " rows");
  return adaln_rows;
}

Tensor rope_rotation(const Tensor& positions, const std::vector<float>& frequencies, ThreadPool& threads) {
  const std::vector<float> values = positions.floats();
  Tensor rotation = Tensor::empty({positions.rows(), 3 * std::ssize(frequencies), 2}, DType::f32);
  threads.run(positions.rows(), [&](int64_t row, int /*worker*/) {
    auto* pair = rotation.row<float>(row);
    for (int64_t axis_index = 0; axis_index < 3; ++axis_index) {
      for (const float frequency : frequencies) {
        const float angle = values[3 * row + axis_index] * frequency;
        *pair++ = std::cos(angle);
        *pair++ = std::sin(angle);
      }
    }
  });
  return rotation;
}

}  // namespace halfbyte::models::h3
