#include "io/format_version.h"

#include "core/error.h"
#include "core/json.h"

namespace halfbyte::io {

Metadata with_format_version(Metadata metadata, int64_t version) {
  metadata["halfbyte"] = HALFBYTE_VERSION;
  metadata["format_version"] = cat(version);
  return metadata;
}

void require_known_version(const std::string& what, int64_t version, int64_t newest) {
  require(version >= 1, what, " has format version ", version, ", which no halfbyte writes");
  require(version <= newest, what, " has format version ", version,
          ", which needs a newer halfbyte: " HALFBYTE_VERSION " reads up to version ", newest);
}

void require_known_version(const std::string& what, const Metadata& metadata, int64_t newest) {
  const auto version = metadata.find("format_version");
  if (version == metadata.end() || !metadata.contains("halfbyte")) return;
  require_known_version(what, Json::parse(version->second, what + ": format_version").integer(), newest);
}

}  // namespace halfbyte::io
