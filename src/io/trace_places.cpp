// The kinds of trace. Each comes down to strided elements in a mapped file, or to a tensor.
#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/json.h"
#include "io/limits.h"
#include "io/mapped_file.h"
#include "io/trace_source.h"

namespace halfbyte::io {
namespace {

// The most of a file that one read keeps in memory.
constexpr int64_t kWindowBytes = int64_t{32} << 20;
constexpr int64_t kLargestStageBytes = int64_t{1} << 56;

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

void check_shape(const TraceStage& stage) {
  check_limits(stage.name, stage.shape, stage.where);
  int64_t bytes = element_bytes(stage.dtype);
  for (const int64_t extent : stage.shape) {
    require(extent >= 0 && !__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes) &&
                bytes < kLargestStageBytes,
            stage.where, " has the impossible shape ", stage.shape);
  }
}

void check_bounds(const StagePlace& place, int64_t file_bytes) {
  const TraceStage& stage = place.stage;
  check_shape(stage);
  require(
      place.storage_offset >= 0 && place.storage_bytes >= 0 && place.storage_bytes <= file_bytes - place.storage_offset,
      place.file, " is truncated: it has ", file_bytes, " bytes, but ", stage.name, " needs ", place.storage_bytes,
      " from byte ", place.storage_offset);
  require(place.strides.size() == stage.shape.size(), stage.where, " is damaged: it has the shape ", stage.shape,
          " but the strides ", place.strides);
  if (element_count(stage.shape) == 0) return;
  int64_t last = place.first_element;
  bool is_possible = last >= 0;
  for (size_t axis = 0; axis < stage.shape.size(); ++axis) {
    int64_t reach = 0;
    is_possible = is_possible && place.strides[axis] >= 0 &&
                  !__builtin_mul_overflow(stage.shape[axis] - 1, place.strides[axis], &reach) &&
                  !__builtin_add_overflow(last, reach, &last);
  }
  const int64_t stored = place.storage_bytes / element_bytes(stage.dtype);
  require(is_possible && last < stored, stage.where, " is damaged: the shape ", stage.shape, " with the strides ",
          place.strides, " from element ", place.first_element, " reaches outside its storage of ", stored,
          " elements");
  require(element_count(stage.shape) <= std::max(stored, kMostUnstoredElements), stage.where, " repeats its ", stored,
          " stored elements to the shape ", stage.shape, ", and the limit for such a view is ", kMostUnstoredElements);
}

int64_t first_element_of_row(const StagePlace& place, int64_t row) {
  const Shape& shape = place.stage.shape;
  int64_t element = place.first_element;
  for (size_t axis = shape.size() < 2 ? shape.size() : shape.size() - 1; axis-- > 0; row /= shape[axis]) {
    element += row % shape[axis] * place.strides[axis];
  }
  return element;
}

template <int64_t kBytes>
void gather(const std::byte* source, int64_t stride, int64_t count, std::byte* target) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * kBytes, source + i * stride * kBytes, kBytes);
}

void gather(const std::byte* source, int64_t stride, int64_t count, int64_t width, std::byte* target) {
  if (stride == 1) {
    std::memcpy(target, source, static_cast<size_t>(count * width));
    return;
  }
  const auto copy = width == 1 ? gather<1> : width == 2 ? gather<2> : width == 4 ? gather<4> : gather<8>;
  copy(source, stride, count, target);
}

/// A view that moves through a storage, and so drops the pages behind it.
class Window {
 public:
  Window(const MappedFile& file, const StagePlace& place) : file_(file), place_(place) {}

  /// Bytes `begin` to `end` of the storage.
  const std::byte* at(int64_t begin, int64_t end) {
    if (!view_ || begin < begin_ || end > begin_ + view_.size()) {
      begin_ = begin;
      const int64_t count = std::min(std::max(end - begin, kWindowBytes), place_.storage_bytes - begin);
      view_ = file_.view(place_.storage_offset + begin, count);
    }
    return view_.data<std::byte>() + (begin - begin_);
  }

 private:
  const MappedFile& file_;
  const StagePlace& place_;
  Tensor view_;
  int64_t begin_ = 0;
};

