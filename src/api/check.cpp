#include "halfbyte/check.h"

#include "models/family.h"
#include "runtime/options.h"
#include "verify/check.h"

namespace halfbyte {

CheckResult check(const std::string& model, const LoadOptions& options) {
  const Json report = jobs::check(runtime::open_checkpoint(model, options, io::Shards::some), options);
  return {report["first_divergence"].string_or(""), report.dump()};
}

}  // namespace halfbyte
