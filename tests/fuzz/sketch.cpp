#include "fuzz/sketch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <set>
#include <sstream>

#include "core/error.h"
#include "core/json.h"
#include "io/safetensors.h"
#include "io/safetensors_types.h"

namespace halfbyte::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostBytes = 4 << 20;

std::string quote(const std::string& text) {
  const bool is_plain = std::ranges::none_of(text, [](char c) { return c < ' ' || c == '"' || c == '\\'; });
  return is_plain ? cat("\"", text, "\"") : Json(text).dump();
}

std::string describe_tensor(const io::SafetensorsFile& file, const io::TensorEntry& entry) {
  const Tensor tensor = file.tensor(entry.name);
  const std::string_view bytes(tensor.data<char>(), static_cast<size_t>(entry.bytes));
  if (bytes.starts_with("{\"")) return cat("text ", quote(entry.name), " ", bytes, "\n");
  // A rotation's pairs must stay a permutation of 128 channels, and a token's experts distinct.
  const int64_t period = entry.type == "I16" ? 128 : entry.type == "I64" ? tensor.cols() : 3;
  const Tensor first = tensor.reinterpret(element_bytes(tensor.dtype()) == 1 ? DType::u8 : tensor.dtype(),
                                          {std::min(tensor.size(), period)});
  std::string values;
  for (const float value : first.floats()) values += cat(values.empty() ? "" : ",", value);
  const size_t zeros = entry.type == "U8" ? bytes.size() - (bytes.find_last_not_of('\0') + 1) : 0;
  return cat("tensor ", quote(entry.name), " \"", entry.type, "\" ", entry.shape, " [", values, "] ", zeros, "\n");
}

std::vector<double> read_list(std::istream& line) {
  std::string text;
  std::getline(line, text, ']');
  std::vector<double> numbers;
  for (const char* at = text.c_str(); *at != '\0';) {
    char* end = nullptr;
    const double number = std::strtod(at, &end);
    if (end != at) numbers.push_back(number);
    at = std::max<const char*>(end, at + 1);
  }
  return numbers;
}

int64_t whole(double number) { return std::isnan(number) ? 0 : static_cast<int64_t>(std::clamp(number, -9e18, 9e18)); }

std::string encode(const std::vector<double>& values, const io::FileType& type) {
  std::string bytes;
  for (const double value : values) {
    int64_t bits = whole(value);
    const auto narrow = static_cast<float>(value);
    if (type.dtype == DType::f64) std::memcpy(&bits, &value, sizeof value);
    if (type.dtype == DType::f32 || type.dtype == DType::bf16 || type.dtype == DType::f16)
      store_floats(&narrow, 1, type.dtype.value_or(DType::f32), &bits);
    bytes.append(reinterpret_cast<const char*>(&bits), (type.bits + 7) / 8);
  }
  return bytes.empty() ? std::string(1, '\0') : bytes;
}

class File {
 public:
  File(std::string name, std::string text) : name_(std::move(name)), text_(std::move(text)) {}

  void add_metadata(const std::string& key, const std::string& value) {
    metadata_ += cat(metadata_.empty() ? "" : ",", quote(key), ":", quote(value));
  }

  void add_bytes(const std::string& name, std::string_view type, const Shape& shape, const std::string& bytes) {
    if (!names_.insert(name).second) return;
    entries_ += cat(",", quote(name), R"(:{"dtype":")", type, R"(","shape":)", shape, R"(,"data_offsets":[)",
                    data_.size(), ",", data_.size() + bytes.size(), "]}");
    data_ += bytes;
  }

  void add_tensor(const std::string& name, std::istream& line) {
    std::string type_name;
    line >> std::quoted(type_name);
    const io::FileType* type = io::find_file_type(type_name);
    if (type == nullptr) return;
    Shape shape;
    double size = type->bits / 8.0;
    for (const double extent : read_list(line)) size *= static_cast<double>(shape.emplace_back(whole(extent)));
    if (!(size >= 0 && size + static_cast<double>(data_.size()) <= kMostBytes)) return;
    std::string bytes = encode(read_list(line), *type);
    const auto length = static_cast<size_t>(size);
    while (bytes.size() < length) bytes += bytes;
    size_t zeros = 0;
    line >> zeros;
    bytes.resize(length - std::min(zeros, length));
    bytes.resize(length);
    add_bytes(name, type->name, shape, bytes);
  }

  void write(const std::string& folder) const {
    if (name_.starts_with('/') || name_.find("..") != std::string::npos) return;
    const fs::path path = fs::path(folder) / name_;
    std::error_code ignored;
    fs::create_directories(path.parent_path(), ignored);
    const bool is_text = entries_.empty() && metadata_.empty();
    write_bytes(path, is_text ? text_ : join_header(cat(R"({"__metadata__":{)", metadata_, "}", entries_, "}"), data_));
  }

 private:
  std::string name_;
  std::string text_;
  std::string metadata_;
  std::string entries_;
  std::string data_;
  std::set<std::string> names_;
};

}  // namespace

std::string sketch_of(const std::string& folder) {
  std::string texts;
  std::string weights;
  for (const fs::path& path : std::set<fs::path>(fs::recursive_directory_iterator(folder), {})) {
    if (!fs::is_regular_file(path)) continue;
    const std::string start = cat("file ", quote(path.lexically_relative(folder)), " ");
    if (path.extension() != ".safetensors") {
      texts += cat(start, path.extension() == ".json" ? Json::read_file(path).dump() : "", "\n");
      continue;
    }
    const io::SafetensorsFile file(path);
    weights += start + "\n";
    for (const auto& [key, value] : file.metadata()) weights += cat("meta ", quote(key), " ", value, "\n");
    for (const io::TensorEntry& entry : file.entries()) weights += describe_tensor(file, entry);
  }
  return texts + weights;
}

void write_sketch(std::string_view sketch, const std::string& folder) {
  std::vector<File> files;
  std::istringstream lines{std::string(sketch)};
  for (std::string text; std::getline(lines, text);) {
    std::istringstream line(text);
    std::string kind;
    std::string name;
    std::string rest;
    line >> kind >> std::quoted(name) >> std::ws;
    if (kind != "tensor") std::getline(line, rest);
    if (kind == "file") files.emplace_back(name, rest);
    if (files.empty()) continue;
    if (kind == "meta") files.back().add_metadata(name, rest);
    if (kind == "text") files.back().add_bytes(name, "U8", {std::ssize(rest)}, rest);
    if (kind == "tensor") files.back().add_tensor(name, line);
  }
  fs::remove_all(folder);
  fs::create_directories(folder);
  for (const File& file : files) file.write(folder);
}

std::string read_bytes(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_bytes(const std::string& path, std::string_view bytes) { std::ofstream(path, std::ios::binary) << bytes; }

std::string join_header(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return cat(std::string_view(reinterpret_cast<const char*>(&length), sizeof length), header, data);
}

}  // namespace halfbyte::fuzz
