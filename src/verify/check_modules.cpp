#include "verify/check_modules.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"
#include "kernels/recipes.h"
#include "kernels/reference/reference.h"
#include "models/merged_modules.h"
#include "nn/linear.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "runtime/options.h"
#include "verify/check.h"
#include "verify/error_stats.h"

namespace halfbyte::verify {
namespace {

using models::ModuleLayers;
using Kind = RowSource::Kind;

constexpr models::Defaults::Numbers kServing{DType::bf16, Precision::w4a8, Recipe::e4m3_token};
constexpr double kReferenceBound = 4e-2;
constexpr double kLoopBound = 1e-3;
constexpr float kInputDeviation = 0.8F;
constexpr float kEps = 1e-6F;
constexpr int64_t kHeadDim = 128;

struct Producer {
  const char* name;
  Kind kind;
  double bound;  ///< on its rows
};

constexpr std::array kProducers{Producer{"add_norm", Kind::add_norm, 2e-3}, Producer{"swiglu", Kind::swiglu, 5e-3},
                                Producer{"gate", Kind::gate, 5e-3}, Producer{"gated_norm", Kind::gated_norm, 5e-3}};

/// How far apart two large host matrices are. The bounds here are fixed, so this needs no noise floor.
struct Distance {
  int64_t elements = 0;
  int64_t differing = 0;
  double max_abs = 0;
  double sum_abs = 0;
  double squares = 0;
  double actual_squares = 0;
  double expected_squares = 0;

  /// Adds the elements of two matrices of one shape, in any float types.
  void add(const Tensor& actual, const Tensor& expected, ThreadPool& threads) {
    HB_ASSERT(actual.shape() == expected.shape());
    std::vector<Distance> by_row(actual.rows());
    threads.run(actual.rows(), [&](int64_t row, int /*worker*/) {
      const std::vector<float> got = actual.slice_rows(row, row + 1).floats();
      const std::vector<float> wanted = expected.slice_rows(row, row + 1).floats();
      for (size_t i = 0; i < got.size(); ++i) {
        const double error = got[i] == wanted[i] ? 0 : std::fabs(double{got[i]} - wanted[i]);
        by_row[row].add({1, got[i] == wanted[i] ? 0 : 1, error, error, error * error, double{got[i]} * got[i],
                         double{wanted[i]} * wanted[i]});
      }
    });
    for (const Distance& row : by_row) add(row);
  }

  void add(const Distance& more) {
    elements += more.elements;
    differing += more.differing;
    max_abs = std::max(max_abs, more.max_abs);
    sum_abs += more.sum_abs;
    squares += more.squares;
    actual_squares += more.actual_squares;
    expected_squares += more.expected_squares;
  }
};

/// Adds a comparison to `report` as `diff` lists a stage, and returns that. A `bound` of 0 asks for equality.
Json judge(ModuleReport& report, const std::string& name, const Distance& found, double bound, const char* cause) {
  const double relative = found.squares == 0 ? 0 : std::sqrt(found.squares / found.expected_squares);
  const double dot = (found.actual_squares + found.expected_squares - found.squares) / 2;
  const double cosine = found.squares == 0 ? 1 : dot / std::sqrt(found.actual_squares * found.expected_squares);
  const bool diverges = bound == 0 ? found.differing > 0 : relative >= bound || std::isnan(relative);
  if (diverges && report.first_divergence.empty()) {
    report.first_divergence = name;
    report.cause = cause;
  }
  return report.stages.emplace_back(
      Json::Object{{"name", name},
                   {"max_abs", std::isfinite(found.sum_abs) ? Json(found.max_abs) : Json()},
                   {"mean_abs", finite_or_null(found.sum_abs / static_cast<double>(found.elements))},
                   {"relative", finite_or_null(relative)},
                   {"cosine", finite_or_null(cosine)},
                   {"differing", found.differing},
                   {"bound", bound},
                   {"diverges", diverges}});
}

struct Contexts {
  explicit Contexts(const Options& how)
      : fast(how), plain(on_host(how, KernelSet::reference)), exact(on_host(how, other_kernels(how))) {}

  static Options on_host(Options how, KernelSet kernels) {
    how.device = Device::cpu();
    how.kernels = kernels;
    return how;
  }

  Context fast;   ///< under test
  Context plain;  ///< the reference loops, for all but the GEMM
  Context exact;  ///< the fastest kernels on the CPU that are not under test, for the f32 GEMM
};

/// A host f32 matrix of what `row_at` gives.
template <class RowAt>
Tensor unscaled_rows(int64_t rows, int64_t cols, ThreadPool& threads, const RowAt& row_at) {
  Tensor matrix = Tensor::empty({rows, cols}, DType::f32);
  threads.run(rows, [&](int64_t row, int /*worker*/) {
    const kernels::reference::ScaledRow scaled = row_at(row);
    const float* values = scaled.values.data();
    auto* target = matrix.row<float>(row);
    for (int64_t k = 0; k < cols; ++k) target[k] = values[k] * scaled.scale;
  });
  return matrix;
}

/// One stored layer of a module, by itself.
struct Partition {
  Partition(Contexts& on, const LinearWeights& part) : fast(on.fast, {part}), plain(on.plain, {part}), bias(part.bias) {
    fast.move_to(on.fast.device());
    const Recipe recipe = plain.recipes().at(0);
    // E4M3 is meant to hold MXFP4 as it is, so whatever that loses counts against the kernels.
    const Recipe rounding = recipe == Recipe::e4m3_token && part.matrix.format == Format::mxfp4 ? Recipe::wide : recipe;
    weights = unscaled_rows(part.matrix.rows, padded_cols(recipe, part.matrix.cols), on.plain.threads(),
                            [&](int64_t row) { return kernels::reference::weight_row(part.matrix, row, rounding); });
  }

