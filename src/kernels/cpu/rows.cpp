// Operations in which every row stands alone.
#include "kernels/cpu/cpu.h"
#include "kernels/recipes.h"

namespace halfbyte::kernels::cpu {
namespace {

float find_global_scale(Context& ctx, const PrepareArgs& args, int64_t rows, const Scratch& scratch) {
  const Routines& simd = routines(ctx);
  const Scratch amax(ctx, 1);
  const int workers = ctx.threads().size();
  for (int worker = 0; worker < workers; ++worker) *amax.of(worker) = 0;
  for_row_ranges(ctx, rows, args.out.cols, [&](Range range, int worker) {
    *amax.of(worker) = grow_amax(*amax.of(worker), simd.find_amax(args, range, scratch.of(worker)));
  });
  float largest = 0;
  for (int worker = 0; worker < workers; ++worker) largest = grow_amax(largest, *amax.of(worker));
  return nvfp4_global_scale(largest);
}

Producer producer_of(RowSource::Kind kind) {
  static_assert(static_cast<int>(Producer::gated_norm) == static_cast<int>(RowSource::Kind::gated_norm));
  return static_cast<Producer>(kind);
}

RotationArgs rotation_args(const Rotations& rotations, int64_t rows) {
  if (!rotations) return {};
  return {rotations.partitions.count,      rotations.rounds(),           rows, rotations.channel_scales.data<float>(),
          rotations.pairs.data<uint8_t>(), rotations.turns.data<float>()};
}

// Tasks take whole bundles of rows, so that no lane is idle but in the last.
void prepare_rotated(Context& ctx, const PrepareArgs& args) {
  const Routines& simd = routines(ctx);
  HB_NOTE_CPU_KERNEL(ctx, "rotate_pairs");
  const int64_t rows = args.rotations.rows;
  const Scratch scratch(ctx, 2 * kMostRotatedRows * args.out.cols);
  for_row_ranges(
      ctx, ceil_div(rows, kMostRotatedRows), kMostRotatedRows * args.out.cols, [&](Range bundles, int worker) {
        simd.prepare(args, {bundles.begin * kMostRotatedRows, std::min(rows, bundles.end * kMostRotatedRows)},
                     scratch.of(worker));
      });
}

}  // namespace

void Cpu::prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const {
  const Routines& simd = routines(ctx);
  PrepareArgs args{.producer = producer_of(source.kind),
                   .x = rows_of(source.x),
                   .other = rows_of(source.other),
                   .sum = rows_of(source.sum),
                   .gain = source.gain.data<float>(),
                   .gain_cols = source.gain.size(),
                   .eps = source.eps,
                   .scale = rows_of(source.modulation.scale),
                   .shift = rows_of(source.modulation.shift),
                   .table_rows = source.modulation.table_rows.data<int32_t>(),
                   .channel_scales = form.channel_scales.data<float>(),
                   .rotations = rotation_args(form.rotations, out.rows),
                   .global_scale = form.global_scale,
                   .out = rows_of(out),
                   .source = rows_of(out.source)};
  if (form.rotations) {
    prepare_rotated(ctx, args);
    return;
  }
  const Scratch scratch(ctx, round_up(out.cols, kHadamardGroup) + kTileCols);
  if (form.recipe == Recipe::nvfp4 && form.global_scale == 0)
    args.global_scale = find_global_scale(ctx, args, out.rows, scratch);
  for_row_ranges(ctx, out.rows, out.cols,
                 [&](Range rows, int worker) { simd.prepare(args, rows, scratch.of(worker)); });
}

void Cpu::embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const {
  const Routines& simd = routines(ctx);
  QuantMatrix unrotated = table;
  unrotated.rotation_group = 0;
  const Scratch scratch(ctx, out.cols());
  for_row_ranges(ctx, out.rows(), out.cols(), [&](Range rows, int worker) {
    const Rows values{reinterpret_cast<std::byte*>(scratch.of(worker)), /*stride_bytes=*/0, DType::f32};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      unrotated.dequantize_row(ids.data<int32_t>()[row], scratch.of(worker));
      simd.convert(values, rows_of(out), out.cols(), /*silu=*/false, {row, row + 1});
    }
  });
}

void Cpu::map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const {
  const Routines& simd = routines(ctx);
  for_row_ranges(ctx, out.rows(), out.cols(), [&](Range rows, int /*worker*/) {
    simd.convert(rows_of(x), rows_of(out), out.cols(), function == Unary::silu, rows);
  });
}

void Cpu::rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const {
  const Routines& simd = routines(ctx);
  const Scratch scratch(ctx, out.cols());
  for_row_ranges(ctx, out.rows(), out.cols(), [&](Range rows, int worker) {
    simd.rotate_rows(rows_of(x), rows_of(out), out.cols(), group, rows, scratch.of(worker));
  });
}

void Cpu::add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const {
  const Routines& simd = routines(ctx);
  const ResidualArgs args{.base = rows_of(residual.base),
                          .gate = rows_of(residual.gate),
                          .table_rows = residual.table_rows.data<int32_t>(),
                          .y = rows_of(y),
                          .out = rows_of(out),
                          .cols = out.cols()};
  for_row_ranges(ctx, out.rows(), out.cols(), [&](Range rows, int /*worker*/) { simd.add_residual(args, rows); });
}

void Cpu::transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const {
  const Routines& simd = routines(ctx);
  const auto args_of = [&](const Tensor& x, const Tensor& gain) {
    return HeadArgs{.x = rows_of(x),
                    .heads = x.cols() / heads.head_dim,
                    .head_dim = heads.head_dim,
                    .gain = gain.data<float>(),
                    .eps = transform.eps,
                    .rotation = transform.rotation.data<float>(),
                    .pairs = transform.rotation.cols() / 2};
  };
  const HeadArgs q = args_of(heads.q, transform.q_gain);
  const HeadArgs k = args_of(heads.k, transform.k_gain);
  // One head, then a row's cosines and sines.
  const Scratch scratch(ctx, 2 * round_up(heads.head_dim, kTileCols));
  for_row_ranges(ctx, heads.q.rows(), heads.q.cols() + heads.k.cols(), [&](Range rows, int worker) {
    simd.transform_heads(q, rows, scratch.of(worker));
    simd.transform_heads(k, rows, scratch.of(worker));
  });
}

}  // namespace halfbyte::kernels::cpu
