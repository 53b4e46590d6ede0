#include "halfbyte/convert.h"

#include "jobs/convert/convert.h"

namespace halfbyte {

ConvertResult convert(const std::string& model, const std::string& output, const ConvertOptions& options) {
  jobs::ConvertOptions settings{.quantize_head = options.quantize_head,
                                .quantize_embedding = options.quantize_embedding,
                                .threads = options.threads,
                                .rotations = options.rotations,
                                .calibration = {options.calibration}};
  if (!options.to.empty()) settings.set_target(jobs::parse_target(options.to));
  if (!options.qkv_order.empty()) settings.qkv_order = options.qkv_order;
  if (!options.dialect.empty()) settings.dialect = io::parse_dialect(options.dialect);
  const io::Checkpoint checkpoint(model, io::parse_layout(options.layout.empty() ? "auto" : options.layout));
  return {jobs::convert(checkpoint, output, settings).dump()};
}

}  // namespace halfbyte
