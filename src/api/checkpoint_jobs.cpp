// The public calls that take a checkpoint of any family, and keep no model.
#include "halfbyte/check.h"
#include "halfbyte/convert.h"
#include "jobs/convert/convert.h"
#include "runtime/options.h"
#include "verify/check.h"

namespace halfbyte {

ConvertResult convert(const std::string& model, const std::string& output, const ConvertOptions& options) {
  jobs::ConvertOptions settings{
      .quantize_head = options.quantize_head,
      .quantize_embedding = options.quantize_embedding,
      .threads = options.threads,
      .rotations = options.rotations,
      .calibration = {.ids = options.calibration, .device = options.device, .tokens = options.calibration_tokens},
      .calibrate = options.calibrate};
  if (!options.to.empty()) settings.set_target(jobs::parse_target(options.to));
  if (!options.qkv_order.empty()) settings.qkv_order = options.qkv_order;
  if (!options.dialect.empty()) settings.dialect = io::parse_dialect(options.dialect);
  return {jobs::convert(runtime::open_checkpoint(model, {.layout = options.layout}), output, settings).dump()};
}

CheckResult check(const std::string& model, const LoadOptions& options) {
  const verify::Report report = verify::check(runtime::open_checkpoint(model, options, io::Shards::some), options);
  return {report.first_divergence ? report.first_divergence->stage : "", report.to_json().dump()};
}

}  // namespace halfbyte
