// Operands, comparisons and fixtures that tests share.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::test {

/// Standard normal values plus `mean`, on the host. The same arguments give the same values.
Tensor random_normal(const Shape& shape, DType dtype = DType::f32, uint64_t seed = 0, float mean = 0);
/// Random codes and scales in any format, with weights of about unit size and global scales that differ by row.
QuantMatrix random_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed = 0);
/// i32 [count] below `limit`.
Tensor random_indices(int64_t count, int64_t limit, uint64_t seed = 0);

/// |actual - expected| / |expected| in L2; NaN, which fails every `EXPECT_LE`, if the sizes differ.
double relative_error(const Tensor& actual, const Tensor& expected);
bool same_bits(const Tensor& a, const Tensor& b);

/// Passes if `action` throws an `Error` whose message holds every one of `words`.
::testing::AssertionResult fails_with(const std::function<void()>& action, const std::vector<std::string>& words);

/// Host operands on another device.
Prepared move_to(Prepared x, Device device);
Epilogue move_to(Epilogue epilogue, Device device);
RowSource move_to(RowSource source, Device device);

struct Backend {
  const char* name;
  Device device;
  KernelSet kernels;
  bool narrowed_to_avx2 = false;
};

/// Runs a test once for each set of tuned kernels, beside the reference. Without a GPU its sets report a skip.
class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;

  Context& ctx() { return *context_; }
  Context& reference() { return *reference_; }
  static Device device() { return GetParam().device; }
  static Options options() { return {.device = device(), .kernels = GetParam().kernels}; }

 private:
  std::unique_ptr<Context> context_;
  std::unique_ptr<Context> reference_;
};

std::vector<Backend> backends();

}  // namespace halfbyte::test

#define HB_TEST_ON_EVERY_BACKEND(Suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(::halfbyte::test::backends()), \
                           [](const auto& instance) { return std::string(instance.param.name); })
