#include "io/declarations.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>

#include "io/dialects/dialects.h"

namespace halfbyte::io {
namespace {

struct Method {
  std::string_view name;
  Dialect dialect;
  void (*read_config)(const Json& config, Declarations& declared);
};

constexpr std::array<Method, 14> kMethods{{
    {"modelopt", Dialect::modelopt, modelopt::read_config},
    {"modelopt_fp4", Dialect::modelopt, modelopt::read_config},
    {"modelopt_mixed", Dialect::modelopt, modelopt::read_config},
    {"modelopt_mxfp8", Dialect::modelopt, modelopt::read_config},
    {"compressed-tensors", Dialect::compressed_tensors, compressed_tensors::read_config},
    {"compressed_tensors", Dialect::compressed_tensors, compressed_tensors::read_config},
    {"auto-round", Dialect::compressed_tensors, auto_round::read_config},
    {"auto_round", Dialect::compressed_tensors, auto_round::read_config},
    {"intel/auto-round", Dialect::compressed_tensors, auto_round::read_config},
    {"mlx", Dialect::mlx, mlx::read_config},
    {"quark", Dialect::quark, quark::read_config},
    {"mxfp4", Dialect::gpt_oss, gpt_oss::read_config},
    {"fp8", Dialect::deepseek, deepseek::read_config},
    {paroquant::kMethod, Dialect::paroquant, paroquant::read_config},
}};

[[noreturn]] void refuse_rotation(const Json& where) {
  fail(where.where(), " asks for a rotation of activations at run time, which is not supported; rotations that are ",
       "folded into the weights (SpinQuant's R1 and R2) are");
}

// Quark's and AutoRound's words for SpinQuant. R4 runs online, and R1 may. So does R3, but it cancels in q . k.
void check_spinquant(const Json& settings, bool r1_is_usually_online) {
  if (!settings.is_object()) return;
  const bool has_online_r1 =
      settings["r1"].boolean_or(true) && settings["online_r1_rotation"].boolean_or(r1_is_usually_online);
  if (has_online_r1 || settings["r4"].boolean_or(false)) refuse_rotation(settings);
}

// A rotation that was folded into the weights leaves only a record, and they run as they are.
void check_rotations(const Json& config) {
  if (const Json& groups = config["transform_config"]["config_groups"]; !groups.is_null()) {
    for (const auto& [name, scheme] : groups.object()) {
      for (const Json& use : scheme.at("apply").array()) {
        const std::string& location = use.at("location").string();
        if (location != "weight_input" && location != "weight_output") refuse_rotation(use);
      }
    }
  } else if (const Json& other = config["transform_config"]; !other.is_null() && !other.object().empty()) {
    refuse_rotation(other);
  }
  for (const std::string_view key : {"rotation_config", "hadamard_config"}) {
    if (config[key].is_object() && !config[key].object().empty()) refuse_rotation(config[key]);
  }
  check_spinquant(config["spinquant_config"], true);
  const Json& algorithms = config["algo_config"];
  for (const Json& algorithm : algorithms.is_array() ? algorithms.array() : Json::Array{algorithms}) {
    const std::string name = algorithm.is_object() ? algorithm["name"].string_or("") : "";
    if (name == "rotation" || name == "quarot") check_spinquant(algorithm, false);
  }
}

Json read_if_present(const TensorFiles& files, std::string_view name) {
  const std::string path = std::filesystem::path(files.folder()) / name;
  if (!path_exists(path)) return {};
  Json json = Json::read_file(path);
  require(json.is_object(), path, " should hold a JSON object");
  return json;
}

}  // namespace

void read_method(const std::string& path, const Json& config, const std::string& origin, Declarations& declared) {
  if (config.is_null() || config.object().empty()) return;
  const bool by_modelopt = !config["quant_algo"].is_null() || !config["quantization"].is_null();
  require(by_modelopt || mlx::is_config(config) || !config["quant_method"].is_null(), config.where(),
          " has no quant_method, so the meaning of the tensors is unknown");
  const std::string written = config["quant_method"].string_or(by_modelopt ? "modelopt" : "mlx");
  std::string name = written;
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  paroquant::refuse_other_variants(path, config, name);
  const auto* method = std::ranges::find(kMethods, name, &Method::name);
  require(
      method != kMethods.end(), config.where(), ": the quant_method '", written,
      "' is not supported; expected modelopt, compressed-tensors, auto-round, quark, mxfp4, fp8 or paroquant_mxfp4");
  method->read_config(config, declared);
  check_rotations(config);
  declared.swapped_nibbles |= config["swap_weight_nibbles"].boolean_or(false);
  if (declared.dialect != Dialect::plain) return;
  declared.dialect = method->dialect;
  declared.source = config["quant_method"].is_null() ? cat(origin, " is ", by_modelopt ? "ModelOpt" : "MLX", "'s")
                                                     : cat(origin, " has the quant_method '", written, "'");
}

Declarations read_declarations(const TensorFiles& files) {
  Declarations declared{.config = read_if_present(files, "config.json")};
  read_method(files.path(), declared.config["quantization_config"], "config.json", declared);
  if (const Json& settings = declared.config["quantization"]; mlx::is_config(settings))
    read_method(files.path(), settings, "config.json", declared);
  read_method(files.path(), declared.config["text_config"]["quantization_config"], "config.json", declared);
  read_method(files.path(), declared.config["compression_config"], "config.json", declared);
  read_method(files.path(), read_if_present(files, "hf_quant_config.json"), "hf_quant_config.json", declared);
  if (const auto found = files.metadata().find("quantization_config"); found != files.metadata().end()) {
    read_method(files.path(), Json::parse(found->second, files.where("quantization_config")), "the file's header",
                declared);
    declared.config_in_header = true;
  }
  comfy::read_markers(files, declared);
  return declared;
}

bool is_file_marker(std::string_view tensor) { return tensor == "scaled_fp8" || tensor.ends_with(".scaled_fp8"); }

void append_strings(const Json& list, std::vector<std::string>& strings) {
  if (!list.is_array()) return;
  for (const Json& item : list.array()) {
    if (item.is_string()) strings.push_back(item.string());
  }
}

void read_fp8_block(const Json& size, Declarations& declared) {
  if (size.is_null()) return;
  Shape block;
  for (const Json& extent : size.array()) block.push_back(extent.integer());
  require(block.size() == 2 && std::ranges::min(block) > 0 && std::ranges::max(block) <= INT32_MAX, size.where(),
          " is ", block, ", but should be two positive sizes");
  declared.fp8_block = block;
}

}  // namespace halfbyte::io
