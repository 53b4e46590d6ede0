#include "core/error.h"
#include "kernels/fallback.h"
#include "kernels/gpu/sm80/cublas.h"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels {
namespace {

// Above this, decoding the weight once for every 32 rows costs more than expanding it. Measured on an H100.
constexpr int64_t kMostPackedRows = 128;
// Multiply-adds. The library declines some small ragged shapes, where the generic product costs nothing worth a
// message.
constexpr int64_t kNoticeableProduct = int64_t{1} << 32;

}  // namespace

bool Sm80::reads_packed(const Prepared& x, const QuantMatrix& w) {
  return is_fp4(w.format) && x.rows <= kMostPackedRows && operand_dtype(x) == DType::bf16;
}

void Sm80::linear(Context& ctx, const Product& product) const {
  if (reads_packed(product.x, product.w)) return sm80::packed_product(ctx, product);
  Generic::linear(ctx, product);
}

bool Sm80::fuses(Context& /*ctx*/, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) const {
  return reads_packed(x, w) && (!epilogue.swiglu || w.rows / 2 % kTileRows == 0);
}

void Sm80::dense_product(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                         const Tensor& out) const {
  const bool is_product_alone =
      epilogue.is_plain() && !epilogue.bias && !epilogue.branch_input && !x.scales && !w.scales;
  if (is_product_alone && cublas::try_multiply(ctx, x.values, w.values, out)) return;
  Generic::dense_product(ctx, x, w, epilogue, out);
}

void Sm80::multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  if (cublas::try_multiply(ctx, a, b, sums)) return;
  if (sums.size() * a.cols() >= kNoticeableProduct) {
    fall_back(ctx, "a dense product",
              cat("cuBLASLt has no ", name_of(a.dtype()), " kernel for ", a.rows(), " rows, ", b.rows(),
                  " outputs and ", a.cols(), " inputs; another --precision may be much faster"),
              "the generic product");
  }
  Generic::multiply(ctx, a, b, sums);
}

}  // namespace halfbyte::kernels
