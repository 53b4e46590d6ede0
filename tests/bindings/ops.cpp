// The module that tests and benchmarks import, and single operations on the caller's tensors. Work is ordered with
// CUDA's default stream.
#include <nanobind/stl/function.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/choice.h"
#include "kernels/block_scaled.h"
#include "ops/attention.h"
#include "ops/backward.h"
#include "ops/linear.h"
#include "ops/prepare.h"

namespace halfbyte::python {
namespace {

void open_context(Context* self, const std::string& device, const std::string& kernels) {
  new (self) Context({.device = parse_device(device), .kernels = parse_kernel_set(kernels)});
}

QuantMatrix pack(Context& ctx, const std::string& format, const Tensor& codes, const Tensor& block_scales,
                 float global_scale) {
  const Format parsed = parse_choice("format", format, {Format::nvfp4, Format::mxfp4});
  return QuantMatrix::pack({parsed, codes, block_scales, Tensor::from(std::vector<float>(codes.rows(), global_scale))},
                           ctx.threads());
}

QuantMatrix pack_fp8(Context& /*ctx*/, const Tensor& bytes, const Tensor& row_scales) {
  return QuantMatrix::eight_bit(Format::fp8, bytes.clone().reinterpret(DType::e4m3, bytes.shape()), row_scales.clone());
}

void linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const std::string& recipe, const Tensor& out) {
  const InputForm form{.recipe = recipe == name_of(Recipe::wide) ? Recipe::wide : parse_eight_bit_recipe(recipe),
                       .any_order = true};
  ops::linear(ctx, ops::prepare(ctx, RowSource::plain(x), form), w, {}, out);
}

std::function<void()> record_linears(Context& ctx, const std::vector<QuantMatrix>& weights, const std::string& recipe,
                                     const Tensor& x, const Tensor& out) {
  return ctx.record([=, &ctx] {
    for (const QuantMatrix& w : weights) linear(ctx, x, w, recipe, out);
  });
}

/// What Blackwell's FP4 GEMM would be handed: the codes and scales of w, those of x, and alpha.
std::vector<Tensor> block_scaled_operands(Context& ctx, const Tensor& x, float input_scale, const QuantMatrix& w) {
  const Prepared rows = ops::prepare(ctx, RowSource::plain(x), {.recipe = Recipe::nvfp4, .global_scale = input_scale});
  const kernels::BlockScaled weights = kernels::arrange_block_scaled(ctx, w);
  const kernels::BlockScaled input = kernels::arrange_block_scaled(ctx, rows, weights);
  std::vector operands{weights.codes, weights.block_scales, input.codes, input.block_scales, input.alpha};
  for (Tensor& operand : operands) operand = ctx.download(operand);
  return operands;
}

Tensor attention(Context& ctx, const Tensor& q, const Tensor& k, const Tensor& v, int64_t head_dim,
                 const std::string& mode) {
  return ops::attention(ctx, {q, k, v, head_dim}, {.mode = parse_attention_mode(mode)});
}

/// Sol with a `tau`, or VSA with a `top_k`. `turns` are RoPE's, and `gain` is the norm's of both q and k.
Tensor routed_attention(Context& ctx, const Tensor& q, const Tensor& k, const Tensor& v, const std::string& mode,
                        int64_t prefix_blocks, float tau, int64_t top_k, const Tensor& gate, const Tensor& row_map,
                        const Tensor& chosen_blocks, const Tensor& gain, const Tensor& turns) {
  const SparseMethod method = top_k > 0 ? SparseMethod::vsa : SparseMethod::sol;
  return ops::attention(ctx, {q, k, v, 128},
                        {{gain, gain, 1e-5F, turns},
                         parse_attention_mode(mode),
                         {method, prefix_blocks, tau, top_k, gate, row_map, {}, chosen_blocks}});
}

/// Returns a function that fills `gradients`, which is [dq | dk | dv].
std::function<void()> attention_backward(Context& ctx, const Tensor& q, const Tensor& k, const Tensor& v,
                                         int64_t head_dim, const Tensor& dy, const Tensor& gradients) {
  const Heads heads{q, k, v, head_dim};
  const auto band = [&](int64_t i) { return gradients.slice_cols(i * q.cols(), (i + 1) * q.cols()); };
  return [=, &ctx, kept = ops::attention_with_log_sums(ctx, heads),
          bands = Heads{band(0), band(1), band(2), head_dim}] { ops::attention_backward(ctx, heads, kept, dy, bands); };
}

const Bindings kOps([](nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<QuantMatrix>(module, "Matrix")
      .def("to", [](const QuantMatrix& w, const std::string& device) { return w.to(parse_device(device)); })
      .def("bytes", &QuantMatrix::bytes);
  nb::class_<Context>(module, "Ops")
      .def("__init__", &open_context, nb::arg("device"), nb::arg("kernels") = "best")
      .def("pack", &pack, "A host matrix from low-first codes and row-major scale bytes.")
      .def("pack_fp8", &pack_fp8, "A host matrix from E4M3 bytes and a scale for each row.")
      .def("linear", &linear)
      .def("record_linears", &record_linears, "One graph that multiplies x by each weight in turn.")
      .def("block_scaled_operands", &block_scaled_operands)
      .def("attention_backward", &attention_backward)
      .def("attention", &attention)
      .def("routed_attention", &routed_attention, any, any, any, any, any, any, any, any, any, any, any, any);
});

}  // namespace
}  // namespace halfbyte::python

NB_MODULE(halfbyte_testing, module) {
  nb::module_::import_("halfbyte._core");  // registers Error, and the classes that both modules use
  for (const auto define : halfbyte::python::Bindings::all()) define(module);
}
