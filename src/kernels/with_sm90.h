#pragma once

namespace halfbyte::kernels {

/// False in a build for other cards, which leaves gpu/sm90 out. Code outside that folder names what is in it only
/// under `if constexpr (kWithSm90)`.
#ifdef HALFBYTE_WITHOUT_SM90
inline constexpr bool kWithSm90 = false;
#else
inline constexpr bool kWithSm90 = true;
#endif

}  // namespace halfbyte::kernels
