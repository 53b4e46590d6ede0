// The names that the jobs take from the runtime.
#pragma once

#include "core/progress.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

using Choices = LoadOptions;
using models::Defaults;
using runtime::describe_run, runtime::parse_given, runtime::resolve, runtime::resolve_as_asked;

}  // namespace halfbyte::jobs
