#include "interop/flat_linear.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/choice.h"
#include "core/scalar.h"
#include "core/transfer.h"
#include "io/format_version.h"
#include "kernels/shuffle_plan.h"
#include "ops/backward.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"

namespace halfbyte::interop {
namespace {

constexpr int kVersion = 1;
constexpr int64_t kAlignment = 256;
/// What every allocator that we meet gives, and every kernel is content with.
constexpr uintptr_t kLeastAlignment = 64;

Json list_of(const Shape& values) { return Json::Array(values.begin(), values.end()); }

Shape shape_of(const Json& list) {
  Shape values;
  for (const Json& value : list.array()) values.push_back(value.integer());
  return values;
}

DType parse_dtype(const Json& name) {
  using enum DType;
  return parse_choice("type", name.string(), {f32, bf16, f16, i8, u8, i32, e4m3, e5m2, e8m0});
}

Json describe_gemm(const QuantMatrix& matrix, const InputForm& form) {
  const Partitions& partitions = form.rotations.partitions;
  return Json::Object{{"format", name_of(matrix.format)},
                      {"shape", list_of({matrix.rows, matrix.cols})},
                      {"block_cols", matrix.block_cols},
                      {"rotation_group", matrix.rotation_group},
                      {"recipe", name_of(form.recipe)},
                      {"input_scale", static_cast<double>(form.global_scale)},
                      {"ends", list_of(Shape(partitions.ends.begin(), partitions.ends.begin() + partitions.count))}};
}

void read_gemm(const Json& json, QuantMatrix& matrix, InputForm& form) {
  matrix.format = parse_choice("format", json.at("format").string(),
                               {Format::nvfp4, Format::mxfp4, Format::fp8, Format::mxfp8, Format::int8, Format::int6,
                                Format::int4, Format::dense});
  const Shape shape = shape_of(json.at("shape"));
  const Shape ends = shape_of(json.at("ends"));
  require(shape.size() == 2 && !ends.empty() && ends.size() <= Partitions::kMost, json.where(), " is damaged");
  matrix.rows = shape[0];
  matrix.cols = shape[1];
  matrix.block_cols = json.at("block_cols").integer();
  matrix.rotation_group = json.at("rotation_group").integer();
  using enum Recipe;
  form.recipe =
      parse_choice("recipe", json.at("recipe").string(), {wide, int8_block, int8_hadamard, e4m3_token, nvfp4, mxfp4});
  form.global_scale = static_cast<float>(json.at("input_scale").number());
  form.rotations.partitions.count = static_cast<int>(ends.size());
  std::ranges::copy(ends, form.rotations.partitions.ends.begin());
}

Rotations inverse_of(const Rotations& rotations) {
  const Shape& scales = rotations.channel_scales.shape();
  Rotations inverse{{},
                    Tensor::from(std::vector<float>(element_count(scales), 1), scales),
                    rotations.pairs.clone(),
                    rotations.turns.clone()};
  const int64_t cols = scales[1];
  for (int p = 0; p < rotations.partitions.count; ++p) {
    for (int64_t round = 0; round < rotations.rounds(); ++round) {
      const int64_t from = (rotations.rounds() - 1 - round) * cols;
      std::copy_n(rotations.pairs.row<uint8_t>(p) + from, cols, inverse.pairs.row<uint8_t>(p) + round * cols);
      const float* turns = rotations.turns.row<float>(p) + from;
      float* back = inverse.turns.row<float>(p) + round * cols;
      for (int64_t k = 0; k < cols; ++k) back[k] = k % 2 == 0 ? turns[k] : -turns[k];
    }
  }
  return inverse;
}

/// Takes rows from the basis of partition p's stored weights to that of the layer's input.
Tensor to_input_basis(Context& ctx, const Tensor& rows, const InputForm& form, const Rotations& inverse, int p) {
  if (!form.rotations) return ops::prepare(ctx, RowSource::plain(rows), {Recipe::wide, form.channel_scales}).values;
  const auto own = [&](const Tensor& table) { return table.slice_rows(p, p + 1); };
  const InputForm back{.rotations = {{}, own(inverse.channel_scales), own(inverse.pairs), own(inverse.turns)}};
  const Tensor turned = ops::prepare(ctx, RowSource::plain(rows), back).values;
  return ops::prepare(ctx, RowSource::plain(turned), {Recipe::wide, own(form.rotations.channel_scales)}).values;
}

/// The first and the last output of partition p, the last not included.
std::pair<int64_t, int64_t> outputs_of(const QuantMatrix& w, const Rotations& rotations, int p) {
  if (!rotations) return {0, w.rows};
  return {p == 0 ? 0 : rotations.partitions.ends.at(p - 1), rotations.partitions.ends.at(p)};
}

}  // namespace

FlatLinear::Slots FlatLinear::slots_of(Part& part) {
  QuantMatrix& matrix = part.group.matrix;
  Rotations& rotations = part.group.form.rotations;
  return {{{"codes", &matrix.codes},
           {"block_scales", &matrix.block_scales},
           {"global_scales", &matrix.global_scales},
           {"e4m3_units", &matrix.e4m3_units},
           {"codebooks", &matrix.codebooks},
           {"pre_quant_scale", &part.group.form.channel_scales},
           {"channel_scales", &rotations.channel_scales},
           {"pairs", &rotations.pairs},
           {"turns", &rotations.turns},
           {"routes", &rotations.shuffles},
           {"inverse_scales", &part.inverse.channel_scales},
           {"inverse_pairs", &part.inverse.pairs},
           {"inverse_turns", &part.inverse.turns}}};
}

FlatLinear::Flat FlatLinear::flatten(Context& ctx, const nn::Linear& layer) {
  Json::Array gemms;
  std::vector<std::pair<int64_t, Tensor>> placed;
  int64_t end = 0;
  for (const nn::Linear::Group& group : layer.groups_) {
    Part part{group, {}};
    if (Rotations& rotations = part.group.form.rotations) {
      if (!rotations.shuffles) rotations.shuffles = kernels::plan_shuffles(rotations);
      part.inverse = inverse_of(rotations);
    }
    Json tensors;
    for (const auto& [name, tensor] : slots_of(part)) {
      if (!*tensor) continue;
      tensors.set(name, Json::Array{end, name_of(tensor->dtype()), list_of(tensor->shape())});
      placed.emplace_back(end, *tensor);
      end = round_up(end + tensor->bytes(), kAlignment);
    }
    gemms.push_back(describe_gemm(group.matrix, group.form));
    gemms.back().set("tensors", tensors);
  }
  const std::string layout = Json(Json::Object{{"version", kVersion}, {"bytes", end}, {"products", gemms}}).dump();
  std::string text = layout;
  const uint64_t length = text.size();
  text.append(reinterpret_cast<const char*>(&length), sizeof length);
  placed.emplace_back(end, Tensor::wrap(text.data(), {std::ssize(text)}, DType::u8, Device::cpu(), nullptr));
  Tensor bytes = ctx.empty({end + std::ssize(text)}, DType::u8);
  ctx.fill_zero(bytes);
  std::vector<Upload> copies;
  copies.reserve(placed.size());
  for (const auto& [offset, tensor] : placed)
    copies.push_back({tensor, bytes.slice_rows(offset, bytes.size()).reinterpret(tensor.dtype(), tensor.shape())});
  upload_together(ctx, copies);
  return {bytes, layout};
}

FlatLinear::FlatLinear(const std::string& layout) {
  const Json json = Json::parse(layout, "a packed layer's layout");
  io::require_known_version("a packed layer", json.at("version").integer(), kVersion);
  bytes_ = json.at("bytes").integer();
  for (const Json& gemm : json.at("products").array()) {
    Part& part = parts_.emplace_back();
    read_gemm(gemm, part.group.matrix, part.group.form);
    const auto slots = slots_of(part);
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const Json& entry = gemm.at("tensors")[slots[slot].first];
      if (entry.is_null()) continue;
      const Json::Array& fields = entry.array();
      require(fields.size() == 3, entry.where(), " is damaged");
      const Place& place = places_.emplace_back(
          Place{parts_.size() - 1, slot, fields[0].integer(), parse_dtype(fields[1]), shape_of(fields[2])});
      require(place.offset >= 0 && place.offset % kAlignment == 0 && place.offset <= bytes_ &&
                  element_count(place.shape) * element_bytes(place.dtype) <= bytes_ - place.offset,
              entry.where(), " lies outside the layer's ", bytes_, " bytes");
    }
  }
  require(!parts_.empty(), "a packed layer's layout has no GEMMs");
  shell_ = layer_of(parts_);
}