  Tensor reference_output(Contexts& on, const Tensor& x) const {
    const Prepared codes = plain.prepare(on.plain, RowSource::plain(x));
    const Tensor values = unscaled_rows(x.rows(), weights.cols(), on.plain.threads(),
                                        [&](int64_t row) { return kernels::reference::input_row(codes, row); });
    return ops::linear(on.exact, ops::prepare(on.exact, RowSource::plain(values)), QuantMatrix::dense(weights), {bias});
  }

  nn::Linear fast;
  nn::Linear plain;
  Tensor bias;
  Tensor weights;  ///< f32
};

/// Random operands for every producer: a matrix of two halves, and gains.
class Operands {
 public:
  Operands(int64_t rows, int64_t cols, DType dtype, ThreadPool& threads)
      : both_(Tensor::empty({rows, 2 * cols}, dtype)), gain_(Random(0).fork("gain").normal_tensor({cols}, 0.1F)) {
    threads.run(rows, [&](int64_t row, int /*worker*/) {
      copy(Random(row).normal_tensor({1, 2 * cols}, kInputDeviation).to(dtype), both_.slice_rows(row, row + 1));
    });
    std::for_each_n(gain_.data<float>(), cols, [](float& value) { value += 1; });
  }

  Operands to(Device device) const {
    Operands moved = *this;
    moved.both_ = both_.to(device);
    moved.gain_ = gain_.to(device);
    return moved;
  }

  RowSource source(Context& ctx, Kind kind, int64_t rows) const {
    const int64_t cols = gain_.size();
    const Tensor both = both_.slice_rows(0, rows);
    if (kind == Kind::swiglu) return RowSource::swiglu(both);
    const Tensor x = both.slice_cols(0, cols);
    const Tensor other = both.slice_cols(cols, 2 * cols);
    if (kind == Kind::add_norm) return RowSource::add_norm(x, other, gain_, kEps, ctx.empty(x.shape(), x.dtype()));
    if (kind == Kind::gated_norm)
      return RowSource::gated_norm(x, other, gain_.slice_rows(0, std::gcd(cols, kHeadDim)), kEps);
    return kind == Kind::gate ? RowSource::gate(x, other) : RowSource::plain(x);
  }

 private:
  Tensor both_;
  Tensor gain_;
};

class ModuleCheck {
 public:
  ModuleCheck(Contexts& on, const std::vector<LinearWeights>& parts, int64_t most_rows, ModuleReport& report)
      : on_(on),
        report_(report),
        merged_(on.fast, parts),
        host_(most_rows, merged_.inputs(), on.fast.dtype(), on.plain.threads()),
        device_(host_.to(on.fast.device())) {
    merged_.move_to(on.fast.device());
    for (const LinearWeights& part : parts) partitions_.emplace_back(on, part);
  }

  const nn::Linear& layer() const { return merged_; }

  Json run(const std::string& module, int64_t rows) {
    const std::string name = cat(module, "[M=", rows, "].");
    const RowSource x = device_.source(on_.fast, Kind::plain, rows);
    on_.fast.forget_uses();
    const Tensor y = fetched(merged_(on_.fast, x));
    const std::vector<std::string> used = on_.fast.uses();
    Distance from_reference;
    Distance from_loop;
    int64_t begin = 0;
    for (const Partition& partition : partitions_) {
      const Tensor own = y.slice_cols(begin, begin + partition.fast.outputs());
      from_reference.add(own, partition.reference_output(on_, host_.source(on_.plain, Kind::plain, rows).x), threads());
      from_loop.add(own, fetched(partition.fast(on_.fast, x)), threads());
      begin += own.cols();
    }
    Json report = Json::Object{{"M", rows}, {"kernels", Json::Array(used.begin(), used.end())}, {"elements", y.size()}};
    report.set("reference", judge(report_, name + "reference", from_reference, kReferenceBound,
                                  "the output is not that of the float32 reference"));
    report.set("loop", judge(report_, name + "loop", from_loop, kLoopBound,
                             "the merged GEMM differs from a loop over its partitions"));
    Json producers;
    for (const Producer& producer : kProducers)
      producers.set(producer.name, check_producer(name + producer.name, producer, rows));
    report.set("producers", producers);
    return report;
  }

 private:
  ThreadPool& threads() { return on_.plain.threads(); }
  Tensor fetched(const Tensor& result) { return on_.fast.device().is_gpu() ? on_.fast.download(result) : result; }

