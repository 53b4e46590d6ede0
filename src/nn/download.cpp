#include "nn/download.h"

#include <utility>

namespace halfbyte::nn {

Download::Download(Context& ctx, Tensor source) : source_(std::move(source)) {
  if (source_.device().is_gpu()) written_ = gpu::record(ctx.stream());
}

Tensor Download::fetch() const {
  if (!written_) return source_.clone();
  Tensor host = Tensor::empty(source_.shape(), source_.dtype());
  const gpu::Stream aside = gpu::make_stream(source_.device().gpu_index);
  gpu::wait(aside, written_);
  copy(source_, host, aside);
  gpu::synchronize(aside);
  return host;
}

}  // namespace halfbyte::nn
