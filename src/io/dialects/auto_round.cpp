// Intel's AutoRound: compressed-tensors' tensors under a config of its own. Read only.
#include "io/dialects/dialects.h"

namespace halfbyte::io::auto_round {
namespace {

// MXINT4 and NVFP4 with E5M3 scales have the names, types and shapes of MXFP4 and NVFP4, so only this tells them apart.
void check_scheme(const Json& scheme, const Json& usual) {
  const auto setting = [&](std::string_view key) -> const Json& {
    return (scheme[key].is_null() ? usual : scheme)[key];
  };
  const int64_t bits = setting("bits").integer_or(4);
  if (bits >= 16) return;
  std::string type = setting("data_type").string_or("int");
  for (const std::string_view search : {"opt_", "rtn_"}) {
    if (type.starts_with(search)) type.erase(0, search.size());
  }
  const bool is_mx = type.starts_with("mx_fp") && (bits == 4 || bits == 8);
  const bool is_nvfp4 = type.starts_with("nv_fp") && bits == 4;
  const bool is_e4m3_or_e5m2 = (type.starts_with("fp") || type.starts_with("block_fp")) && bits == 8;
  require(is_mx || is_nvfp4 || is_e4m3_or_e5m2, scheme.where(), ": AutoRound's data_type '", type, "' in ", bits,
          " bits is not supported; expected nv_fp, mx_fp or FP8");
}

}  // namespace

void read_config(const Json& config, Declarations& declared) {
  check_scheme(config, config);
  if (config["extra_config"].is_object()) {
    for (const auto& [layer, scheme] : config["extra_config"].object()) check_scheme(scheme, config);
  }
  const Json& packing = config["packing_format"];
  require(!packing.string_or("").ends_with("fake") && !packing.string_or("").ends_with("e5m3"), packing.where(), ": ",
          packing.dump(), " is not supported");
  if (config["group_size"].is_array()) read_fp8_block(config["group_size"], declared);
}

}  // namespace halfbyte::io::auto_round
