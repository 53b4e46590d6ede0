#pragma once

namespace halfbyte {

/// AddressSanitizer sees an overrun only at the very end of an allocation, so under it nothing is padded or pooled.
#ifdef HALFBYTE_ADDRESS_SANITIZER
constexpr bool kAllocatesExactly = true;
#else
constexpr bool kAllocatesExactly = false;
#endif

}  // namespace halfbyte
