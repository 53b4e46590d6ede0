#include "halfbyte/check.h"

#include "runtime/options.h"
#include "verify/check.h"

namespace halfbyte {

CheckResult check(const std::string& model, const LoadOptions& options) {
  const verify::Report report = verify::check(runtime::open_checkpoint(model, options, io::Shards::some), options);
  return {report.first_divergence ? report.first_divergence->stage : "", report.to_json().dump()};
}

}  // namespace halfbyte
