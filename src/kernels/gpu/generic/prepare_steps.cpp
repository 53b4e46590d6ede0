// Which kernels prepare an input, and in how many steps.
#include "kernels/gpu/generic/generic.h"

namespace halfbyte::kernels {

void Generic::prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const {
  if (!form.rotations) {
    if (!source.other) return generic::produce_rows(ctx, source, form, out);
    if (generic::try_gated_rows(ctx, source, form, out)) return;
  }
  Prepared rest = out;
  rest.source = {};
  if (source.kind != RowSource::Kind::plain) {
    const Tensor rows = out.source ? out.source : ctx.empty({out.rows, out.cols}, out.dtype);
    prepare(ctx, source, {}, {Recipe::wide, out.dtype, out.rows, out.cols, rows});
    return prepare(ctx, RowSource::plain(rows), form, rest);
  }
  if (out.recipe == Recipe::wide) return generic::turn_pairs(ctx, source.x, form.rotations, out.values);
  rest.rows *= out.partitions.count;
  rest.dtype = DType::f32;
  const Tensor rotated = ctx.empty({rest.rows, out.cols}, DType::f32);
  generic::turn_pairs(ctx, source.x, form.rotations, rotated);
  generic::produce_rows(ctx, RowSource::plain(rotated), {out.recipe}, rest);
}

}  // namespace halfbyte::kernels
