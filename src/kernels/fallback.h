// What is said when a path fails on the user's card and a plainer one takes over.
#pragma once

#include <string_view>

#include "core/context.h"

namespace halfbyte::kernels {

/// Writes one line to stderr.
void announce_fallback(std::string_view card, std::string_view what, std::string_view why, std::string_view instead);

/// For an error in the middle of a run, before the caller goes on with `instead`. A context announces each `what` once.
void fall_back(Context& ctx, std::string_view what, std::string_view why, std::string_view instead);

/// Makes `fall_back` throw its reason, so that a trial cannot pass on another kernel than the one in question.
void forbid_fallbacks(Context& ctx);

}  // namespace halfbyte::kernels
