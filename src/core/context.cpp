#include "core/context.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/arena.h"
#include "core/error.h"
#include "core/gpu.h"

namespace halfbyte {

Context::Context(const Options& options, gpu::Stream stream)
    : options_(options),
      threads_(options.threads),
      stream_(std::move(stream)),
      arena_(std::make_shared<Arena>(options.device)) {
  require(dtype() == DType::f32 || dtype() == DType::bf16, "activations must be f32 or bf16, not ", name_of(dtype()));
  if (!device().is_gpu()) return;
  require(options.kernels != KernelSet::reference,
          "the reference kernels run on the CPU: use --device cpu, or --kernels generic for the plainest GPU code");
  gpu::select(device().gpu_index);
  gpu_ = gpu::properties(device().gpu_index);
  if (!stream_) stream_ = gpu::work_stream(device().gpu_index);
}

Tensor Context::empty(Shape shape, DType dtype) {
  const std::shared_ptr<void> memory = arena_->take(element_count(shape) * element_bytes(dtype));
  return Tensor::wrap(memory.get(), std::move(shape), dtype, device(), memory);
}

Tensor Context::upload(const Tensor& source) {
  Tensor target = empty(source.shape(), source.dtype());
  copy(source, target);
  return target;
}

Tensor Context::download(const Tensor& source) {
  Tensor target = Tensor::empty(source.shape(), source.dtype());
  copy(source, target);
  synchronize();
  return target;
}

void Context::copy(const Tensor& source, const Tensor& target) { halfbyte::copy(source, target, stream_); }

void Context::fill_zero(const Tensor& target) {
  HB_ASSERT(target.is_contiguous() && target.device() == device());
  if (device().is_gpu()) {
    gpu::fill_zero(target.data(), target.bytes(), stream_);
  } else {
    std::memset(target.data(), 0, static_cast<size_t>(target.bytes()));
  }
}

void Context::synchronize() {
  if (device().is_gpu()) gpu::synchronize(stream_);
}

std::function<void()> Context::record(const std::function<void()>& step) {
  if (!device().is_gpu()) return step;
  // The graph keeps the addresses that it was recorded with, so no one else may be handed them.
  auto own = std::make_shared<Arena>(device());
  gpu::Stream apart = gpu::make_stream_apart(device().gpu_index);
  const auto swap = [&] {
    arena_.swap(own);
    stream_.swap(apart);
  };
  gpu::Graph graph;
  swap();
  try {
    graph = gpu::capture(stream_, step);
  } catch (...) {
    swap();
    throw;
  }
  swap();
  return [graph, own, stream = stream_] { gpu::launch(graph, stream); };
}

void Context::note_use(std::string_view name) {
  if (std::find(uses_.begin(), uses_.end(), name) == uses_.end()) uses_.push_back(name);
}

std::vector<std::string> Context::uses() const {
  std::vector<std::string> names(uses_.begin(), uses_.end());
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace halfbyte
