#include "models/h3_vae/reading.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/transfer.h"
#include "io/layer_reader.h"
#include "io/mapped_file.h"
#include "io/tensor_files.h"
#include "models/settings.h"
#include "nn/convolution.h"
#include "ops/vae.h"

namespace halfbyte::models::h3_vae {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 16;

}  // namespace

Settings::Settings(const io::Checkpoint& checkpoint, const std::string& header_key) : checkpoint_(checkpoint) {
  if (const auto found = checkpoint.metadata().find(header_key); found != checkpoint.metadata().end())
    add(Json::parse(found->second, cat(checkpoint.path(), ": ", header_key)));
  add(checkpoint.config());
}

void Settings::add(Json document) { documents_.push_back(std::move(document)); }

Json Settings::file(std::string_view path) const {
  const std::string whole = cat(checkpoint_.folder(), "/", path);
  return io::path_exists(whole) ? Json::read_file(whole) : Json();
}

const Json& Settings::find(Keys keys) const {
  static const Json kNull;
  for (const Json& document : documents_) {
    for (const std::string_view key : keys) {
      if (!document[key].is_null()) return document[key];
    }
  }
  return kNull;
}

void Settings::read(Keys keys, int64_t& value) const {
  if (const Json& found = find(keys); !found.is_null()) value = size_setting(found, kLargestSize);
}

void Settings::read(Keys keys, float& value) const {
  const Json& found = find(keys);
  value = static_cast<float>(found.number_or(value));
  require(value > 0 && std::isfinite(value), found.where(), " is ", value, ", but should be positive");
}

void Settings::read(Keys keys, std::vector<int64_t>& values) const {
  if (const Json& found = find(keys); !found.is_null()) values = sizes(found);
}

std::vector<int64_t> Settings::sizes(const Json& list) {
  std::vector<int64_t> values;
  for (const Json& item : list.array()) values.push_back(size_setting(item, kLargestSize));
  require(!values.empty(), list.where(), " is empty");
  return values;
}

void Settings::measure(const std::string& name, size_t axis, int64_t& value) const {
  const std::string layer = name.substr(0, name.rfind('.'));
  Shape shape;
  if (name.ends_with(".weight") && checkpoint_.has_layer(layer)) {
    shape = {checkpoint_.info(layer).rows, checkpoint_.info(layer).cols};
  } else if (checkpoint_.has(name) || checkpoint_.has(name + "_v")) {
    shape = checkpoint_.shape(checkpoint_.has(name) ? name : name + "_v");
  }
  if (axis < shape.size() && shape[axis] > 0) value = shape[axis];
}

std::vector<float> Settings::statistic(std::string_view name, int64_t channels) const {
  const Json& list = find({name});
  if (list.is_null()) {
    require(checkpoint_.has(name), checkpoint_.path(), " has no ", name,
            ", neither as a tensor nor in its header or a config.json beside it. Latents cannot be scaled without it: "
            "download the VAE's config.json too");
    return checkpoint_.floats(name, {channels}).floats();
  }
  std::vector<float> values;
  for (const Json& item : list.array()) values.push_back(static_cast<float>(item.number()));
  require(std::ssize(values) == channels, list.where(), " has ", values.size(), " values, but the latents have ",
          channels, " channels");
  return values;
}

void Settings::read_statistics(int64_t channels, std::vector<float>& mean, std::vector<float>& deviation) const {
  mean = statistic("latents_mean", channels);
  deviation = statistic("latents_std", channels);
  require(std::ranges::min(deviation) > 0, checkpoint_.path(), ": latents_std holds ", std::ranges::min(deviation),
          ", but a deviation must be positive");
}

Tensor read_vector(const io::Checkpoint& checkpoint, const std::string& name) {
  const Tensor values = checkpoint.floats(name, checkpoint.shape(name));
  return values.reshape({values.size()});
}

