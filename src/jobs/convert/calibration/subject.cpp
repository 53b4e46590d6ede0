#include "jobs/convert/calibration/subject.h"

#include <algorithm>
#include <cmath>

namespace halfbyte::jobs {

Progress part_of(const Progress& progress, double from, double to) {
  constexpr int64_t kWhole = 1'000'000;
  return [progress, from, to](int64_t done, int64_t total) {
    const double share = static_cast<double>(done) / static_cast<double>(std::max<int64_t>(total, 1));
    if (progress) progress(std::llround(std::lerp(from, to, share) * kWhole), kWhole);
  };
}

PlainCopy::PlainCopy(const SubjectRequest& request, std::optional<Format> format, const Progress& progress)
    : folder_(request.output + ".halfbyte-scratch", io::Staging::Kind::folder) {
  const ConvertOptions& asked = request.options;
  convert(request.source, folder() + "/plain",
          {.format = format,
           .quantize_head = asked.quantize_head,
           .quantize_embedding = asked.quantize_embedding,
           .threads = asked.threads,
           .qkv_order = asked.qkv_order},
          progress);
}

}  // namespace halfbyte::jobs
