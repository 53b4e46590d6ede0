// One sequence holds the text, the conditions, the target audio and the target video, in that order.
#pragma once

#include <string_view>
#include <vector>

#include "core/thread_pool.h"
#include "models/h3/latents.h"

namespace halfbyte::models::h3 {

/// Which AdaLN vectors a row takes. Text rows that hold a picture are tagged as video.
enum class Tag : uint8_t { video, text, audio };

/// `first` and `last` are keyframes of the clip itself, and a `guide` is a picture, a clip or a sound at any of its
/// frames. The others are references, placed before it in time.
enum class ConditionKind : uint8_t { first, last, image, audio, video, guide };

std::string_view name_of(ConditionKind kind);

struct Condition {
  ConditionKind kind;
  Latents latents;
  int64_t frame = 0;  ///< where a guide starts, at 24 a second
};

/// `kind` is the name of one, or for a guide the number of its frame.
Condition make_condition(std::string_view kind, const Latents& latents);
/// The inverse of that.
std::string kind_of(const Condition& condition);

/// Visual conditions are this clean: they hold 0.001 of noise.
constexpr float kVisualConditionTime = 0.999F;

enum class Role : uint8_t { text, video_condition, audio_condition, audio, video };

std::string_view name_of(Role role);
Role parse_role(std::string_view text);

/// Rows `begin` to `end`, which come from one tensor.
struct Segment {
  Role role;
  int64_t begin;
  int64_t end;
};

/// What each row takes from AdaLN in one model call.
struct RowTimes {
  std::vector<float> timesteps;     ///< the distinct t = 1 - sigma, ascending
  std::vector<int32_t> adaln_rows;  ///< for each row, `kTags` * its index in `timesteps` + its tag
};

class Packing {
 public:
  /// Throws if a condition does not suit its kind.
  Packing(const std::vector<Tag>& text_tags, const std::vector<Condition>& conditions, const LatentSize& target);
  /// Another runtime's packing. `segments` run from the text to the target audio and video, with conditions between.
  /// positions: [rows, 3]
  Packing(std::vector<Segment> segments, const std::vector<Tag>& text_tags, const Tensor& positions,
          const LatentSize& target);

  const LatentSize& target() const { return target_; }
  /// The one segment of the text, the target audio or the target video.
  const Segment& segment(Role role) const;
  int64_t rows() const { return std::ssize(tags_); }
  const std::vector<Segment>& segments() const { return segments_; }
  /// Host f32 [rows, 3] of (time, y, x).
  Tensor positions() const { return Tensor::from(positions_, {rows(), 3}); }
  std::vector<float> timesteps(const Sigmas& sigmas) const;
  RowTimes times(const Sigmas& sigmas) const;
  RowTimes times(std::span<const float> row_timesteps) const;

 private:
  void add_row(Tag tag, double time, double y, double x);
  void end_segment(Role role);
  void add_video(Role role, const LatentSize& size, double origin);
  /// The two sides sit at the left and right edges of `frame`.
  void add_audio(Role role, int64_t steps, const LatentSize& frame, double origin);

  LatentSize target_;
  std::vector<Segment> segments_;
  std::vector<Tag> tags_;
  std::vector<float> positions_;
};

/// The rows of a packing, without making it.
int64_t packed_rows(int64_t text_rows, const std::vector<Condition>& conditions, const LatentSize& target);

/// Throws unless each is from 0 to 1.
void check_timesteps(std::span<const float> timesteps);

/// t of the rows of `role`.
float timestep_of(Role role, const Sigmas& sigmas);

/// `RowTimes::adaln_rows` from host f32 rows of (start, stop, AdaLN row), which must cover `rows` in order.
std::vector<int32_t> adaln_rows_of(const Tensor& segments, int64_t rows);

/// A host `HeadTransform::rotation` for `positions` [rows, 3]: each axis in turn at every one of `frequencies`.
Tensor rope_rotation(const Tensor& positions, const std::vector<float>& frequencies, ThreadPool& threads);

}  // namespace halfbyte::models::h3
