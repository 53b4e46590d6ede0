// Files in formats of our own say which version of the format they have, so that an old release refuses a new file.
#pragma once

#include <cstdint>
#include <string>

#include "io/safetensors.h"

namespace halfbyte::io {

/// `metadata` with the release under "halfbyte" and `version` under "format_version".
Metadata with_format_version(Metadata metadata, int64_t version);

/// Throws, naming `what`, unless `version` is from 1 to `newest`.
void require_known_version(const std::string& what, int64_t version, int64_t newest);
/// The same for a file that may be another program's, whose metadata then means nothing here.
void require_known_version(const std::string& what, const Metadata& metadata, int64_t newest);

}  // namespace halfbyte::io
