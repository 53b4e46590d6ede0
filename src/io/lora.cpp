#include "io/lora.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <map>

#include "core/error.h"
#include "core/json.h"
#include "io/module_patterns.h"
#include "io/safetensors.h"

namespace halfbyte::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPeftWeights = "adapter_model.safetensors";
constexpr std::string_view kDiffusersWeights = "pytorch_lora_weights.safetensors";

struct Draft : LoraModule {
  Tensor alpha{};
};

struct Suffix {
  std::string_view text;
  Tensor Draft::*member;
};

constexpr auto kSuffixes = std::to_array<Suffix>({
    {".lora_A.weight", &Draft::down},
    {".lora_B.weight", &Draft::up},
    {".lora_A.default.weight", &Draft::down},
    {".lora_B.default.weight", &Draft::up},
    {".lora_down.weight", &Draft::down},
    {".lora_up.weight", &Draft::up},
    {".lora.down.weight", &Draft::down},
    {".lora.up.weight", &Draft::up},
    {".alpha", &Draft::alpha},
    {".diff", &Draft::diff},
    {".diff_b", &Draft::diff_b},
});

std::string weights_file(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  for (const std::string_view name : {kPeftWeights, kDiffusersWeights}) {
    if (fs::exists(fs::path(path) / name, ignored)) return (fs::path(path) / name).string();
  }
  fail(path, " is a folder with no ", kPeftWeights, " or ", kDiffusersWeights, "; name the LoRA's file");
}

Tensor finite_tensor(const SafetensorsFile& file, const TensorEntry& entry, bool may_be_integer) {
  const DType dtype = entry.dtype.value_or(DType::u8);
  const bool is_float = dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f64;
  require(is_float || (may_be_integer && (dtype == DType::i64 || dtype == DType::i32)), file.path(), ": ", entry.name,
          " is ", entry.type, ", but a LoRA's tensors must be F32, BF16 or F16");
  require(entry.bytes > 0, file.path(), ": ", entry.name, " is empty");
  // A copy, so that a trainer may overwrite the file while the adapter stays loaded.
  Tensor tensor = file.tensor(entry.name).clone();
  const std::vector<float> values = tensor.reshape({1, tensor.size()}).floats();
  require(std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); }), file.path(),
          ": ", entry.name, " holds NaN or infinity");
  return tensor;
}

/// What the file as a whole says about alpha.
class AlphaRules {
 public:
  AlphaRules(const SafetensorsFile& file, std::optional<double> chosen) : file_(file), chosen_(chosen) {
    require(std::isfinite(chosen.value_or(0)), "a LoRA's alpha must be finite");
    for (const TensorEntry& entry : file.entries()) has_alpha_tensors_ |= entry.name.ends_with(".alpha");
    const fs::path config = fs::path(file.path()).replace_filename("adapter_config.json");
    std::error_code ignored;
    if (const auto found = file.metadata().find("lora_adapter_metadata"); found != file.metadata().end()) {
      peft_source_ = found->first;
      peft_ = Json::parse(found->second, cat(file.path(), ": ", peft_source_));
    } else if (fs::path(file.path()).filename() == kPeftWeights && fs::exists(config, ignored)) {
      peft_source_ = config.filename().string();
      peft_ = Json::read_file(config.string());
    }
  }

  void set_scale(Draft& module) {
    const auto rank = static_cast<double>(module.down.rows());
    const bool is_rslora = !module.alpha && peft(module, "use_rslora").boolean_or(false);
    const auto [alpha, source] = alpha_of(module);
    module.scale = alpha.value_or(rank) / (is_rslora ? std::sqrt(rank) : rank);
    module.scale_source = alpha ? cat("alpha ", *alpha, " from ", source, is_rslora ? ", rsLoRA" : "") : source;
  }

 private:
  /// diffusers puts the component's name before each setting, as it does before each key.
  const Json& peft(const Draft& module, std::string_view setting) const {
    for (const std::string& component : {module.name.substr(0, module.name.find('.')), std::string("transformer")}) {
      if (const Json& value = peft_[cat(component, ".", setting)]; !value.is_null()) return value;
    }
    return peft_[setting];
  }

