#include "io/trace_source.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "io/format_version.h"
#include "io/tensor_files.h"

namespace halfbyte::io {
namespace {

constexpr int64_t kTraceVersion = 1;

/// Puts first the stages that the metadata's order lists, and returns their number.
int64_t sort_stages(std::vector<TraceStage>& stages, const std::string& path, const Metadata& metadata) {
  std::map<std::string, size_t> listed;
  if (const auto order = metadata.find("order"); order != metadata.end()) {
    const Json names = Json::parse(order->second, path + ": the metadata's order");
    for (const Json& name : names.array()) listed.try_emplace(name.string(), listed.size());
  }
  const auto place = [&](const TraceStage& stage) {
    const auto found = listed.find(stage.name);
    return found == listed.end() ? listed.size() : found->second;
  };
  std::ranges::sort(stages, {}, [&](const TraceStage& stage) { return std::pair(place(stage), stage.name); });
  return std::ranges::count_if(stages, [&](const TraceStage& stage) { return listed.contains(stage.name); });
}

}  // namespace

void write_trace(const std::string& path, const std::vector<NamedTensor>& stages, const std::string& run) {
  // A safetensors header does not keep the order of execution, which a comparison of two traces needs.
  Json::Array order;
  for (const NamedTensor& stage : stages) order.emplace_back(stage.name);
  write_safetensors(path, stages, with_format_version({{"order", Json(order).dump()}, {"run", run}}, kTraceVersion));
}

int64_t TraceStage::rows() const {
  return shape.size() < 2 ? element_count(shape) : element_count({shape.begin(), shape.end() - 1});
}

TraceSource::TraceSource(std::string path, Metadata metadata, std::vector<TraceStage> stages)
    : path_(std::move(path)), metadata_(std::move(metadata)), stages_(std::move(stages)) {
  require_known_version(path_, metadata_, kTraceVersion);
  ordered_stages_ = sort_stages(stages_, path_, metadata_);
  for (const TraceStage& stage : stages_) {
    const auto [earlier, is_new] = index_.try_emplace(stage.name, index_.size());
    require(is_new, path_, " holds the stage ", stage.name, " twice: ", stages_[earlier->second].where, " and ",
            stage.where);
  }
}

Json TraceSource::run() const {
  const auto found = metadata_.find("run");
  return found == metadata_.end() ? Json() : Json::parse(found->second, path_ + ": the metadata's run");
}

const TraceStage* TraceSource::find(std::string_view name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? nullptr : &stages_[found->second];
}

const TraceStage& TraceSource::stage(std::string_view name) const {
  const TraceStage* found = find(name);
  if (found == nullptr) fail(path_, " has no stage ", name);
  return *found;
}

Tensor TraceSource::stored_rows(std::string_view name, int64_t begin, int64_t end) const {
  const TraceStage& wanted = stage(name);
  require(0 <= begin && begin <= end && end <= wanted.rows(), wanted.where, " is ", wanted.shape, " and has no rows ",
          begin, " to ", end);
  Tensor stored = Tensor::empty({end - begin, wanted.cols()}, wanted.dtype);
  if (stored.size() > 0) read(wanted, begin, end, stored);
  return stored;
}

Tensor TraceSource::rows(std::string_view name, int64_t begin, int64_t end) const {
  Tensor stored = stored_rows(name, begin, end);
  if (stored.dtype() == DType::f32) return stored;
  Tensor values = Tensor::empty(stored.shape(), DType::f32);
  decode_floats(stored.data(), stored.dtype(), stored.size(), values.data<float>());
  return values;
}

Tensor TraceSource::tensor(std::string_view name) const {
  const TraceStage& wanted = stage(name);
  return stored_rows(name, 0, wanted.rows()).reshape(wanted.shape);
}

}  // namespace halfbyte::io