Tensor read_kernel(const io::Checkpoint& checkpoint, const std::string& layer, ThreadPool& threads) {
  const std::string name = layer + ".weight";
  if (checkpoint.has(name)) return checkpoint.tensor(name);
  Tensor kernel = checkpoint.floats(name + "_v", checkpoint.shape(name + "_v"));
  nn::set_row_lengths(kernel, read_vector(checkpoint, name + "_g"), threads);
  return kernel;
}

LinearWeights read_convolution(const io::Checkpoint& checkpoint, const std::string& layer, ThreadPool& threads) {
  const Tensor matrix = nn::kernel_matrix(read_kernel(checkpoint, layer, threads), threads);
  require(io::first_not_finite(matrix.data(), DType::f32, matrix.size()) < 0, checkpoint.path(), ": the weights of ",
          layer, " hold NaN or infinity");
  const std::string bias = layer + ".bias";
  return {QuantMatrix::dense(matrix), checkpoint.has(bias) ? read_vector(checkpoint, bias) : Tensor()};
}

QuantMatrix empty_dense(Context& ctx, int64_t rows, int64_t cols, DType dtype) {
  return QuantMatrix::eight_bit(Format::dense, Tensor::empty({rows, cols}, dtype, ctx.device()),
                                Tensor::from(std::vector<float>(static_cast<size_t>(rows), 1)));
}

Tensor keep_on_device(Context& ctx, const Tensor& tensor) {
  if (tensor.device() == ctx.device()) return tensor;
  Tensor kept = Tensor::empty(tensor.shape(), tensor.dtype(), ctx.device());
  upload_together(ctx, {io::upload_of(tensor, kept)});
  return kept;
}

nn::Linear keep_on_device(Context& ctx, const std::vector<LinearWeights>& parts) {
  nn::Linear layer(ctx, parts);
  for (Tensor* tensor : layer.tensors()) *tensor = keep_on_device(ctx, *tensor);
  return layer;
}

// A stored kernel has its taps last. The device reorders them, one tap at a time.
nn::Linear load_convolution(Context& ctx, const io::Checkpoint& checkpoint, const std::string& layer, int64_t taps,
                            int64_t inputs, DType dtype) {
  const std::string name = layer + ".weight";
  const io::TensorEntry& entry = checkpoint.entry(name);
  const int64_t outputs = entry.shape.at(0), stored_inputs = entry.shape.at(1);
  const int64_t stored_taps = element_count(entry.shape) / (outputs * stored_inputs);
  const Tensor stored = ctx.empty({entry.bytes}, DType::u8), tap = ctx.empty({outputs * stored_inputs, 1}, dtype);
  upload_together(ctx, {io::upload_of(checkpoint.files().bytes(name, 0, entry.bytes), stored)});
  const Tensor kernel = stored.reinterpret(entry.dtype.value_or(DType::u8), {tap.rows(), stored_taps});
  const QuantMatrix matrix = empty_dense(ctx, outputs, taps * inputs, dtype);
  if (inputs > stored_inputs) ctx.fill_zero(matrix.codes);
  for (int64_t index = 0; index < taps; ++index) {
    const int64_t source = stored_taps - taps + index;
    ops::convert(ctx, kernel.slice_cols(source, source + 1), tap);
    ctx.copy(tap.reshape({outputs, stored_inputs}),
             matrix.codes.slice_cols(index * inputs, index * inputs + stored_inputs));
  }
  // Reading the bias also shows that the file has not changed meanwhile.
  return keep_on_device(ctx, {{matrix, read_vector(checkpoint, layer + ".bias")}});
}

Tensor finite_input(const Tensor& values, std::string_view what) {
  const DType dtype = values.dtype();
  require(dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f64, what,
          " must be floating-point, not ", name_of(dtype));
  Tensor floats = values.to(Device::cpu()).to(DType::f32);
  if (!floats.is_contiguous()) floats = floats.clone();
  const int64_t bad = io::first_not_finite(floats.data(), DType::f32, floats.size());
  require(bad < 0, "element ", bad, " of ", what, " is NaN or infinite");
  return floats;
}

}  // namespace halfbyte::models::h3_vae