  std::optional<double> peft_alpha(const Draft& module) {
    if (const Json& patterns = peft(module, "alpha_pattern"); !patterns.is_null()) {
      std::string_view inner = module.name;
      for (const std::string_view prefix : {"transformer.", "transformer_ref.", "base_model.model."}) {
        if (inner.starts_with(prefix)) inner.remove_prefix(prefix.size());
      }
      for (const auto& [pattern, alpha] : patterns.object()) {
        if (patterns_.matches(pattern, std::string(inner), patterns.where())) return alpha.number();
      }
    }
    const Json& alpha = peft(module, "lora_alpha");
    return alpha.is_null() ? std::nullopt : std::optional(alpha.number());
  }

  std::pair<std::optional<double>, std::string> alpha_of(const Draft& module) {
    if (chosen_) return {chosen_, "the override"};
    if (module.alpha) return {module.alpha.floats()[0], "the .alpha tensors"};
    if (const std::optional<double> alpha = peft_alpha(module)) return {alpha, peft_source_};
    const auto found = file_.metadata().find("alpha");
    if (found == file_.metadata().end() || has_alpha_tensors_) return {std::nullopt, "no alpha given, so alpha = rank"};
    char* end = nullptr;
    const double alpha = std::strtod(found->second.c_str(), &end);
    require(!found->second.empty() && *end == '\0' && std::isfinite(alpha), file_.path(), ": the metadata's alpha is '",
            found->second, "', not a number; give the alpha yourself");
    return {alpha, "the metadata"};
  }

  const SafetensorsFile& file_;
  std::optional<double> chosen_;
  bool has_alpha_tensors_ = false;
  Json peft_;
  std::string peft_source_;
  ModulePatterns patterns_;
};

// Factors under names that we do not know would otherwise be reported as absent.
void check_spelling(const LoraFile& lora, const Draft& module) {
  if (module.down && module.up) return;
  const auto key = std::ranges::lower_bound(lora.unknown_keys, module.name + ".");
  if (key == lora.unknown_keys.end() || !key->starts_with(module.name + ".")) return;
  fail(lora.path, ": ", *key,
       " binds to nothing: factors are named lora_A.weight and lora_B.weight, or lora_down.weight and lora_up.weight");
}

void check_factors(const std::string& path, const Draft& module) {
  if (!module.down && !module.up) {
    require(!module.alpha, path, ": ", module.name, ".alpha has no A and B to scale");
    return;
  }
  require(module.down && module.up, path, ": ", module.name, " has ", module.down ? "A but no B" : "B but no A");
  require(module.down.rank() == 2 && module.up.rank() == 2 && module.down.rows() == module.up.cols(), path, ": ",
          module.name, " has A ", module.down.shape(), " and B ", module.up.shape(),
          ", but they must be [rank, inputs] and [outputs, rank]");
  require(!module.alpha || module.alpha.size() == 1, path, ": ", module.name, ".alpha is ", module.alpha.shape(),
          ", not one number");
}

}  // namespace

LoraFile read_lora(const std::string& path, std::optional<double> alpha) {
  const SafetensorsFile file(weights_file(path));
  LoraFile lora{file.path(), std::ssize(file.entries())};
  require(lora.tensors > 0, lora.path, " holds no tensors");
  std::map<std::string, Draft> drafts;
  for (const TensorEntry& entry : file.entries()) {
    const std::string& key = entry.name;
    require(!key.ends_with(".dora_scale") && key.find(".lora_magnitude_vector") == std::string::npos, lora.path, ": ",
            key, " belongs to a DoRA, which rescales the frozen weights and cannot run as a side branch");
    const auto* suffix = std::find_if(kSuffixes.begin(), kSuffixes.end(),
                                      [&](const Suffix& known) { return key.ends_with(known.text); });
    if (suffix == kSuffixes.end()) {
      lora.unknown_keys.push_back(key);
      continue;
    }
    const std::string name = key.substr(0, key.size() - suffix->text.size());
    Draft& module = drafts[name];
    require(!(module.*suffix->member), lora.path, ": ", key, " repeats a factor that ", name, " already has");
    module.*suffix->member = finite_tensor(file, entry, suffix->member == &Draft::alpha);
    module.name = name;
    module.keys.push_back(key);
    module.has_adapter_name |= suffix->text.ends_with(".default.weight");
  }
  AlphaRules rules(file, alpha);
  for (auto& [name, module] : drafts) {
    check_spelling(lora, module);
    check_factors(lora.path, module);
    if (module.down) rules.set_scale(module);
    lora.modules.push_back(static_cast<const LoraModule&>(module));
  }
  return lora;
}

}  // namespace halfbyte::io
