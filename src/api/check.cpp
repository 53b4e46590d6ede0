#include "halfbyte/check.h"

#include "api/choices.h"
#include "jobs/check/check.h"
#include "jobs/families.h"

namespace halfbyte {

CheckResult check(const std::string& model, const LoadOptions& options) {
  const jobs::Choices choices = api::choices_of(options);
  const Json report = jobs::check(jobs::open_checkpoint(model, choices, io::Shards::some), choices);
  return {report["first_divergence"].string_or(""), report.dump()};
}

}  // namespace halfbyte