Json FlatLinear::describe() const {
  std::set<std::string_view> formats;
  std::set<std::string_view> recipes;
  for (const Part& part : parts_) {
    formats.insert(name_of(part.group.matrix.format));
    recipes.insert(name_of(part.group.form.recipe));
  }
  return Json::Object{{"formats", Json::Array(formats.begin(), formats.end())},
                      {"recipes", Json::Array(recipes.begin(), recipes.end())}};
}

nn::Linear FlatLinear::layer_of(std::vector<Part> parts) {
  nn::Linear layer;
  for (Part& part : parts) {
    layer.outputs_ += part.group.matrix.rows;
    layer.groups_.push_back(std::move(part.group));
  }
  return layer;
}

std::vector<FlatLinear::Part> FlatLinear::parts_in(const Tensor& bytes) const {
  require(bytes.dtype() == DType::u8 && bytes.rank() == 1 && bytes.size() > bytes_, "the packed weight is ",
          name_of(bytes.dtype()), " ", bytes.shape(), ", but its layout needs more than ", bytes_, " bytes of u8");
  require(reinterpret_cast<uintptr_t>(bytes.data()) % kLeastAlignment == 0,
          "the packed weight does not start on a multiple of ", kLeastAlignment, " bytes; clone it");
  std::vector<Part> parts = parts_;
  for (const Place& place : places_) {
    *slots_of(parts[place.part]).at(place.slot).second =
        bytes.slice_rows(place.offset, bytes_).reinterpret(place.dtype, place.shape);
  }
  return parts;
}

