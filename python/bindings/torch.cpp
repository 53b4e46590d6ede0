// What halfbyte.torch and halfbyte.vllm stand on. Operations run on the framework's stream and in its memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <map>

#include "bindings.h"
#include "core/choice.h"
#include "dlpack_exchange.h"
#include "interop/external_context.h"
#include "interop/flat_linear.h"
#include "interop/framework_weights.h"
#include "ops/attention.h"
#include "ops/indexed_attention.h"
#include "selftest/self_check.h"

namespace halfbyte::python {
namespace {

using interop::FlatLinear;

/// An external context whose memory belongs to Python objects.
class PythonContext {
 public:
  /// `allocate(bytes)` gives an object that owns so many, and their address.
  PythonContext(const std::string& device, uintptr_t stream, int threads, uintptr_t parallel,
                const nb::callable& allocate, nb::handle exchange)
      : exchange_(exchange),
        external_(device, stream, threads, std::bit_cast<BorrowedThreads::Parallel>(parallel),
                  [this, allocate](int64_t bytes) {
                    const nb::gil_scoped_acquire gil;
                    const auto [owner, address] = nb::cast<std::pair<nb::object, uintptr_t>>(allocate(bytes));
                    auto* memory = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
                    owners_[memory] = owner;
                    return std::shared_ptr<void>(memory, [this](void* piece) {
                      const nb::gil_scoped_acquire again;
                      owners_.erase(piece);
                    });
                  }) {}

  /// For each tensor that `work` returns: None if it is absent, and otherwise what owns it (None for an operand), its
  /// type and its shape.
  template <class Work>
  nb::list run(const Work& work) {
    std::vector<Tensor> results;
    {
      const nb::gil_scoped_release released;
      results = external_.run(work);
    }
    nb::list described;
    for (const Tensor& result : results) {
      const auto found = owners_.find(result.data());
      const nb::object owner = found == owners_.end() ? nb::none() : found->second;
      described.append(result ? nb::make_tuple(owner, std::string(name_of(result.dtype())), result.shape())
                              : nb::object(nb::none()));
    }
    return described;
  }

  /// x W^T + bias in a result of `x.new_empty`, for operands that the kernels can read as they lie. None for any
  /// others.
  nb::object try_linear(const FlatLinear& flat, nb::handle x, nb::handle weight, nb::handle bias) {
    const Device device = external_.device();
    const Tensor input = exchange_.view(x, device);
    const Tensor bytes = exchange_.view(weight, device);
    const Tensor biases = bias.is_none() ? Tensor() : exchange_.view(bias, device);
    if (!input || !bytes || (!biases && !bias.is_none()) || input.dtype() == DType::u8 || input.rank() == 0 ||
        input.size() == 0 || input.shape().back() != flat.inputs())
      return nb::none();
    const nb::object sizes = nb::steal(PyTuple_New(input.rank()));
    for (int axis = 0; axis < input.rank(); ++axis)
      PyTuple_SetItem(sizes.ptr(), axis,
                      PyLong_FromLongLong(axis + 1 < input.rank() ? input.dim(axis) : flat.outputs()));
    nb::object result = nb::steal(PyObject_CallObject(nb::getattr(x, new_empty_).ptr(), sizes.ptr()));
    if (!result) throw nb::python_error();
    const Tensor out = exchange_.view(result, device);
    if (!out) return nb::none();
    const int64_t rows = input.size() / flat.inputs();
    {
      const nb::gil_scoped_release released;
      const auto multiply = [&](Context& ctx) {
        flat.view(bytes, biases)(ctx, RowSource::plain(input.reshape({rows, flat.inputs()})),
                                 out.reshape({rows, flat.outputs()}));
      };
      external_.run(multiply, interop::ExternalContext::Returns::nothing);
    }
    return result;
  }

