#include "support/support.h"

#include <cstring>

#include "core/error.h"
#include "kernels/cpu/instruction_sets.h"
#include "selftest/operands.h"
#include "support/kernel_watch.h"

namespace halfbyte::test {

Tensor random_normal(const Shape& shape, DType dtype, uint64_t seed, float mean) {
  return selftest::random_normal(shape, dtype, seed, mean);
}

QuantMatrix random_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed) {
  return selftest::random_matrix(format, rows, cols, seed);
}

Tensor random_indices(int64_t count, int64_t limit, uint64_t seed) {
  return selftest::random_indices(count, limit, seed);
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  return selftest::relative_error(actual, expected);
}

bool same_bits(const Tensor& a, const Tensor& b) {
  if (!a || !b) return !a && !b;
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  return std::memcmp(a.to(Device::cpu()).clone().data(), b.to(Device::cpu()).clone().data(), a.bytes()) == 0;
}

::testing::AssertionResult fails_with(const std::function<void()>& action, const std::vector<std::string>& words) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string& word : words) {
      if (std::string(error.what()).find(word) != std::string::npos) continue;
      return ::testing::AssertionFailure() << "'" << word << "' is not in: " << error.what();
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

Prepared move_to(Prepared x, Device device) { return selftest::move_to(std::move(x), device); }

Epilogue move_to(Epilogue epilogue, Device device) {
  Residual& residual = epilogue.residual;
  for (Tensor* tensor : {&epilogue.bias, &epilogue.lora_input, &epilogue.lora_weight, &residual.base, &residual.gate,
                         &residual.table_rows}) {
    *tensor = tensor->to(device);
  }
  return epilogue;
}

RowSource move_to(RowSource source, Device device) {
  Modulation& modulation = source.modulation;
  for (Tensor* tensor : {&source.x, &source.gain, &modulation.scale, &modulation.shift, &modulation.table_rows,
                         &source.other, &source.sum})
    *tensor = tensor->to(device);
  return source;
}

void BackendTest::SetUp() {
  if (device().is_gpu() && gpu::count() == 0) GTEST_SKIP() << gpu::why_absent();
  context_ = make_context(options());
  if (GetParam().narrowed_to_avx2) {
    using kernels::cpu::InstructionSet;
    if (!is_available(InstructionSet::avx512)) GTEST_SKIP() << "without AVX-512, cpu_best leaves no set untested";
    use_instruction_set(*context_, InstructionSet::avx2);
  }
  reference_ = std::make_unique<Context>(Options{.kernels = KernelSet::reference});
}

std::vector<Backend> backends() {
  return {{"cpu_best", Device::cpu(), KernelSet::best},         {"cpu_avx2", Device::cpu(), KernelSet::best, true},
          {"cpu_portable", Device::cpu(), KernelSet::portable}, {"gpu_best", Device::gpu(), KernelSet::best},
          {"gpu_portable", Device::gpu(), KernelSet::portable}, {"gpu_generic", Device::gpu(), KernelSet::generic}};
}

}  // namespace halfbyte::test