  Distance distance(const Tensor& on_device, const Tensor& expected) {
    Distance found;
    found.add(fetched(on_device), expected, threads());
    return found;
  }

  Json check_producer(const std::string& name, const Producer& producer, int64_t rows) {
    const RowSource source = device_.source(on_.fast, producer.kind, rows);
    const RowSource on_host = host_.source(on_.plain, producer.kind, rows);
    const nn::LayerOutput fused = merged_.keeping_input(on_.fast, source);
    Json report;
    report.set("hs", judge(report_, name + ".hs", distance(fused.input, ops::materialize(on_.plain, on_host)),
                           producer.bound, "a producer's rows are not those of its formula"));
    if (producer.kind == Kind::add_norm) {
      const Tensor sum = ops::add_residual(on_.plain, {on_host.other}, on_host.x);
      report.set("residual", judge(report_, name + ".residual", distance(source.sum, sum), 0,
                                   "the new residual is not the rounded sum"));
    }
    const Tensor unfused = fetched(merged_(on_.fast, RowSource::plain(fused.input)));
    report.set("fused", judge(report_, name + ".fused", distance(fused.y, unfused), 0,
                              "a fused producer differs from the plain path on its own rows"));
    return report;
  }

  Contexts& on_;
  ModuleReport& report_;
  nn::Linear merged_;
  Operands host_;
  Operands device_;
  std::vector<Partition> partitions_;
};

void check_request(const io::Checkpoint& checkpoint, const LoadOptions& asked, const ModuleCheckOptions& options,
                   const std::vector<ModuleLayers>& modules) {
  require(!modules.empty(), "--modules names no module");
  require(!options.rows.empty() && std::ranges::min(options.rows) > 0, "--rows must be 1 or more");
  require(options.rank.index >= 0 && options.rank.index < options.rank.count, "--rank ", options.rank.index,
          " is not among the ", options.rank.count, " rank(s) of --tp, which count from 0");
  require(asked.attention.empty() && asked.qkv_order.empty(),
          "--modules runs linear layers alone, so it takes neither attention nor qkv_order");
  for (const ModuleLayers& module : modules) {
    for (const std::string& name : module.layers) {
      const io::StoredLayer& layer = checkpoint.stored(name);
      if (!is_fp4(layer.info.format))
        checkpoint.files().refuse(layer.codes, " is ", layer.format_name(), ", but --modules checks FP4 layers");
    }
  }
}

Json describe(const ModuleLayers& module, const std::vector<LinearWeights>& parts, const nn::Linear& layer) {
  Json::Array partitions;
  for (const LinearWeights& part : parts) partitions.emplace_back(part.matrix.rows);
  return Json::Object{{"name", module.name},
                      {"layers", Json::Array(module.layers.begin(), module.layers.end())},
                      {"K", layer.inputs()},
                      {"N", layer.outputs()},
                      {"partitions", partitions},
                      {"distinct_rotations", layer.distinct_rotations()},
                      {"split", module.splits_inputs() ? "inputs" : "outputs"}};
}

}  // namespace

ModuleReport check_modules(const io::Checkpoint& checkpoint, const LoadOptions& asked,
                           const ModuleCheckOptions& options, const Progress& progress) {
  const std::vector<ModuleLayers> modules = models::find_modules(checkpoint, options.modules, options.blocks);
  check_request(checkpoint, asked, options, modules);
  Contexts on(runtime::resolve(asked, {kServing, kServing}));
  if (options.kernels != nullptr) kernels::substitute(on.fast, *options.kernels);
  ModuleReport report{.rank = options.rank, .reference_kernels = on.exact.options().kernels};
  std::vector<Recipe> recipes;
  int64_t done = 0;
  for (const ModuleLayers& module : modules) {
    std::vector<LinearWeights> parts;
    parts.reserve(module.layers.size());
    for (const std::string& layer : module.layers)
      parts.push_back(models::read_share(checkpoint, layer, options.rank, on.plain.threads()));
    ModuleCheck check(on, parts, std::ranges::max(options.rows), report);
    Json::Array results;
    for (const int64_t rows : options.rows) {
      results.push_back(check.run(module.name, rows));
      if (progress) progress(++done, std::ssize(modules) * std::ssize(options.rows));
    }
    report.modules.emplace_back(describe(module, parts, check.layer())).set("rows", std::move(results));
    std::ranges::copy(check.layer().recipes(), std::back_inserter(recipes));
  }
  on.fast.forget_uses();  // each result lists its own
  report.run = runtime::describe_run(on.fast, recipes);
  return report;
}

Json ModuleReport::to_json() const {
  return Json::Object{{"first_divergence", first_divergence.empty() ? Json() : first_divergence},
                      {"cause", cause.empty() ? Json() : cause},
                      {"stages", stages},
                      {"modules", modules},
                      {"tp", rank.count},
                      {"rank", rank.index},
                      {"reference_kernels", name_of(reference_kernels)},
                      {"run", run}};
}

}  // namespace halfbyte::verify