 private:
  DlpackExchange exchange_;
  nb::object new_empty_ = nb::steal(PyUnicode_InternFromString("new_empty"));
  std::map<void*, nb::object> owners_;
  interop::ExternalContext external_;
};

using Tensors = std::vector<Tensor>;

RowSource source_of(Context& ctx, const std::string& producer, const Tensor& x, const Tensor& other, const Tensor& gain,
                    float eps) {
  if (producer == "plain") return RowSource::plain(x);
  if (producer == "norm") return RowSource::norm(x, gain, eps);
  if (producer == "add_norm") return RowSource::add_norm(x, other, gain, eps, ctx.empty(x.shape(), x.dtype()));
  if (producer == "swiglu") return RowSource::swiglu(x);
  if (producer == "gate") return RowSource::gate(x, other);
  require(producer == "gated_norm", "unknown producer '", producer,
          "': expected one of plain, norm, add_norm, swiglu, gate, gated_norm");
  return RowSource::gated_norm(x, other, gain, eps);
}

RowList paged_rows(const Tensor& pages, const Tensor& indices, const Tensor& spans) {
  constexpr RowFormat kFormat{RowEncoding::fp8_blocks, 512, 64};
  if (!pages) return {};
  return {{pages, kFormat, pages.cols() / kFormat.row_bytes()}, spans, indices, indices.cols()};
}

void define_operations(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<PythonContext>(module, "ExternalContext")
      .def(nb::init<const std::string&, uintptr_t, int, uintptr_t, const nb::callable&, nb::handle>(), any, any, any,
           any, any, any)
      .def("try_linear", &PythonContext::try_linear, any, any, any, any)
      .def(
          "linear",
          [](PythonContext& self, const FlatLinear& flat, const Tensor& bytes, const Tensor& x, const Tensor& bias) {
            return self.run([&](Context& ctx) { return Tensors{flat.view(bytes, bias)(ctx, RowSource::plain(x))}; });
          },
          any, any, any, any)
      .def("backward",
           [](PythonContext& self, const FlatLinear& flat, const Tensor& bytes, const Tensor& dy) {
             return self.run([&](Context& ctx) { return Tensors{flat.backward(ctx, bytes, dy)}; });
           })
      .def("embed",
           [](PythonContext& self, const FlatLinear& flat, const Tensor& bytes, const Tensor& ids) {
             return self.run([&](Context& ctx) { return Tensors{flat.embed(ctx, bytes, ids)}; });
           })
      .def(
          "prepare",
          [](PythonContext& self, const FlatLinear& flat, const Tensor& bytes, const std::string& producer,
             const Tensor& x, const Tensor& other, const Tensor& gain, float eps) {
            return self.run([&](Context& ctx) {
              const RowSource source = source_of(ctx, producer, x, other, gain, eps);
              const Prepared rows = flat.prepare(ctx, bytes, source);
              return Tensors{rows.values, rows.block_scales, rows.row_scales, source.sum};
            });
          },
          any, any, any, any, any, any, any)
      .def(
          "multiply",
          [](PythonContext& self, const FlatLinear& flat, const Tensor& bytes, const std::string& dtype,
             const Tensor& values, const Tensor& block_scales, const Tensor& row_scales, const Tensor& bias) {
            const Prepared x{.dtype = parse_activation_dtype(dtype),
                             .values = values,
                             .block_scales = block_scales,
                             .row_scales = row_scales};
            return self.run([&](Context& ctx) { return Tensors{flat.multiply(ctx, bytes, bias, x)}; });
          },
          any, any, any, any, any, any, any)
      .def(
          "attention",
          [](PythonContext& self, const Tensor& q, const Tensor& k, const Tensor& v, int64_t head_dim,
             const std::string& mode, bool is_sol, int64_t prefix_rows, float tau, const Tensor& block_mask) {
            const BlockSparsity sparsity{.method = is_sol       ? SparseMethod::sol
                                                   : block_mask ? SparseMethod::blocks
                                                                : SparseMethod::none,
                                         .prefix_blocks = (prefix_rows + kSparseBlock - 1) / kSparseBlock,
                                         .tau = tau,
                                         .block_mask = block_mask};
            return self.run([&](Context& ctx) {
              const Options asked{
                  .device = ctx.device(), .attention = parse_attention_mode(mode), .threads = ctx.options().threads};
              const AttentionOptions options{.mode = selftest::self_check(asked, ctx.stream()).attention,
                                             .sparsity = sparsity};
              return Tensors{ops::attention(ctx, {q, k, v, head_dim}, options)};
            });
          },
          any, any, any, any, any, any, any, any, any)
      .def(
          "sparse_attention",
          [](PythonContext& self, const Tensor& q, const Tensor& sinks, const Tensor& pages, const Tensor& indices,
             const Tensor& spans, const Tensor& more_pages, const Tensor& more_indices, const Tensor& more_spans) {
            const IndexedAttention attention{
                .q = q,
                .lists = {paged_rows(pages, indices, spans), paged_rows(more_pages, more_indices, more_spans)},
                .sinks = sinks};
            return self.run([&](Context& ctx) { return Tensors{ops::indexed_attention(ctx, attention)}; });
          },
          any, any, any, any, any, any, any, any);
}

/// The number of copies, and the type and row shape of values, block scales and row scales, or null.
Json prepared_shape(const FlatLinear& flat, const std::string& dtype) {
  Context host({.threads = 1});
  const Prepared x = flat.prepared_shape(host, parse_activation_dtype(dtype));
  Json::Array parts;
  for (const Tensor& part : {x.values, x.block_scales, x.row_scales}) {
    parts.push_back(part ? Json::Array{name_of(part.dtype()), Json::Array(part.shape().begin() + 1, part.shape().end())}
                         : Json());
  }
  return Json::Array{x.partitions.count, parts};
}

void define_weights(nb::module_& module) {
  using interop::FrameworkWeights;
  const auto any = nb::arg().none();
  nb::class_<FlatLinear>(module, "FlatLinear")
      .def(nb::init<const std::string&>())
      .def("inputs", &FlatLinear::inputs)
      .def("outputs", &FlatLinear::outputs)
      .def("describe", &FlatLinear::describe)
      .def("prepared_shape", &prepared_shape)
      .def(
          "dense",
          [](const FlatLinear& self, const Tensor& bytes, int threads) {
            Context host({.threads = threads});
            return self.dense(host, bytes);
          },
          ReleaseGil());
  nb::class_<FrameworkWeights>(module, "FrameworkWeights")
      .def(nb::init<const std::string&, const LoadOptions&>(), ReleaseGil())
      .def("folder", [](const FrameworkWeights& self) { return self.checkpoint().folder(); })
      .def("config", [](const FrameworkWeights& self) { return self.checkpoint().config(); })
      .def("model_config", &FrameworkWeights::model_config)
      .def("names", [](const FrameworkWeights& self) { return self.checkpoint().names(); })
      .def("layers", [](const FrameworkWeights& self) { return self.checkpoint().layers(); })
      .def("alias", &FrameworkWeights::alias)
      .def("use_gpu", &FrameworkWeights::use_gpu, ReleaseGil())
      .def("upload", &FrameworkWeights::upload, ReleaseGil())
      .def("has_layer", &FrameworkWeights::has_layer)
      .def("is_packed", &FrameworkWeights::is_packed)
      .def(
          "packed",
          [](FrameworkWeights& self, const std::vector<std::string>& names, std::optional<int64_t> rows,
             std::optional<int64_t> cols, int64_t rank, int64_t ranks, bool splits_inputs,
             std::optional<int64_t> expert) {
            const interop::PackedLayer layer =
                self.packed(names, {rows.value_or(io::kAny), cols.value_or(io::kAny), expert.value_or(io::kAny)},
                            {rank, ranks}, splits_inputs);
            return std::tuple{layer.flat.bytes, layer.flat.layout, layer.bias};
          },
          nb::arg("names"), nb::arg("rows") = nb::none(), nb::arg("cols") = nb::none(), nb::arg("rank") = 0,
          nb::arg("ranks") = 1, nb::arg("splits_inputs") = false, nb::arg("expert") = nb::none(), ReleaseGil())
      .def("tensor", &FrameworkWeights::tensor, ReleaseGil())
      .def("require_all_used", &FrameworkWeights::require_all_used);
  nb::class_<interop::LoadedProjection>(module, "LoadedProjection")
      .def(
          "__init__",
          [](interop::LoadedProjection* self, const std::string& name, const Tensor& codes, const Tensor& block_scales,
             float global_scale, const Tensor& pre_quant_scale, const Tensor& pairs, const Tensor& theta,
             const Tensor& channel_scales) {
            new (self) interop::LoadedProjection{name,         codes,           block_scales,
                                                 global_scale, pre_quant_scale, {pairs, theta, channel_scales}};
          },
          any, any, any, any, any, any, any, any);
  module.def(
      "pack_projections",
      [](const std::string& format, const std::vector<interop::LoadedProjection>& parts, const LoadOptions& asked) {
        return interop::pack_projections(parse_choice("format", format, {Format::nvfp4, Format::mxfp4}), parts, asked);
      },
      ReleaseGil());
}

const Bindings kTorch([](nb::module_& module) {
  define_weights(module);
  define_operations(module);
});

}  // namespace
}  // namespace halfbyte::python