nn::Linear FlatLinear::view(const Tensor& bytes, const Tensor& bias) const {
  nn::Linear layer = layer_of(parts_in(bytes));
  if (!bias) return layer;
  require(bias.shape() == Shape{outputs()}, "the bias is ", bias.shape(), ", but there are ", outputs(), " outputs");
  int64_t begin = 0;
  for (nn::Linear::Group& group : layer.groups_) {
    group.bias = bias.slice_rows(begin, begin + group.matrix.rows);
    begin += group.matrix.rows;
  }
  return layer;
}

Prepared FlatLinear::prepare(Context& ctx, const Tensor& bytes, const RowSource& x) const {
  require(x.cols() == inputs(), "the rows have ", x.cols(), " columns, but the layer has ", inputs(), " inputs");
  const nn::Linear layer = view(bytes);
  return layer.is_one_gemm() ? layer.begin_gemm(ctx, x).x : ops::prepare(ctx, x);
}

Prepared FlatLinear::prepared_shape(Context& host, DType dtype) const {
  const RowSource none = RowSource::plain(host.empty({0, inputs()}, dtype));
  if (!shell_.is_one_gemm()) return ops::prepare(host, none);
  const InputForm& form = parts_[0].group.form;
  Prepared shape = ops::prepare(host, none, {form.recipe});
  shape.partitions = form.rotations.partitions;
  return shape;
}

Tensor FlatLinear::multiply(Context& ctx, const Tensor& bytes, const Tensor& bias, Prepared x) const {
  const nn::Linear layer = view(bytes, bias);
  if (!layer.is_one_gemm()) return layer(ctx, RowSource::plain(x.values));
  const nn::Linear::Group& group = layer.groups_[0];
  x.recipe = group.form.recipe;
  x.partitions = group.form.rotations.partitions;
  x.rows = x.values.rows() / x.partitions.count;
  x.cols = inputs();
  // A framework holds 8-bit floats as bytes.
  const auto retype = [](Tensor& bytes, DType dtype) { bytes = bytes.reinterpret(dtype, bytes.shape()); };
  if (x.recipe == Recipe::e4m3_token) retype(x.values, DType::e4m3);
  if (x.recipe == Recipe::nvfp4) retype(x.block_scales, DType::e4m3);
  if (x.recipe == Recipe::mxfp4) retype(x.block_scales, DType::e8m0);
  x.interleaved = ops::plan_linear(ctx, x, group.matrix).interleaved;
  return ops::linear(ctx, x, group.matrix, {group.bias});
}

Tensor FlatLinear::backward(Context& ctx, const Tensor& bytes, const Tensor& dy) const {
  require(dy.cols() == outputs(), "the gradient is ", dy.shape(), ", but the layer has ", outputs(), " outputs");
  Tensor dx;
  const auto add = [&](const Tensor& share) { dx = dx ? ops::add_residual(ctx, {dx}, share, dx) : share; };
  int64_t begin = 0;
  for (const Part& part : parts_in(bytes)) {
    const Tensor own = dy.slice_cols(begin, begin + part.group.matrix.rows);
    begin += own.cols();
    const Rotations& rotations = part.group.form.rotations;
    if (!rotations) add(layer_of({part}).backward(ctx, own));
    for (int p = 0; rotations && p < rotations.partitions.count; ++p) {
      const auto [first, end] = outputs_of(part.group.matrix, rotations, p);
      const Tensor rotated =
          ops::linear_backward(ctx, own.slice_cols(first, end), part.group.matrix.slice_rows(first, end));
      add(to_input_basis(ctx, rotated, part.group.form, part.inverse, p));
    }
  }
  return dx;
}

Tensor FlatLinear::embed(Context& ctx, const Tensor& bytes, const Tensor& ids) const {
  const std::vector<Part> parts = parts_in(bytes);
  const nn::Linear::Group& group = parts[0].group;
  require(parts.size() == 1 && !group.form.rotations && !group.form.channel_scales,
          "an embedding can have no rotation and no pre_quant_scale, which only a linear layer can take");
  return ops::embed(ctx, ids, group.matrix);
}

Tensor FlatLinear::dense(Context& host, const Tensor& bytes) const {
  std::vector<Tensor> rows;
  for (const auto& [group, inverse] : parts_in(bytes)) {
    for (int p = 0; p < group.form.rotations.partitions.count; ++p) {
      const auto [first, end] = outputs_of(group.matrix, group.form.rotations, p);
      const Tensor stored = group.matrix.slice_rows(first, end).dequantize(host.threads());
      rows.push_back(to_input_basis(host, stored, group.form, inverse, p));
    }
  }
  return join_rows(rows);
}

}  // namespace halfbyte::interop
