#include "selftest/operands.h"

#include <cmath>

#include "core/error.h"
#include "core/random.h"
#include "core/thread_pool.h"
#include "kernels/recipes.h"

namespace halfbyte::selftest {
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
    case Format::int6:
    case Format::int4: {
      const bool is_int6 = format == Format::int6;
      return QuantMatrix::packed_int(
          format, random_bytes({rows, packed_row_bytes(format, cols)}, DType::u8, codes, 0, 256), global(0.01),
          random_bytes({rows, cols / 16}, DType::e4m3, blocks, is_int6 ? 0x38 : 0x58, 20),
          is_int6 ? Tensor() : blocks.normal_tensor({rows, kCodebookLevels}));
    }
    default:
      return QuantMatrix::dense(codes.normal_tensor({rows, cols}).to(DType::bf16));
  }
}

QuantMatrix as_convrot(QuantMatrix matrix) {
  matrix.rotation_group = kHadamardGroup;
  return matrix;
}

QuantMatrix without_block_scales(const QuantMatrix& fp8) {
  return QuantMatrix::eight_bit(fp8.format, fp8.codes, fp8.global_scales);
}

QuantMatrix decode_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed) {
  if (format == Format::dense) return QuantMatrix::dense(random_normal({rows, cols}, DType::bf16, seed));
  const QuantMatrix matrix = random_matrix(format, rows, cols, seed);
  return format == Format::fp8 ? without_block_scales(matrix) : matrix;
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

Prepared move_to(Prepared x, Device device) {
  for (Tensor* tensor : {&x.values, &x.block_scales, &x.row_scales, &x.source}) *tensor = tensor->to(device);
  return x;
}

Heads split_heads(const Tensor& qkv, int64_t query_heads, int64_t key_heads) {
  const int64_t head_dim = qkv.cols() / (query_heads + 2 * key_heads);
  const int64_t k_begin = query_heads * head_dim;
  const int64_t v_begin = k_begin + key_heads * head_dim;
  return {qkv.slice_cols(0, k_begin), qkv.slice_cols(k_begin, v_begin), qkv.slice_cols(v_begin, qkv.cols()), head_dim};
}

HeadTransform random_transform(int64_t rows, int64_t head_dim, int64_t pairs, bool has_norm, Device device) {
  HeadTransform transform{.eps = 1e-2F};
  if (has_norm) {
    transform.q_gain = random_normal({head_dim}, DType::f32, 1, 1).to(device);
    transform.k_gain = random_normal({head_dim}, DType::f32, 2, 1).to(device);
  }
  std::vector<float> rotation;
  for (const float angle : random_normal({rows, pairs}).floats())
    rotation.insert(rotation.end(), {std::cos(angle), std::sin(angle)});
  if (pairs > 0) transform.rotation = Tensor::from(rotation, {rows, pairs, 2}).to(device);
  return transform;
}

}  // namespace halfbyte::selftest
