// One attention layer of DeepSeek-V4 on the caller's tensors, for its benchmark. Work is ordered with CUDA's default
// stream.
#include <nanobind/stl/function.h>

#include "bindings.h"
#include "core/error.h"
#include "models/deepseek_v4/attention.h"
#include "models/deepseek_v4/family.h"

namespace halfbyte::python {
namespace {

namespace v4 = models::deepseek_v4;

/// Copies of a layer, each with its own cache, so that one's weights push another's out of the GPU's L2.
class AttentionCopies {
 public:
  AttentionCopies(const std::string& path, const LoadOptions& asked, bool fp8_cache, int64_t copies, int64_t sequences,
                  int64_t capacity)
      : ctx_(options_of(asked, fp8_cache)) {
    const io::Checkpoint checkpoint(path);
    const v4::Config config = v4::Config::read(checkpoint.config());
    const nn::Loader loader(ctx_, checkpoint, v4::tensors_in(checkpoint));
    for (int64_t copy = 0; copy < copies; ++copy) {
      layers_.emplace_back(loader.under("layers.0.attn."), config, config.layers.at(0));
      caches_.emplace_back(config, config.layers[0], sequences).resize(ctx_, capacity);
    }
    ctx_.synchronize();
  }

  Tensor forward(size_t copy, const Tensor& x, const Tensor& sequences, const Tensor& positions, bool one_run) {
    return layers_.at(copy).forward(ctx_, x, {sequences, positions, one_run}, caches_.at(copy), {});
  }

  std::function<void()> record(const Tensor& x, const Tensor& sequences, const Tensor& positions) {
    return ctx_.record([=, this] {
      for (int64_t step = 0; step < positions.rows(); ++step) {
        for (size_t copy = 0; copy < layers_.size(); ++copy)
          forward(copy, x, sequences, positions.slice_rows(step, step + 1), false);
      }
    });
  }

  int64_t cache_bytes() const { return caches_.at(0).bytes(); }

 private:
  static Options options_of(const LoadOptions& asked, bool fp8_cache) {
    Options options = runtime::resolve(asked);
    options.fp8_cache = fp8_cache;
    return options;
  }

  Context ctx_;
  std::vector<v4::Attention> layers_;
  std::vector<v4::AttentionCache> caches_;
};

const Bindings kDeepseekAttention([](nb::module_& module) {
  nb::class_<AttentionCopies>(module, "DeepseekAttention")
      .def(nb::init<const std::string&, const LoadOptions&, bool, int64_t, int64_t, int64_t>(), nb::arg("path"),
           nb::arg("options"), nb::arg("fp8_cache"), nb::arg("copies"), nb::arg("sequences"), nb::arg("capacity"))
      .def("forward", &AttentionCopies::forward, "The caller keeps the places inside the cache.")
      .def("record", &AttentionCopies::record, "One graph that decodes each row of positions with each copy in turn.")
      .def("cache_bytes", &AttentionCopies::cache_bytes);
});

}  // namespace
}  // namespace halfbyte::python