// A row of a transposed matrix spans its whole storage, so columns go in bands that span half a window.
void read_strided(const MappedFile& file, const StagePlace& place, int64_t begin, const Tensor& target) {
  const int64_t width = element_bytes(target.dtype());
  const int64_t stride = target.cols() == 1 ? 1 : place.strides.back();
  const int64_t band = std::max<int64_t>(1, kWindowBytes / 2 / width / std::max<int64_t>(stride, 1));
  Window window(file, place);
  for (int64_t col = 0; col < target.cols(); col += band) {
    const int64_t count = std::min(band, target.cols() - col);
    for (int64_t row = 0; row < target.rows(); ++row) {
      const int64_t first = first_element_of_row(place, begin + row) + col * stride;
      const std::byte* source = window.at(first * width, (first + (count - 1) * stride + 1) * width);
      gather(source, stride, count, width, target.row<std::byte>(row) + col * width);
    }
  }
}

void reverse_bytes(const Tensor& tensor) {
  const int64_t width = element_bytes(tensor.dtype());
  auto* bytes = tensor.data<std::byte>();
  for (int64_t i = 0; i < tensor.size(); ++i) std::reverse(bytes + i * width, bytes + (i + 1) * width);
}

std::vector<TraceStage> stages_of(const std::vector<StagePlace>& places) {
  std::vector<TraceStage> stages;
  stages.reserve(places.size());
  for (const StagePlace& place : places) stages.push_back(place.stage);
  return stages;
}

class PlacedTrace final : public TraceSource {
 public:
  PlacedTrace(std::string path, const std::vector<StagePlace>& places, Metadata metadata)
      : TraceSource(std::move(path), std::move(metadata), stages_of(places)) {
    for (const StagePlace& place : places) {
      places_[place.stage.name] = place;
      if (place.file.empty()) continue;
      std::shared_ptr<MappedFile>& file = files_[place.file];
      if (!file) file = std::make_shared<MappedFile>(place.file);
      check_bounds(place, file->size());
    }
  }

 private:
  void read(const TraceStage& stage, int64_t begin, int64_t end, const Tensor& target) const override {
    const StagePlace& place = places_.at(stage.name);
    if (place.file.empty()) {
      const Shape matrix{stage.rows(), stage.cols()};
      copy((place.values.shape() == matrix ? place.values : place.values.reshape(matrix)).slice_rows(begin, end),
           target);
      return;
    }
    read_strided(*files_.at(place.file), place, begin, target);
    if (place.big_endian) reverse_bytes(target);
  }

  std::map<std::string, StagePlace> places_;
  std::map<std::string, std::shared_ptr<MappedFile>> files_;
};

}  // namespace

std::shared_ptr<TraceSource> open_placed_trace(std::string path, const std::vector<StagePlace>& places,
                                               Metadata metadata) {
  return std::make_shared<PlacedTrace>(std::move(path), places, std::move(metadata));
}

std::shared_ptr<TraceSource> open_safetensors_trace(const std::string& path) {
  const SafetensorsFile file(path);
  std::vector<StagePlace> places;
  for (const TensorEntry& entry : file.entries()) {
    const std::string where = cat(path, ": ", entry.name);
    if (!entry.dtype) fail(where, " is ", entry.type, ", which is not supported");
    places.push_back({.stage = {entry.name, *entry.dtype, entry.shape, where},
                      .file = path,
                      .storage_offset = entry.offset,
                      .storage_bytes = entry.bytes,
                      .strides = row_major_strides(entry.shape)});
  }
  return open_placed_trace(path, places, file.metadata());
}

std::shared_ptr<TraceSource> trace_in_memory(std::string label, std::vector<NamedTensor> tensors, Metadata metadata) {
  std::vector<StagePlace> places;
  Json::Array order;
  for (NamedTensor& named : tensors) {
    const TraceStage stage{named.name, named.tensor.dtype(), named.tensor.shape(), cat(label, ": ", named.name)};
    places.push_back({.stage = stage, .values = std::move(named.tensor)});
    order.emplace_back(named.name);
  }
  metadata["order"] = Json(order).dump();
  return open_placed_trace(std::move(label), places, std::move(metadata));
}

}  // namespace halfbyte::io
