#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/gpu.h"
#include "core/options.h"
#include "core/tensor.h"
#include "core/thread_pool.h"

namespace halfbyte {

class Arena;

/// Where and how operations run: options, threads, stream and arena. One thread uses a context at a time.
class Context {
 public:
  /// Work goes on `stream` if one is given, and otherwise on a stream of the context's own.
  explicit Context(const Options& options = {}, gpu::Stream stream = {});
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  const Options& options() const { return options_; }
  Device device() const { return options_.device; }
  DType dtype() const { return options_.dtype; }
  void set_fusions(const Fusions& fusions) { options_.fusions = fusions; }
  void set_attention(AttentionMode mode) { options_.attention = mode; }

  ThreadPool& threads() { return threads_; }
  Arena& arena() { return *arena_; }
  const gpu::Stream& stream() const { return stream_; }
  const gpu::Properties& gpu() const { return gpu_; }

  /// An uninitialised tensor from the arena.
  Tensor empty(Shape shape, DType dtype);
  /// `source` in the arena, copied in order with the context's other work.
  Tensor upload(const Tensor& source);
  /// A host copy of `source`, once the work queued so far has finished.
  Tensor download(const Tensor& source);
  void copy(const Tensor& source, const Tensor& target);
  void fill_zero(const Tensor& target);
  void synchronize();

  /// Makes `step` repeatable: on a GPU it is recorded as one graph with an arena of its own; on the CPU it is simply
  /// called. It has not run yet. It must take all that varies from tensors that outlive the result, and write to such.
  std::function<void()> record(const std::function<void()>& step);

  /// Notes that a kernel or fusion ran, so that a run can say which path it took. `name` is a string literal.
  void note_use(std::string_view name);
  /// What was noted since `forget_uses`, sorted.
  std::vector<std::string> uses() const;
  void forget_uses() { uses_.clear(); }

  /// A backend's own state for this context, such as a library handle, made on first use.
  template <class State>
  State& backend_state() {
    static constexpr char kKey = 0;
    for (const auto& [key, state] : backend_states_) {
      if (key == &kKey) return *static_cast<State*>(state.get());
    }
    return *static_cast<State*>(backend_states_.emplace_back(&kKey, std::make_shared<State>()).second.get());
  }

 private:
  Options options_;
  ThreadPool threads_;
  gpu::Properties gpu_;
  gpu::Stream stream_;
  std::shared_ptr<Arena> arena_;
  std::vector<std::string_view> uses_;
  std::vector<std::pair<const char*, std::shared_ptr<void>>> backend_states_;
};

}  // namespace halfbyte
