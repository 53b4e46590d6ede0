#include "io/safetensors.h"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "core/error.h"
#include "core/json.h"
#include "io/limits.h"
#include "io/mapped_file.h"
#include "io/safetensors_types.h"

namespace halfbyte::io {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kLargestOffset = int64_t{1} << 62;

bool is_web_page(std::string_view contents) {
  std::string start(contents.substr(0, 512));
  std::ranges::transform(start, start.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const size_t first = start.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  return first != std::string::npos && start[first] == '<' &&
         (start.find("html") != std::string::npos || start.find("<head") != std::string::npos ||
          start.find("<?xml") != std::string::npos);
}

// Says what a file without a plausible header is instead.
[[noreturn]] void fail_not_safetensors(const std::string& path, std::string_view contents) {
  require(!contents.empty(), path, " is empty; download it again");
  require(!contents.starts_with("version https://git-lfs"), path,
          " is a Git LFS pointer, not the weights; run `git lfs pull`");
  require(!is_web_page(contents), path, " is an HTML web page, not the weights; the download may need a login");
  require(!contents.starts_with("GGUF"), path, " is a GGUF file, which is not supported; use a safetensors checkpoint");
  require(!contents.starts_with("PK\3\4") && !contents.starts_with("\x80\x02"), path,
          " is a ZIP archive or a pickle, such as torch.save writes; only safetensors checkpoints are supported");
  require(contents.size() > kLengthBytes, path, " is truncated: it has only ", contents.size(), " bytes");
  require(contents.substr(0, kLengthBytes).find_first_not_of('\0') != std::string_view::npos, path,
          " is damaged: it begins with zero bytes where its header should be; download it again");
  fail(path, " is not a safetensors file, or is damaged: it does not begin with a length and a JSON header");
}

std::string_view header_text(const std::string& path, std::string_view contents) {
  uint64_t length = 0;
  if (contents.size() > kLengthBytes) std::memcpy(&length, contents.data(), sizeof length);
  if (length == 0) fail_not_safetensors(path, contents);
  if (length > kLargestHeaderBytes) {
    require(!contents.substr(kLengthBytes).starts_with("{\""), path, " is damaged or too large: its header claims ",
            length, " bytes, and the limit is ", format_bytes(kLargestHeaderBytes));
    fail_not_safetensors(path, contents);
  }
  const std::string_view header = contents.substr(kLengthBytes, length);
  const size_t first = header.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos || header[first] != '{') fail_not_safetensors(path, contents);
  require(header.size() == length, path, " is truncated: it has ", contents.size(),
          " bytes, but its header alone needs ", length + kLengthBytes, "; download it again");
  return header;
}

// -1 unless the elements fill a whole, possible number of bytes.
int64_t bytes_needed(const Shape& shape, int64_t bits) {
  int64_t nonzero_bits = bits;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(nonzero_bits, std::max<int64_t>(extent, 1), &nonzero_bits)) return -1;
  }
  if (nonzero_bits >= int64_t{1} << 56) return -1;
  if (std::ranges::count(shape, 0) > 0) return 0;
  return nonzero_bits % 8 == 0 ? nonzero_bits / 8 : -1;
}

TensorEntry parse_entry(const std::string& name, const Json& json, int64_t data_start) {
  TensorEntry entry{name, json.at("dtype").string()};
  const FileType* type = find_file_type(entry.type);
  require(type != nullptr, json.where(), " has the unknown dtype '", entry.type, "'");
  for (const Json& extent : json.at("shape").array()) entry.shape.push_back(extent.integer());
  check_limits(name, entry.shape, json.where());
  const Json::Array& offsets = json.at("data_offsets").array();
  require(offsets.size() == 2, json.where(), " has ", offsets.size(), " data offsets, but needs 2");
  const int64_t begin = offsets[0].integer();
  const int64_t end = offsets[1].integer();
  require(0 <= begin && begin <= end && end < kLargestOffset, json.where(), " has the impossible offsets ", begin,
          " to ", end);
  entry.offset = data_start + begin;
  entry.bytes = bytes_needed(entry.shape, type->bits);
  require(entry.bytes >= 0, json.where(), " has the shape ", entry.shape, ", which is an impossible size for ",
          entry.type);
  require(entry.bytes == end - begin, json.where(), " is ", entry.type, " ", entry.shape, " and needs ", entry.bytes,
          " bytes, but its offsets give ", end - begin);
  entry.dtype = type->dtype;
  if (type->bits == 4) {
    require(entry.shape.back() % 2 == 0, json.where(), " is F4 ", entry.shape, ", whose rows are not whole bytes");
    entry.shape.back() /= 2;
  }
  return entry;
}

