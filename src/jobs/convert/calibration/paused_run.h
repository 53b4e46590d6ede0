#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "nn/probe.h"

namespace halfbyte::jobs {

/// A forward pass that stops before each projection. Many of them can then wait at one layer while it is solved, and go
/// on through its new weights, so that nothing is computed twice and no model needs a second forward pass.
///
/// The pass has a thread for the sake of its stack alone: it runs only while its owner waits for it.
class PausedRun final : private nn::Observer {
 public:
  /// One of the first three is set, and says which of the others are.
  struct Stop {
    const nn::Linear* linear = nullptr;
    const nn::ExpertLinear* experts = nullptr;
    const nn::TensorSpec* grouped = nullptr;
    RowSource x{};
    Residual residual{};
    std::string stage{};
    nn::ExpertInput routed{};
  };
  /// What runs in the layer's place; all null for the layer itself. It must outlive the pass.
  struct Weights {
    const nn::Linear* linear = nullptr;
    const nn::ExpertLinear* experts = nullptr;
    const QuantMatrix* grouped = nullptr;
  };

  /// Runs `pass` to its first stop. This and `resume` throw what it throws.
  PausedRun(const Context& ctx, std::function<Tensor(const nn::Probe&)> pass);
  ~PausedRun() override;
  PausedRun(const PausedRun&) = delete;
  PausedRun& operator=(const PausedRun&) = delete;

  bool has_ended() const { return has_ended_; }
  const Stop& stop() const { return stop_; }
  const Tensor& result() const { return result_; }

  void resume(const Weights& weights);
  /// Resumes through the layer itself, and returns its output. The stop has a stage.
  Tensor resume_for_output();

 private:
  bool wants(const std::string& stage) const override { return stage == wanted_; }
  Tensor observe(Context& ctx, const std::string& stage, const Tensor& value) override;
  const nn::Linear* replace_layer(const std::string& stage, const nn::Linear& layer, const RowSource& x,
                                  const Residual& residual) override;
  const nn::ExpertLinear* replace_experts(const nn::ExpertLinear& layer, const nn::ExpertInput& input) override;
  const QuantMatrix* replace_grouped(const nn::TensorSpec& layer, const Tensor& x) override;

  void run(Device device, const std::function<Tensor(const nn::Probe&)>& pass);
  /// On the pass's thread.
  const Weights& pause(Stop stop);
  void give_turn(bool to_pass);
  void await_turn(bool of_pass);
  void await_stop();

  std::mutex mutex_;
  std::condition_variable turned_;
  bool is_turn_of_pass_ = true;
  bool is_abandoned_ = false;
  bool has_ended_ = false;
  Stop stop_;
  Weights weights_;
  std::string wanted_;
  Tensor output_;
  Tensor result_;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace halfbyte::jobs
