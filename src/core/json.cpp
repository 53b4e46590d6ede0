#include "core/json.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "core/error.h"

namespace halfbyte {
namespace {

constexpr size_t kDeepestNesting = 64;
constexpr int64_t kLargestFileBytes = 100'000'000;
// An index of DeepSeek-V4-Pro has under 300,000, and one header for all of its tensors would have 2.3 million.
constexpr int64_t kMostValues = 4'000'000;
// Each value's place repeats its parent's, so a small text with long keys could otherwise fill the memory.
constexpr size_t kMostPlaceBytes = 200'000'000;

// Before anything is built, since a value takes some fifty times the two bytes that can spell it.
void limit_values(std::string_view text, const std::string& origin) {
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && values <= kMostValues; ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\')
      ++i;
    else if (!in_string && (text[i] == ',' || text[i] == '[' || text[i] == '{'))
      ++values;
  }
  require(values <= kMostValues, origin, " holds more JSON values than the limit of ", kMostValues);
}

// Python writes these words for numbers that JSON lacks.
std::string without_python_numbers(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view word = text[i] == 'I' ? "Infinity" : "NaN";
    if (!in_string && text.substr(i).starts_with(word)) {
      plain += text[i] == 'I' ? "1.7976931348623157e+308" : "null";
      i += word.size() - 1;
      continue;
    }
    plain += text[i];
    if (text[i] == '"') in_string = !in_string;
    if (in_string && text[i] == '\\' && i + 1 < text.size()) plain += text[++i];
  }
  return plain;
}

}  // namespace

/// Receives nlohmann's parse events.
class JsonBuilder {
 public:
  explicit JsonBuilder(std::string origin) : origin_(std::move(origin)) {}
  Json take() { return std::move(root_); }

  bool null() { return add({}) != nullptr; }
  bool boolean(bool value) { return add(value) != nullptr; }
  bool number_integer(int64_t value) { return add(value) != nullptr; }
  bool number_unsigned(uint64_t value) {
    return add(value > INT64_MAX ? Json(static_cast<double>(value)) : Json(value)) != nullptr;
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value) != nullptr; }
  bool string(std::string& value) { return add(std::move(value)) != nullptr; }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(Json::Object()); }
  bool start_array(size_t /*size*/) { return open(Json::Array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    require(open_.back().keys.insert(name).second, open_.back().value->where_, " has a duplicate key '", name, "'");
    key_ = std::move(name);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const std::exception& error) {
    std::string reason = error.what();
    reason = reason.substr(0, reason.find("; last read"));
    fail(origin_, " is not valid JSON: ", reason.substr(reason.find(']') + 2));
  }

 private:
  struct Level {
    Json* value;
    std::unordered_set<std::string> keys;
  };

  Json* add(Json value) {
    if (open_.empty()) {
      value.where_ = origin_;
      return &(root_ = std::move(value));
    }
    Json& parent = *open_.back().value;
    if (auto* array = std::get_if<Json::Array>(&parent.value_)) {
      value.where_ = place(parent, "[", std::to_string(array->size()), "]");
      return &array->emplace_back(std::move(value));
    }
    value.where_ = place(parent, open_.size() == 1 ? ": " : ".", std::string_view(key_).substr(0, 256));
    return &std::get<Json::Object>(parent.value_).emplace_back(std::move(key_), std::move(value)).second;
  }

  std::string place(const Json& parent, std::string_view before, std::string_view name, std::string_view after = "") {
    const size_t bytes = parent.where_.size() + before.size() + name.size() + after.size();
    if (place_bytes_ += bytes; place_bytes_ > kMostPlaceBytes) return origin_;
    std::string whole;
    whole.reserve(bytes);
    whole.append(parent.where_).append(before).append(name).append(after);
    return whole;
  }

  bool open(Json container) {
    require(open_.size() < kDeepestNesting, origin_, " nests JSON deeper than ", kDeepestNesting, " levels");
    Json* added = add(std::move(container));
    open_.push_back({added, {}});
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  std::string origin_;
  Json root_;
  std::vector<Level> open_;
  std::string key_;
  size_t place_bytes_ = 0;
};

struct JsonWriter {
  using Tree = nlohmann::ordered_json;

  static Tree convert(const Json& json) { return std::visit(JsonWriter{}, json.value_); }

  Tree operator()(std::monostate /*null*/) const { return nullptr; }
  template <class Scalar>
  Tree operator()(const Scalar& value) const {
    return value;
  }
  Tree operator()(const Json::Array& array) const {
    Tree tree = Tree::array();
    for (const Json& item : array) tree.push_back(convert(item));
    return tree;
  }
  Tree operator()(const Json::Object& object) const {
    // Appending to the underlying vector skips a search for each key, which is quadratic in a large header.
    Tree::object_t members;
    members.reserve(object.size());
    for (const auto& [key, value] : object) members.emplace_back(key, convert(value));
    return members;
  }
};

Json Json::parse(std::string_view text, const std::string& origin) {
  limit_values(text, origin);
  JsonBuilder builder(origin);
  const bool is_plain = text.find("NaN") == std::string_view::npos && text.find("Infinity") == std::string_view::npos;
  nlohmann::json::sax_parse(is_plain ? std::string(text) : without_python_numbers(text), &builder);
  return builder.take();
}

Json Json::read_file(const std::string& path) {
  std::error_code problem;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, problem));
  if (problem) fail("cannot read ", path, ": ", problem.message());
  require(bytes <= kLargestFileBytes, path, " has ", format_bytes(bytes), ", and the limit for JSON is ",
          format_bytes(kLargestFileBytes));
  std::string text(static_cast<size_t>(bytes), '\0');
  require(static_cast<bool>(std::ifstream(path, std::ios::binary).read(text.data(), bytes)), "cannot read ", path);
  require(!text.starts_with("version https://git-lfs"), path,
          " is a Git LFS pointer, not the file; run `git lfs pull`");
  require(text.find('\0') == std::string::npos, path, " holds zero bytes, so it is binary or UTF-16; save it as UTF-8");
  return parse(text, path);
}