void check_ranges(const std::string& path, const std::vector<TensorEntry>& entries, int64_t file_bytes) {
  std::vector<const TensorEntry*> in_order;
  int64_t needed_bytes = 0;
  for (const TensorEntry& entry : entries) {
    in_order.push_back(&entry);
    needed_bytes = std::max(needed_bytes, entry.offset + entry.bytes);
  }
  std::ranges::stable_sort(in_order, {}, &TensorEntry::offset);
  const TensorEntry* previous = nullptr;
  for (const TensorEntry* entry : in_order) {
    require(entry->offset + entry->bytes <= file_bytes, path, " is truncated, or its offsets are wrong: it has ",
            file_bytes, " bytes, but its header needs ", needed_bytes, ", and ", entry->name,
            " is the first tensor to pass the end; download it again");
    if (entry->bytes == 0) continue;
    if (previous != nullptr && entry->offset < previous->offset + previous->bytes) {
      fail(path, " is damaged: the offsets of ", previous->name, " and ", entry->name, " overlap");
    }
    previous = entry;
  }
}

}  // namespace

TensorEntry TensorEntry::of(std::string name, DType dtype, Shape shape) {
  const FileType& type = *std::ranges::find(kFileTypes, std::optional(dtype), &FileType::dtype);
  const int64_t bytes = element_count(shape) * element_bytes(dtype);
  return {std::move(name), std::string(type.name), dtype, std::move(shape), 0, bytes};
}

SafetensorsFile::SafetensorsFile(std::string path)
    : path_(std::move(path)), mapping_(std::make_shared<MappedFile>(path_)) {
  const std::string_view text = header_text(path_, mapping_->contents());
  const Json header = Json::parse(text, path_);
  for (const auto& [name, json] : header.object()) {
    if (name != "__metadata__") {
      entries_.push_back(parse_entry(name, json, kLengthBytes + static_cast<int64_t>(text.size())));
    } else if (!json.is_null()) {
      for (const auto& [key, value] : json.object()) metadata_[key] = value.is_string() ? value.string() : value.dump();
    }
  }
  std::ranges::sort(entries_, {}, &TensorEntry::name);
  check_ranges(path_, entries_, mapping_->size());
}

int64_t SafetensorsFile::file_bytes() const { return mapping_->size(); }

const TensorEntry* SafetensorsFile::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(entries_, name, std::less<>(), &TensorEntry::name);
  return found != entries_.end() && found->name == name ? &*found : nullptr;
}

Tensor SafetensorsFile::tensor(std::string_view name) const {
  const TensorEntry* entry = find(name);
  require(entry != nullptr, path_, ": the tensor ", name, " is missing");
  if (!entry->dtype) fail(path_, ": ", name, " is ", entry->type, ", which is not supported");
  Tensor copied = Tensor::empty(entry->shape, *entry->dtype);
  FileReader(*mapping_, Pages::unmapped).read(entry->offset, entry->bytes, copied.data());
  require_unchanged();
  return copied;
}

void SafetensorsFile::require_unchanged() const { mapping_->require_unchanged(); }

Tensor SafetensorsFile::bytes(const TensorEntry& entry, int64_t begin, int64_t count) const {
  HB_ASSERT(begin >= 0 && count <= entry.bytes - begin);
  return mapping_->view(entry.offset + begin, count);
}

}  // namespace halfbyte::io
