#include "jobs/h3/video/media.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <tuple>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::jobs {

h3::ConditionKind Media::kind() const {
  using enum h3::ConditionKind;
  return !frames ? audio : frames.rows() == 1 ? image : video;
}

Media checked_copy(const Media& media, int64_t frames, int64_t samples, std::string_view what) {
  require(static_cast<bool>(media), what, " has neither frames nor sound");
  Media own;
  if (const Tensor& given = media.frames) {
    require(given.dtype() == DType::u8 && given.rank() == 4 && given.dim(3) == 3 && given.size() > 0, what, " is ",
            name_of(given.dtype()), " ", given.shape(), ", but must be u8 [frames, height, width, 3]");
    own.frames = given.slice_rows(0, std::min(frames, given.rows())).to(Device::cpu()).clone();
  }
  if (const Tensor& given = media.sound) {
    require(given.dtype() == DType::f32 && given.rank() == 2 && given.rows() <= 2 && given.size() > 0, what,
            " has a sound of ", name_of(given.dtype()), " ", given.shape(), ", but must have f32 [1 or 2, samples]");
    const Tensor heard = given.to(Device::cpu()).slice_cols(0, std::min(samples, given.cols())).clone();
    require(h3::is_finite(heard), what, " has sound that is not finite");
    own.sound = heard.rows() == 2 ? heard : join_rows({heard, heard});
  }
  return own;
}

void check_references(std::span<const h3::ConditionKind> kinds) {
  using enum h3::ConditionKind;
  constexpr size_t kMostInAll = 12;
  for (const auto& [kind, words, most] :
       {std::tuple{image, "pictures", 9}, {video, "clips", 3}, {audio, "sounds", 3}}) {
    const int64_t count = std::ranges::count(kinds, kind);
    require(count <= most, "H3 takes at most ", most, " ", words, " as references, not ", count);
  }
  require(kinds.size() <= kMostInAll, "H3 takes at most ", kMostInAll, " references, not ", kinds.size());
  require(kinds.empty() || std::ranges::count(kinds, audio) < std::ssize(kinds),
          "H3 takes a sound as a reference only beside a picture or a clip. To have the clip follow a sound, use "
          "--soundtrack");
}

Tensor resample(const Tensor& sound, int64_t from_rate, int64_t to_rate) {
  constexpr double kLobes = 6, kRolloff = 0.99, kPi = std::numbers::pi;
  require(sound.dtype() == DType::f32 && sound.rank() == 2 && from_rate > 0 && to_rate > 0, "a sound of ",
          name_of(sound.dtype()), " ", sound.shape(), " at ", from_rate, " Hz cannot be resampled");
  if (from_rate == to_rate) return sound.clone();
  const double band = kRolloff * std::min(1.0, static_cast<double>(to_rate) / static_cast<double>(from_rate));
  const auto reach = static_cast<int64_t>(std::ceil(kLobes / band));
  // The filter depends only on where an output falls between two inputs.
  const int64_t phases = to_rate / std::gcd(from_rate, to_rate);
  Tensor result = Tensor::empty({sound.rows(), ceil_div(sound.cols() * to_rate, from_rate)}, DType::f32);
  std::vector<double> taps(2 * reach + 2);
  for (int64_t phase = 0; phase < std::min(phases, result.cols()); ++phase) {
    const double between = static_cast<double>(phase * from_rate % to_rate) / static_cast<double>(to_rate);
    for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
      const double x = kPi * std::clamp((static_cast<double>(tap - reach) - between) * band, -kLobes, kLobes);
      taps[tap] = band * std::pow(std::cos(x / (2 * kLobes)), 2) * (x == 0 ? 1 : std::sin(x) / x);
    }
    for (int64_t track = 0; track < sound.rows(); ++track) {
      const auto* samples = sound.row<float>(track);
      for (int64_t output = phase; output < result.cols(); output += phases) {
        const int64_t first = output * from_rate / to_rate - reach;
        double sum = 0;
        for (int64_t i = std::max<int64_t>(first, 0); i < std::min(first + std::ssize(taps), sound.cols()); ++i)
          sum += taps[i - first] * samples[i];
        result.row<float>(track)[output] = static_cast<float>(sum);
      }
    }
  }
  return result;
}

size_t hash_of(const Tensor& tensor) {
  return std::hash<std::string_view>{}({tensor.data<char>(), static_cast<size_t>(tensor.bytes())});
}

}  // namespace halfbyte::jobs
