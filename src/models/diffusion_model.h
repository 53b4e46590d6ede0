// What samplers need of a flow model of video and audio.
#pragma once

#include <functional>
#include <span>

#include "nn/probe.h"

namespace halfbyte::models {

/// Called between pieces of work. It may be empty, and may throw to stop the run.
using Poll = std::function<void()>;

/// How far each stream's schedule leans towards high noise.
struct Shifts {
  double video = 12;
  double audio = 3;
};

/// The share of noise in each stream at one moment: 1 is noise, 0 is clean.
struct Sigmas {
  double video;
  double audio;
};

/// amount * level / (1 + (amount - 1) * level). Shifts compose by multiplying, so 1 / amount undoes one.
inline double shift(double level, double amount) {
  return level == 1 ? 1 : amount * level / (1 + (amount - 1) * level);
}

/// The moment at which both sigmas would be `level` without the shifts.
inline Sigmas shifted(double level, const Shifts& shifts) {
  return {shift(level, shifts.video), shift(level, shifts.audio)};
}

/// Both streams in f32, one token to a row.
struct LatentRows {
  Tensor video{};
  Tensor audio{};
};

/// Lets a call skip all blocks but the first. Each method gets the hidden rows of all tokens.
class BlockCache {
 public:
  virtual ~BlockCache() = default;
  virtual void before_first_block(const Tensor& hidden) = 0;
  /// True if it has turned the first block's output into an estimate of the last block's.
  virtual bool skip_other_blocks(const Tensor& hidden) = 0;
  /// Only after a call that skipped nothing.
  virtual void after_last_block(const Tensor& hidden) = 0;
};

struct DiffusionCall {
  Sigmas sigmas;
  Sigmas next{0, 0};  ///< where the step ends, for a model that predicts a step's mean velocity
  Shifts shifts{};    ///< of the schedule, for the same
  int64_t step = 0;   ///< for a model that treats the first steps differently
  BlockCache* cache = nullptr;
  /// t = 1 - sigma of every token, as inpainting needs. If it is empty, each token has that of its stream.
  std::span<const float> row_timesteps{};
};

/// A model with its conditioning, on one context.
class DiffusionModel {
 public:
  virtual ~DiffusionModel() = default;

  /// An optional hint, before a call, that it and the next ones will be at `coming`. May wait for the device.
  virtual void prepare(std::span<const Sigmas> coming) = 0;
  /// clean - noise at any sigmas, on the device. The work is queued on the context's stream and nothing is read back,
  /// except by the call's `cache` and by `probe`. `noisy` is uploaded if it is on the host.
  virtual LatentRows velocity(const LatentRows& noisy, const DiffusionCall& call, const nn::Probe& probe) = 0;
};

}  // namespace halfbyte::models
