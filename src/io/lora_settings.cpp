#include "io/lora_settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <filesystem>

#include "core/error.h"

namespace halfbyte::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfig = "adapter_config.json";
constexpr std::string_view kPeftWeights = "adapter_model.safetensors";
/// Header entries that hold a whole config as JSON: diffusers', kohya's, SimpleTuner's, and PEFT's under its own names.
constexpr std::array kEmbeddedConfigs{"lora_adapter_metadata", "ss_network_args", "lycoris_config",
                                      "adapter_config",        "peft_config",     "lora_config"};

std::string_view trimmed(std::string_view text, std::string_view around) {
  text.remove_prefix(std::min(text.find_first_not_of(around), text.size()));
  return text.substr(0, text.find_last_not_of(around) + 1);
}

std::optional<double> parse_number(std::string_view text) {
  text = trimmed(text, " \n");
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) return {};
  return number;
}

/// A config in a folder of many LoRAs is not theirs. It belongs to PEFT's file, under whatever name, or to the only
/// one.
bool owns_config(const SafetensorsFile& file, const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path.parent_path() / kConfig, ignored)) return false;
  if (path.filename() == kPeftWeights || path.filename().string().ends_with("adapters.safetensors")) return true;
  if (fs::exists(path.parent_path() / kPeftWeights, ignored)) return false;
  if (file.entries().front().name.starts_with("base_model.model.")) return true;
  return std::count_if(fs::directory_iterator(path.parent_path(), ignored), {}, [](const fs::directory_entry& entry) {
           return entry.path().extension() == ".safetensors";
         }) == 1;
}

}  // namespace

std::string LoraSetting::text() const {
  if (!value.is_string()) return value.dump();
  std::string lower(trimmed(value.string(), " \n"));
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

bool LoraSetting::is_set() const {
  constexpr std::array kUnset{"", "null", "none", "false", "0", "[]", "{}"};
  return std::ranges::find(kUnset, text()) == kUnset.end();
}

bool LoraSetting::boolean() const {
  if (is_set() && text() != "true" && text() != "1") refuse("which is neither true nor false");
  return is_set();
}

std::optional<double> LoraSetting::as_number() const {
  return value.is_number() ? std::optional(value.number()) : parse_number(text());
}

double LoraSetting::number() const {
  const std::optional<double> number = as_number();
  if (!number) refuse("which is not a number");
  return *number;
}

int64_t LoraSetting::count() const {
  const double count = number();
  if (count < 1 || count > INT32_MAX || count != std::floor(count)) refuse("which is not a positive whole number");
  return static_cast<int64_t>(count);
}

std::vector<double> LoraSetting::numbers() const {
  const std::string whole = text();
  const std::string_view list = trimmed(whole, "[](), ");
  std::vector<double> numbers;
  for (size_t begin = 0; begin <= list.size();) {
    const size_t end = std::min(list.find(',', begin), list.size());
    const std::optional<double> number = parse_number(list.substr(begin, end - begin));
    if (!number) refuse("which is not a list of numbers");
    numbers.push_back(*number);
    begin = end + 1;
  }
  return numbers;
}

void LoraSetting::refuse(std::string_view reason) const {
  constexpr size_t kShown = 120;
  const std::string shown = value.dump();
  fail(path, ": ", source, " has ", key, shown.size() <= kShown ? " " + shown : "", ", ", reason);
}

LoraSettings::LoraSettings(const SafetensorsFile& file) : path_(file.path()) {
  for (const char* name : kEmbeddedConfigs) {
    const auto found = file.metadata().find(name);
    // kohya writes "None" where it has no arguments.
    if (found == file.metadata().end() || !LoraSetting{path_, {}, name, found->second}.is_set()) continue;
    if (name != kEmbeddedConfigs[0] && !trimmed(found->second, "{ \n").starts_with('"')) continue;
    sources_.push_back({name, Json::parse(found->second, cat(path_, ": ", name))});
  }
  std::error_code ignored;
  for (const fs::path& path : {fs::absolute(path_, ignored), fs::canonical(path_, ignored)}) {
    if (!owns_config(file, path)) continue;
    sources_.push_back({std::string(kConfig), Json::read_file((path.parent_path() / kConfig).string())});
    break;
  }
  sources_.push_back({std::string(kHeaderSource), Json::Object(file.metadata().begin(), file.metadata().end())});
}

std::vector<LoraSetting> LoraSettings::find_all(std::initializer_list<std::string_view> keys,
                                                std::string_view module) const {
  const std::string own = cat(module.substr(0, module.find('.')), ".");
  std::vector<LoraSetting> found;
  for (const Source& source : sources_) {
    for (const std::string_view component : {own.c_str(), "transformer.", "transformer_ref.", ""}) {
      for (const std::string_view key : keys) {
        const Json& value = source.entries[cat(component, key)];
        if (!value.is_null()) found.push_back({path_, source.name, std::string(key), value});
      }
      if (!found.empty()) return found;
    }
  }
  return found;
}

std::optional<LoraSetting> LoraSettings::find(std::initializer_list<std::string_view> keys,
                                              std::string_view module) const {
  const std::vector<LoraSetting> found = find_all(keys, module);
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

std::optional<LoraSetting> LoraSettings::find_given(std::initializer_list<std::string_view> keys) const {
  for (const LoraSetting& setting : find_all(keys)) {
    if (setting.is_set() || setting.as_number()) return setting;
  }
  return {};
}

std::vector<LoraSetting> LoraSettings::all() const {
  std::vector<LoraSetting> found;
  for (const Source& source : sources_) {
    for (const auto& [key, value] : source.entries.object()) {
      const size_t begin = key.starts_with("transformer") ? key.find('.') + 1 : 0;
      found.push_back({path_, source.name, key.substr(begin), value});
    }
  }
  return found;
}

}  // namespace halfbyte::io