std::string Json::dump(int indent) const {
  return JsonWriter::convert(*this).dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

template <class Value>
const Value& Json::get(const char* expected) const {
  if (const Value* value = std::get_if<Value>(&value_)) return *value;
  fail(where_.empty() ? "a JSON value" : where_, " should be ", expected, ", not ", dump().substr(0, 60));
}

Json::Json() = default;
Json::Json(bool value) : value_(value) {}
Json::Json(double value) : value_(value) {}
Json::Json(int64_t value) : value_(value) {}
Json::Json(const char* value) : value_(std::string(value)) {}
Json::Json(std::string_view value) : value_(std::string(value)) {}
Json::Json(std::string value) : value_(std::move(value)) {}
Json::Json(Array value) : value_(std::move(value)) {}
Json::Json(Object value) : value_(std::move(value)) {}
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json& Json::operator=(const Json& other) = default;
Json& Json::operator=(Json&& other) noexcept = default;
Json::~Json() = default;

bool Json::boolean() const { return get<bool>("true or false"); }
const std::string& Json::string() const { return get<std::string>("a string"); }
const Json::Array& Json::array() const { return get<Array>("a list"); }
const Json::Object& Json::object() const { return get<Object>("an object"); }

int64_t Json::integer() const {
  const double* real = std::get_if<double>(&value_);
  if (real != nullptr && *real == std::floor(*real) && std::abs(*real) < 0x1p53) return static_cast<int64_t>(*real);
  return get<int64_t>("an integer");
}

double Json::number() const {
  const int64_t* whole = std::get_if<int64_t>(&value_);
  return whole != nullptr ? static_cast<double>(*whole) : get<double>("a number");
}

const Json& Json::operator[](std::string_view key) const {
  static const Json kNull;
  if (is_null()) return kNull;
  for (const auto& [name, value] : object()) {
    if (name == key) return value;
  }
  return kNull;
}

const Json& Json::at(std::string_view key) const {
  const Json& member = (*this)[key];
  require(!member.is_null(), where_.empty() ? "a JSON object" : where_, ": '", key, "' is missing");
  return member;
}

void Json::set(std::string_view key, Json value) {
  if (is_null()) value_ = Object();
  auto& members = const_cast<Object&>(object());
  const auto found =
      std::find_if(members.begin(), members.end(), [&](const auto& member) { return member.first == key; });
  if (found == members.end()) {
    members.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

void Json::erase(std::string_view key) {
  if (auto* members = std::get_if<Object>(&value_))
    std::erase_if(*members, [&](const auto& member) { return member.first == key; });
}

}  // namespace halfbyte
