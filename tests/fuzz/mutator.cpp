#include "fuzz/mutator.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstring>
#include <set>
#include <sstream>

#include "core/error.h"
#include "fuzz/sketch.h"
#include "io/safetensors_types.h"

namespace halfbyte::fuzz {
namespace {

constexpr auto kNumbers = std::to_array<std::string_view>({"0",
                                                           "1",
                                                           "2",
                                                           "3",
                                                           "4",
                                                           "16",
                                                           "32",
                                                           "127",
                                                           "128",
                                                           "255",
                                                           "256",
                                                           "-1",
                                                           "0.5",
                                                           "1e-40",
                                                           "3e38",
                                                           "1e300",
                                                           "NaN",
                                                           "Infinity",
                                                           "65536",
                                                           "16777216",
                                                           "2147483647",
                                                           "4294967296",
                                                           "1125899906842624",
                                                           "4611686018427387904",
                                                           "9223372036854775807",
                                                           "-9223372036854775808"});
constexpr auto kOtherValues = std::to_array<std::string_view>({"null", "true", "false", "[]", "{}", "\"\"", "[[]]"});

bool is_in_token(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '-' || letter == '.' || letter == '+';
}

bool is_number(std::string_view token) { return token.find_first_of("-0123456789") == 0; }

/// The end of the string, number or word that begins at `begin`.
size_t end_of_token(std::string_view text, size_t begin) {
  if (text[begin] == '"') return std::min(text.find('"', begin + 1), text.size() - 1) + 1;
  return std::find_if_not(text.begin() + begin, text.end(), is_in_token) - text.begin();
}

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

/// 0 unless `input` is a safetensors file.
size_t header_bytes(std::string_view input) {
  uint64_t length = 0;
  if (input.size() > sizeof length) std::memcpy(&length, input.data(), sizeof length);
  return length <= input.size() - sizeof length ? length : 0;
}

/// Whole numbers and whole parts of names only.
std::string replace_everywhere(std::string_view text, const std::string& from, const std::string& to) {
  std::string result;
  size_t done = 0;
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + from.size())) {
    const size_t end = at + from.size();
    const bool is_inside = (at > 0 && is_in_token(text[at - 1])) || (end < text.size() && is_in_token(text[end]));
    if (is_number(from) && is_inside) continue;
    result += cat(text.substr(done, at - done), to);
    done = end;
  }
  return cat(result, text.substr(done));
}

}  // namespace

Mutator::Mutator(std::vector<std::string> donors, std::vector<std::string> words, Scramble scramble)
    : words_(std::move(words)), scramble_(std::move(scramble)), random_(donors.size()) {
  std::set<std::string> lines;
  for (std::string& donor : donors) {
    if (const size_t length = header_bytes(donor)) donor = donor.substr(sizeof(uint64_t), length);
    for (const std::string& line : lines_of(donor)) lines.insert(line);
  }
  lines_.assign(lines.begin(), lines.end());
}

std::string Mutator::operator()(std::string input, uint64_t seed) {
  random_.seed(seed);
  if (scramble_ && below(16) == 0) return scramble_(input);
  const size_t length = header_bytes(input);
  if (length == 0) return change_text(std::move(input));
  if (scramble_ && below(4) == 0) return scramble_(input);
  return join_header(change_line(input.substr(sizeof(uint64_t), length)), input.substr(sizeof(uint64_t) + length));
}

std::vector<Mutator::Span> Mutator::values_in(std::string_view text) {
  std::vector<Span> values;
  std::vector<Span> open;
  size_t key = std::string::npos;
  for (size_t at = 0; at < text.size(); ++at) {
    const Span started{std::min(key, at), at, at};
    if (text[at] == '{' || text[at] == '[') {
      open.push_back(started);
      key = std::string::npos;
    } else if ((text[at] == '}' || text[at] == ']') && !open.empty()) {
      values.push_back({open.back().key, open.back().begin, at + 1});
      open.pop_back();
    } else if (text[at] == '"' || is_in_token(text[at])) {
      const size_t end = end_of_token(text, at);
      key = text.substr(end).starts_with(':') ? at : std::string::npos;
      if (at > 0) values.push_back({started.key, at, end});  // not a line's kind
      at = end - 1;
    }
  }
  return values;
}

