#include "kernels/fallback.h"

#include <cstdio>
#include <set>

#include "core/error.h"

namespace halfbyte::kernels {
namespace {

struct Fallbacks {
  bool are_forbidden = false;
  std::set<std::string> announced;
};

}  // namespace

void announce_fallback(std::string_view card, std::string_view what, std::string_view why, std::string_view instead) {
  const std::string line = cat("halfbyte: ", what, " failed on ", card, " (", why, "). Using ", instead,
                               " instead. Please send us the report of `halfbyte doctor`.\n");
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

void fall_back(Context& ctx, std::string_view what, std::string_view why, std::string_view instead) {
  auto& fallbacks = ctx.backend_state<Fallbacks>();
  require(!fallbacks.are_forbidden, why);
  if (fallbacks.announced.emplace(what).second) announce_fallback(ctx.card().name, what, why, instead);
}

void forbid_fallbacks(Context& ctx) { ctx.backend_state<Fallbacks>().are_forbidden = true; }

}  // namespace halfbyte::kernels
