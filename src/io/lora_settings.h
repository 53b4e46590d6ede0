// What an adapter says about itself, in its header and in the config beside it.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "io/safetensors.h"

namespace halfbyte::io {

constexpr std::string_view kHeaderSource = "the metadata";

/// One declared value. A header holds only text, so each typed read also takes text, and throws if it is no such value.
struct LoraSetting {
  std::string path;    ///< of the adapter
  std::string source;  ///< such as "adapter_config.json" or `kHeaderSource`
  std::string key;
  Json value;

  /// False for null, false, and what is empty or spells one of these.
  bool is_set() const;
  bool boolean() const;
  double number() const;
  /// Absent, with no error, if the value is not a finite number.
  std::optional<double> as_number() const;
  int64_t count() const;
  /// From a list, or from numbers between commas.
  std::vector<double> numbers() const;
  /// A string in lower case, and anything else as JSON.
  std::string text() const;
  /// Throws "<path>: <source> has <key> <value>, <reason>".
  [[noreturn]] void refuse(std::string_view reason) const;
};

class LoraSettings {
 public:
  LoraSettings() = default;
  /// In order of precedence: configs within the header, `adapter_config.json`, and the header's own entries.
  explicit LoraSettings(const SafetensorsFile& file);
  /// The entries of one object, which errors call `source`.
  LoraSettings(const std::string& path, const std::string& source, const Json& entries)
      : path_(path), sources_{{source, entries}} {}

  const std::string& path() const { return path_; }

  /// The entries under any of `keys` in the first source that has one. diffusers puts a component's name before each
  /// key, as it does before each module: `module` chooses among components.
  std::vector<LoraSetting> find_all(std::initializer_list<std::string_view> keys, std::string_view module = {}) const;
  std::optional<LoraSetting> find(std::initializer_list<std::string_view> keys, std::string_view module = {}) const;
  /// Passes over the "None" and "" with which writers fill the keys that they have no value for.
  std::optional<LoraSetting> find_given(std::initializer_list<std::string_view> keys) const;
  /// Every entry of every source, without its component.
  std::vector<LoraSetting> all() const;

 private:
  struct Source {
    std::string name;
    Json entries;
  };

  std::string path_;
  std::vector<Source> sources_;
};

}  // namespace halfbyte::io
