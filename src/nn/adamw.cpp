#include "nn/adamw.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "core/error.h"

namespace halfbyte::nn {
namespace {

std::span<float> values_of(const Tensor& tensor) { return {tensor.data<float>(), static_cast<size_t>(tensor.size())}; }

template <class Task>
void for_each_index(size_t count, ThreadPool* threads, const Task& task) {
  if (threads != nullptr) return threads->run(static_cast<int64_t>(count), [&](int64_t i, int /*worker*/) { task(i); });
  for (size_t index = 0; index < count; ++index) task(index);
}

double joint_norm(const std::vector<Tensor>& tensors, ThreadPool* threads) {
  std::vector<double> squares(tensors.size());
  for_each_index(tensors.size(), threads, [&](size_t index) {
    const std::span<float> values = values_of(tensors[index]);
    squares[index] = std::accumulate(values.begin(), values.end(), 0.0,
                                     [](double sum, double value) { return sum + value * value; });
  });
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

}  // namespace

double learning_rate_at(const AdamWSettings& settings, int64_t done) {
  const auto share = [](int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); };
  if (done < settings.warmup_steps) return settings.learning_rate * share(done + 1, settings.warmup_steps);
  const int64_t falling_steps = settings.total_steps - settings.warmup_steps;
  if (falling_steps <= 0) return settings.learning_rate;
  const double height =
      (1 + std::cos(std::numbers::pi * std::min(1.0, share(done - settings.warmup_steps, falling_steps)))) / 2;
  return settings.learning_rate * std::lerp(settings.final_fraction, 1.0, height);
}

AdamW::AdamW(std::vector<Tensor> parameters, const AdamWSettings& settings, ThreadPool* threads)
    : parameters_(std::move(parameters)), settings_(settings) {
  check_fit("parameter", parameters_);
  state_.first_moments = state_.second_moments = parameters_;
  for_each_index(parameters_.size(), threads, [&](size_t index) {
    state_.first_moments[index] = Tensor::zeros(parameters_[index].shape(), DType::f32);
    state_.second_moments[index] = Tensor::zeros(parameters_[index].shape(), DType::f32);
  });
}

double AdamW::step(const std::vector<Tensor>& gradients, ThreadPool* threads) {
  check_fit("gradient", gradients);
  const double norm = joint_norm(gradients, threads);
  if (!std::isfinite(norm)) return norm;
  const double limit = settings_.max_gradient_norm;
  const double clip = limit > 0 && norm > limit ? limit / norm : 1;
  const double rate = learning_rate_at(settings_, state_.steps++);
  const double first_bias = 1 - std::pow(settings_.beta1, state_.steps);
  const double second_bias = 1 - std::pow(settings_.beta2, state_.steps);
  for_each_index(parameters_.size(), threads, [&](size_t index) {
    const std::span<float> values = values_of(parameters_[index]);
    auto* first = state_.first_moments[index].data<float>();
    auto* second = state_.second_moments[index].data<float>();
    for (size_t i = 0; i < values.size(); ++i) {
      const double gradient = clip * gradients[index].data<float>()[i];
      first[i] = static_cast<float>(settings_.beta1 * first[i] + (1 - settings_.beta1) * gradient);
      second[i] = static_cast<float>(settings_.beta2 * second[i] + (1 - settings_.beta2) * gradient * gradient);
      const double direction = first[i] / first_bias / (std::sqrt(second[i] / second_bias) + settings_.eps);
      values[i] = static_cast<float>(values[i] * (1 - rate * settings_.weight_decay) - rate * direction);
    }
  });
  return norm;
}

void AdamW::restore(const State& saved) {
  check_fit("first moment", saved.first_moments);
  check_fit("second moment", saved.second_moments);
  require(saved.steps >= 0, "AdamW: the saved state has taken ", saved.steps, " steps");
  state_.steps = saved.steps;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    copy(saved.first_moments[index], state_.first_moments[index]);
    copy(saved.second_moments[index], state_.second_moments[index]);
  }
}

void AdamW::check_fit(const char* what, const std::vector<Tensor>& tensors) const {
  require(tensors.size() == parameters_.size(), "AdamW: ", tensors.size(), " ", what, "(s) for ", parameters_.size(),
          " parameter(s)");
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    const Shape& shape = parameters_[index].shape();
    require(
        tensor.dtype() == DType::f32 && !tensor.device().is_gpu() && tensor.is_contiguous() && tensor.shape() == shape,
        "AdamW: ", what, " ", index, " is ", name_of(tensor.dtype()), " ", tensor.shape(), ", but a contiguous f32 ",
        shape, " on the host is needed");
  }
}

}  // namespace halfbyte::nn