std::string Mutator::change_text(std::string text) {
  std::vector<std::string> lines = lines_of(text);
  if (lines.empty()) return borrowed_line();
  // Configs and inputs come first, and a model's many tensors last.
  const size_t index = below(2) == 0 ? below(lines.size()) : below(1 + below(std::min<size_t>(lines.size(), 10)));
  const auto place = lines.begin() + static_cast<std::ptrdiff_t>(index);
  const std::string& line = *place;
  const size_t choice = below(16);
  if (choice < 2) {
    // A size or a layer's name that changes everywhere at once keeps the tensors in agreement.
    const Span span = any(values_in(line));
    const std::string token = line.substr(span.begin, span.end - span.begin);
    if (token.starts_with('"') && token.rfind('.') != std::string::npos) {
      const std::string layer = token.substr(1, token.rfind('.'));
      return replace_everywhere(text, layer, other_name(layer.substr(0, layer.size() - 1)) + ".");
    }
    return token.empty() ? text : replace_everywhere(text, token, change_scalar(token));
  }
  if (choice == 2) {
    lines.erase(place);
  } else if (choice == 3) {
    lines.insert(place + 1, borrowed_line());
  } else if (const size_t name = line.find('"'); choice == 4 && name != std::string::npos) {
    const size_t end = end_of_token(line, name);
    lines.insert(place + 1, cat(line.substr(0, name), change_scalar(line.substr(name, end - name)), line.substr(end)));
  } else {
    *place = change_line(line);
  }
  text.clear();
  for (const std::string& kept : lines) text.append(kept).push_back('\n');
  return text;
}

std::string Mutator::change_line(std::string line) {
  const Span span = any(values_in(line));
  const size_t length = span.end - span.begin;
  const std::string value = line.substr(span.begin, length);
  switch (below(12)) {
    case 0:
      return line.erase(span.key, span.end - span.key + (line[span.end] == ',' ? 1 : 0));
    case 1:
      return line.replace(span.begin, length, any(kOtherValues));
    case 2:
      return line.replace(span.begin, length, borrowed_value());
    case 3:
      return line.replace(span.begin, length, below(2) == 0 ? cat("[", value, "]") : cat(value, ",", value));
    case 4:
    case 5: {
      const std::string key = span.key == span.begin ? "" : cat("\"", other_name(""), "\":");
      return line.insert(span.key, cat(key, below(2) == 0 ? other_number("8") : borrowed_value(), ","));
    }
    default:
      return line.replace(span.begin, length, change_scalar(value));
  }
}

std::string Mutator::change_scalar(const std::string& token) {
  if (is_number(token)) return other_number(token);
  if (token.size() < 2 || token[0] != '"') return borrowed_value();
  const std::string name = token.substr(1, token.size() - 2);
  if (io::find_file_type(name) != nullptr) return cat("\"", any(io::kFileTypes).name, "\"");
  return cat("\"", other_name(name), "\"");
}

std::string Mutator::other_number(const std::string& token) {
  if (below(2) == 0) return std::string(any(kNumbers));
  const double value = std::strtod(token.c_str(), nullptr);
  return cat(any(std::array{value + 1, value - 1, value * 2, std::floor(value / 2), value + 16, -value}));
}

std::string Mutator::other_name(const std::string& name) {
  if (scramble_ && below(6) == 0) return scramble_(name);
  std::string word = words_.empty() || below(3) == 0 ? borrowed_value() : any(words_);
  std::erase(word, '"');
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos || below(4) == 0) return word;
  if (below(4) == 0) return word + name.substr(dot);
  const size_t suffix = word.rfind('.');
  return cat(name.substr(0, dot), ".", suffix == std::string::npos ? word : word.substr(suffix + 1));
}

std::string Mutator::borrowed_line() { return any(lines_); }

std::string Mutator::borrowed_value() {
  const std::string line = borrowed_line();
  const Span span = any(values_in(line));
  return line.substr(span.begin, span.end - span.begin);
}

}  // namespace halfbyte::fuzz
