#include "nn/direct_upload.h"

#include <algorithm>
#include <atomic>

#include "core/error.h"
#include "core/transfer.h"
#include "io/layer_reader.h"
#include "io/mapped_file.h"
#include "nn/stored_fp4.h"
#include "ops/prepare.h"
#include "ops/repack.h"

namespace halfbyte::nn {
namespace {

bool can_share_a_gemm(const Context& ctx, const io::StoredLayer& a, const io::StoredLayer& b) {
  const bool reads_input_scales = ctx.options().precision == Precision::w4a4;
  return a.info.format == b.info.format && a.code_dtype == b.code_dtype && a.block_cols == b.block_cols &&
         a.info.rotation_group == b.info.rotation_group && a.info.full_precision == b.info.full_precision &&
         !a.info.has_pre_quant_scale && !b.info.has_pre_quant_scale && !reads_input_scales;
}

/// Of a whole stored tensor, to the arena.
Upload upload_of(Context& ctx, const io::Checkpoint& checkpoint, const std::string& name) {
  const Tensor bytes = checkpoint.files().bytes(name, 0, checkpoint.entry(name).bytes);
  io::prefetch(bytes);
  return io::upload_of(bytes, ctx.empty(bytes.shape(), DType::u8));
}

std::optional<LinearWeights> read_fp4(Context& ctx, const io::Checkpoint& checkpoint,
                                      const std::vector<StoredPart>& parts, int64_t rows, Storage storage) {
  const auto empty = [&](const Shape& shape, DType dtype) { return allocate_weight(ctx, shape, dtype, storage); };
  LinearWeights joined{empty_fp4(checkpoint.stored(parts[0].name), rows, empty)};
  std::atomic<bool> has_nan = false;
  std::vector<Upload> uploads;
  std::vector<ops::StoredFp4> stored;
  std::vector<Tensor> row_scales;
  for (const StoredPart& part : parts) {
    const io::StoredLayer& layer = checkpoint.stored(part.name);
    const io::LayerReader reader(checkpoint.files(), layer, 0, ctx.threads());
    if (has_zero_global_scale(reader)) return std::nullopt;
    const Upload codes = upload_of(ctx, checkpoint, layer.codes);
    Upload scales = upload_of(ctx, checkpoint, layer.block_scales);
    scales.read = [&, read = scales.read](int64_t offset, int64_t bytes, std::byte* room) {
      read(offset, bytes, room);
      if (has_nan_scale(joined.matrix.format, room, bytes)) has_nan = true;
    };
    uploads.insert(uploads.end(), {codes, scales});
    stored.push_back({codes.target, scales.target, layer.high_nibble_first, layer.swizzled});
    row_scales.push_back(reader.row_scales(0, part.rows));
    joined.pre_quant_scale = reader.pre_quant_scale();
    joined.input_scale = reader.input_scale();
    joined.full_precision = layer.info.full_precision;
  }
  upload_together(ctx, uploads);
  if (has_nan) return std::nullopt;
  int64_t begin = 0;
  for (size_t index = 0; index < parts.size(); begin += parts[index++].rows) {
    checkpoint.require_unchanged(parts[index].name);
    ops::repack(ctx, stored[index], joined.matrix.slice_rows(begin, begin + parts[index].rows));
  }
  upload(ctx, join_rows(row_scales), joined.matrix.global_scales);  // last, as `repack` asks
  return joined;
}

std::vector<LinearWeights> read_to_host(Context& ctx, const io::Checkpoint& checkpoint,
                                        const std::vector<StoredPart>& parts, int64_t cols, bool borrowed = false) {
  std::vector<LinearWeights> layers;
  layers.reserve(parts.size());
  for (const StoredPart& part : parts)
    layers.push_back(
        checkpoint.linear(part.name, ctx.threads(), {.rows = part.rows, .cols = cols, .borrowed = borrowed}));
  return layers;
}

/// Layers of one format, as views of the file or on the device. FP4 ones have whole tiles.
LinearWeights join_on_device(Context& ctx, std::vector<LinearWeights> layers, Storage storage) {
  LinearWeights joined = layers[0];
  joined.matrix.rows = 0;
  for (const LinearWeights& layer : layers) joined.matrix.rows += layer.matrix.rows;
  const std::vector<Tensor*> targets = joined.matrix.tensors();
  std::vector<Upload> uploads;
  for (size_t index = 0; index < targets.size(); ++index) {
    Shape shape = targets[index]->shape();
    shape[0] = 0;
    for (LinearWeights& layer : layers) shape[0] += layer.matrix.tensors().at(index)->rows();
    *targets[index] = allocate_weight(ctx, shape, targets[index]->dtype(), storage);
    int64_t begin = 0;
    for (LinearWeights& layer : layers) {
      const Tensor& part = *layer.matrix.tensors().at(index);
      uploads.push_back(io::upload_of(part, targets[index]->slice_rows(begin, begin + part.rows())));
      begin += part.rows();
    }
  }
  upload_together(ctx, uploads);
  return joined;
}

}  // namespace

Tensor allocate_weight(Context& ctx, const Shape& shape, DType dtype, Storage storage) {
  return storage == Storage::arena ? ctx.empty(shape, dtype) : Tensor::empty(shape, dtype, ctx.device());
}

std::optional<LinearWeights> read_to_device(Context& ctx, const io::Checkpoint& checkpoint,
                                            const std::vector<StoredPart>& parts, int64_t cols, Storage storage) {
  const io::StoredLayer& first = checkpoint.stored(parts.at(0).name);
  int64_t rows = 0;
  for (const StoredPart& part : parts) {
    const io::StoredLayer& layer = checkpoint.stored(part.name);
    if (layer.info.experts > 0 || !is_plain_matrix(layer, part.rows, cols) ||
        (rows > 0 && !can_share_a_gemm(ctx, first, layer)))
      return std::nullopt;
    rows += part.rows;
  }
  if (is_fp4(first.info.format)) return read_fp4(ctx, checkpoint, parts, rows, storage);
  std::vector<LinearWeights> layers = read_to_host(ctx, checkpoint, parts, cols, true);
  const auto joins = [&](const LinearWeights& layer) { return can_join(layers[0].matrix, layer.matrix); };
  if (!std::ranges::all_of(layers, joins)) return std::nullopt;
  LinearWeights joined = join_on_device(ctx, std::move(layers), storage);
  for (const StoredPart& part : parts) checkpoint.require_unchanged(part.name);
  return joined;
}

std::optional<LinearWeights> reorder_on_device(Context& ctx, const LinearWeights& layer,
                                               const std::vector<RowRun>& runs) {
  HB_ASSERT(!layer.bias);
  std::vector<LinearWeights> parts;
  for (const RowRun& run : runs) {
    if (run.begin % kTileRows != 0 || run.end % kTileRows != 0) return std::nullopt;
    parts.emplace_back(layer).matrix = layer.matrix.slice_rows(run.begin, run.end);
  }
  return runs.empty() ? layer : join_on_device(ctx, std::move(parts), Storage::arena);
}

QuantMatrix read_matrix(Context& ctx, const io::Checkpoint& checkpoint, const StoredPart& part, int64_t cols) {
  const auto direct = ctx.device().is_gpu() ? read_to_device(ctx, checkpoint, {part}, cols) : std::nullopt;
  return direct ? direct->matrix : read_to_host(ctx, checkpoint, {part}, cols)[0].matrix;
}

LinearWeights read_for_upload(Context& ctx, const io::Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.linear(name, ctx.threads(), {.borrowed = ctx.device().is_gpu()});
}

Tensor upload_codes(Context& ctx, const Tensor& codes) {
  if (codes.device() == ctx.device()) return codes;
  Tensor uploaded = ctx.empty(codes.shape(), codes.dtype());
  upload_together(ctx, {io::upload_of(codes, uploaded)});
  return uploaded;
}

QuantMatrix quantize_on_device(Context& ctx, const QuantMatrix& matrix, Storage storage) {
  constexpr int64_t kBandValues = int64_t{1} << 24;
  HB_ASSERT(has_whole_tiles(matrix.rows, matrix.cols));
  const bool is_usable = matrix.format == Format::dense && matrix.codes.dtype() != DType::f16;
  const Tensor values = is_usable ? matrix.codes : matrix.to(Device::cpu()).dequantize(ctx.threads());
  const auto empty = [&](const Shape& shape, DType dtype) { return allocate_weight(ctx, shape, dtype, storage); };
  QuantMatrix packed = empty_fp4(Format::nvfp4, matrix.rows, matrix.cols, empty);
  const int64_t band = round_up(ceil_div(kBandValues, matrix.cols), kTileRows);
  for (int64_t begin = 0; begin < matrix.rows; begin += band) {
    const int64_t end = std::min(begin + band, matrix.rows);
    const Prepared rounded =
        ops::prepare(ctx, RowSource::plain(upload(ctx, values.slice_rows(begin, end))), {Recipe::nvfp4});
    const QuantMatrix target = packed.slice_rows(begin, end);
    ops::repack(ctx, {rounded.values, rounded.block_scales.reinterpret(DType::u8, rounded.block_scales.shape())},
                target);
    ctx.copy(rounded.row_scales, target.global_scales);  // last, as `repack` asks
  }
  return packed;
}

}  // namespace halfbyte::nn
