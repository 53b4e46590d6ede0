#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace halfbyte {

/// A JSON value. A parsed one remembers its file and key, so every typed read can name them in its error.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;  ///< in the order written

  // Not inline: expanding the variant's code wherever a report is written would take much of the time to compile.
  Json();
  Json(bool value);
  Json(double value);
  Json(int64_t value);
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  Json(Integer value) : Json(static_cast<int64_t>(value)) {}
  Json(const char* value);
  Json(std::string_view value);
  Json(std::string value);
  Json(Array value);
  Json(Object value);
  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(const Json& other);
  Json& operator=(Json&& other) noexcept;
  ~Json();

  /// `origin` names the text in errors. Takes a byte-order mark, and Python's `Infinity` (as the largest double) and
  /// `NaN` (as null). Refuses a repeated key and nesting deeper than 64.
  static Json parse(std::string_view text, const std::string& origin);
  static Json read_file(const std::string& path);
  /// On one line, or with `indent` spaces a level.
  std::string dump(int indent = -1) const;

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  bool is_bool() const { return std::holds_alternative<bool>(value_); }
  bool is_number() const { return std::holds_alternative<int64_t>(value_) || std::holds_alternative<double>(value_); }
  bool is_string() const { return std::holds_alternative<std::string>(value_); }
  bool is_array() const { return std::holds_alternative<Array>(value_); }
  bool is_object() const { return std::holds_alternative<Object>(value_); }

  /// Each throws if the value is of another type or missing.
  bool boolean() const;
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const Array& array() const;
  const Object& object() const;

  /// Each gives `fallback` for null or a missing key, and throws for another type.
  bool boolean_or(bool fallback) const { return is_null() ? fallback : boolean(); }
  int64_t integer_or(int64_t fallback) const { return is_null() ? fallback : integer(); }
  double number_or(double fallback) const { return is_null() ? fallback : number(); }
  std::string string_or(const std::string& fallback) const { return is_null() ? fallback : string(); }

  /// The member `key`, or null if this is null or has no such member.
  const Json& operator[](std::string_view key) const;
  /// The member `key`; throws if it is missing or null.
  const Json& at(std::string_view key) const;
  /// Adds or replaces a member. Null becomes an object.
  void set(std::string_view key, Json value);
  void erase(std::string_view key);

  /// Such as "config.json: rope_scaling.factor", for messages.
  const std::string& where() const { return where_; }

 private:
  friend class JsonBuilder;
  friend struct JsonWriter;

  template <class Value>
  const Value& get(const char* expected) const;

  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value_;
  std::string where_;
};

}  // namespace halfbyte
