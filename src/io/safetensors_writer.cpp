#include <algorithm>
#include <atomic>

#include "core/error.h"
#include "core/json.h"
#include "core/scalar.h"
#include "io/safetensors.h"
#include "io/safetensors_types.h"
#include "io/staging.h"

namespace halfbyte::io {
namespace {

// Gives each entry its offset from the start of the data, and returns all that comes before the data.
std::string lay_out(std::vector<TensorEntry>& entries, const Metadata& metadata) {
  std::ranges::sort(entries, {}, [](const TensorEntry& entry) {
    return std::pair(find_file_type(entry.type), std::string_view(entry.name));
  });
  Json::Object header;
  if (!metadata.empty()) header.emplace_back("__metadata__", Json::Object(metadata.begin(), metadata.end()));
  int64_t offset = 0;
  for (TensorEntry& entry : entries) {
    Shape shape = entry.shape;
    if (entry.type == "F4") shape.back() *= 2;
    header.emplace_back(entry.name, Json::Object{{"dtype", entry.type},
                                                 {"shape", Json::Array(shape.begin(), shape.end())},
                                                 {"data_offsets", Json::Array{offset, offset + entry.bytes}}});
    entry.offset = offset;
    offset += entry.bytes;
  }
  std::string text = Json(std::move(header)).dump();
  const int64_t length = round_up(static_cast<int64_t>(text.size()), 8);
  text.resize(static_cast<size_t>(length), ' ');
  return text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
}

}  // namespace

struct SafetensorsWriter::State {
  explicit State(const std::string& path) : staging(path, Staging::Kind::file) {}

  Staging staging;
  std::map<std::string, TensorEntry, std::less<>> entries;
  int64_t data_start = 0;
  int64_t data_bytes = 0;
  std::atomic<int64_t> written_bytes = 0;
};

SafetensorsWriter::SafetensorsWriter(const std::string& path, std::vector<TensorEntry> entries,
                                     const Metadata& metadata)
    : state_(std::make_unique<State>(path)) {
  const std::string header = lay_out(entries, metadata);
  state_->data_start = static_cast<int64_t>(header.size());
  for (const TensorEntry& entry : entries) {
    require(state_->entries.emplace(entry.name, entry).second, "cannot write ", path, ": two tensors are named ",
            entry.name);
    state_->data_bytes += entry.bytes;
  }
  state_->staging.require_room(file_bytes());
  state_->staging.resize(file_bytes());
  state_->staging.write(header, 0);
}

SafetensorsWriter::~SafetensorsWriter() = default;

int64_t SafetensorsWriter::file_bytes() const { return state_->data_start + state_->data_bytes; }

const std::string& SafetensorsWriter::hidden_path() const { return state_->staging.path(); }

void SafetensorsWriter::write(std::string_view name, const Tensor& piece, int64_t begin) {
  const auto found = state_->entries.find(name);
  HB_ASSERT(found != state_->entries.end() && begin >= 0 && piece.bytes() <= found->second.bytes - begin);
  const Tensor host = (piece.is_contiguous() ? piece : piece.clone()).to(Device::cpu());
  state_->staging.write({host.data<char>(), static_cast<size_t>(host.bytes())},
                        state_->data_start + found->second.offset + begin);
  state_->written_bytes += host.bytes();
}

void SafetensorsWriter::publish(Flush flush, Replace replace) {
  HB_ASSERT(state_->written_bytes == state_->data_bytes);
  if (flush == Flush::yes) state_->staging.flush();
  state_->staging.publish(replace);
}

void write_safetensors(const std::string& path, const std::vector<NamedTensor>& tensors, const Metadata& metadata) {
  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) entries.push_back(TensorEntry::of(name, tensor.dtype(), tensor.shape()));
  SafetensorsWriter writer(path, std::move(entries), metadata);
  for (const auto& [name, tensor] : tensors) writer.write(name, tensor);
  writer.publish();
}

}  // namespace halfbyte::io
