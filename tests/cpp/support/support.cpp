#include "support/support.h"

#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/random.h"
#include "kernels/cpu/instruction_sets.h"

namespace halfbyte::test {
namespace {

Tensor random_bytes(const Shape& shape, DType dtype, const Random& random, int lowest, int count) {
  Tensor tensor = Tensor::empty(shape, dtype);
  auto* bytes = tensor.data<uint8_t>();
  for (int64_t i = 0, size = tensor.size(); i < size; ++i)
    bytes[i] = static_cast<uint8_t>(lowest + random.bits(i) % count);
  return tensor;
}

Tensor random_scales(const Shape& shape, const Random& random, double centre) {
  Tensor tensor = Tensor::empty(shape, DType::f32);
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.data<float>()[i] = static_cast<float>(centre * (0.5 + random.uniform(i)));
  return tensor;
}

Tensor random_e4m3(const Shape& shape, const Random& random) {
  Tensor tensor = Tensor::empty(shape, DType::e4m3);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.data<uint8_t>()[i] = encode_e4m3(random.normal(i));
  return tensor;
}

}  // namespace

Tensor random_normal(const Shape& shape, DType dtype, uint64_t seed, float mean) {
  const Tensor tensor = Random(seed).fork(cat(shape)).normal_tensor(shape);
  auto* values = tensor.data<float>();
  for (int64_t i = 0, size = mean == 0 ? 0 : tensor.size(); i < size; ++i) values[i] += mean;
  return tensor.to(dtype);
}

QuantMatrix random_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed) {
  const Random codes = Random(seed).fork("codes");
  const Random blocks = Random(seed).fork("blocks");
  const auto global = [&](double centre) { return random_scales({rows}, Random(seed).fork("global"), centre); };
  const auto mx_scales = [&] { return random_bytes({rows, cols / kMxBlock}, DType::e8m0, blocks, 124, 4); };
  ThreadPool threads(1);
  switch (format) {
    case Format::nvfp4:
      return QuantMatrix::pack({format, random_bytes({rows, cols / 2}, DType::u8, codes, 0, 256),
                                random_bytes({rows, cols / kNvfp4Block}, DType::e4m3, blocks, 0x60, 31), global(0.002)},
                               threads);
    case Format::mxfp4:
      return QuantMatrix::pack({format, random_bytes({rows, cols / 2}, DType::u8, codes, 0, 256), mx_scales(),
                                Tensor::from(std::vector<float>(rows, 1))},
                               threads);
    case Format::fp8:
      return QuantMatrix::eight_bit(format, random_e4m3({rows, cols}, codes), global(1),
                                    random_scales({rows, ceil_div(cols, 128)}, blocks, 1), 128);
    case Format::mxfp8:
      return QuantMatrix::eight_bit(format, random_e4m3({rows, cols}, codes), global(1), mx_scales(), kMxBlock);
    case Format::int8:
      return QuantMatrix::eight_bit(format, random_bytes({rows, cols}, DType::i8, codes, 0, 256), global(0.01));
    default:
      return QuantMatrix::dense(codes.normal_tensor({rows, cols}).to(DType::bf16));
  }
}

Tensor random_indices(int64_t count, int64_t limit, uint64_t seed) {
  std::vector<int32_t> indices(count);
  for (int64_t i = 0; i < count; ++i) indices[i] = static_cast<int32_t>(Random(seed).bits(i) % limit);
  return Tensor::from(indices);
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  const std::vector<float> a = actual.floats();
  const std::vector<float> b = expected.floats();
  if (a.size() != b.size()) return NAN;
  double distance = 0;
  double size = 0;
  for (const float *x = a.data(), *y = b.data(), *end = x + a.size(); x != end; ++x, ++y) {
    distance += (double{*x} - *y) * (double{*x} - *y);
    size += double{*y} * *y;
  }
  return std::sqrt(distance / (size == 0 ? 1 : size));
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

Prepared move_to(Prepared x, Device device) {
  for (Tensor* tensor : {&x.values, &x.block_scales, &x.row_scales, &x.source}) *tensor = tensor->to(device);
  return x;
}

Epilogue move_to(Epilogue epilogue, Device device) {
  Residual& residual = epilogue.residual;
  for (Tensor* tensor : {&epilogue.bias, &epilogue.branch_input, &epilogue.branch_weight, &residual.base,
                         &residual.gate, &residual.table_rows}) {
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
  context_ = std::make_unique<Context>(options());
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
