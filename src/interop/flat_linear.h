// A linear layer whose weights are one run of bytes, for a framework that owns, moves and saves them.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/json.h"
#include "nn/linear.h"

namespace halfbyte::interop {

/// What a layer's bytes mean. It holds no weights, so every call names them.
///
/// The bytes are the layer's tensors, each on a multiple of 256, then the layout as JSON text, then that text's length
/// as a little-endian u64. They are the same on every device. The bias stays outside.
class FlatLinear {
 public:
  struct Flat {
    Tensor bytes;  ///< u8
    std::string layout;
  };
  /// In the context's arena, and in order with its work. Rotations must be on the host.
  static Flat flatten(Context& ctx, const nn::Linear& layer);

  /// Throws for a layout of another version, or one whose tensors leave its bytes.
  explicit FlatLinear(const std::string& layout);

  int64_t inputs() const { return shell_.inputs(); }
  int64_t outputs() const { return shell_.outputs(); }
  /// The distinct formats and recipes of the parts, by name.
  Json describe() const;

  /// The layer, sharing `bytes`.  bias: f32 [outputs], or absent
  nn::Linear view(const Tensor& bytes, const Tensor& bias = {}) const;
  /// The input for `multiply`. It stays unquantised if the parts run as several GEMMs.
  Prepared prepare(Context& ctx, const Tensor& bytes, const RowSource& x) const;
  /// Rows of `dtype` that `prepare` gave on this device, of which only the three tensors need be set, times the layer.
  Tensor multiply(Context& ctx, const Tensor& bytes, const Tensor& bias, Prepared x) const;
  /// What `prepare` gives for no rows, on the host: the types and widths of its tensors, and its partitions.
  Prepared prepared_shape(Context& host, DType dtype) const;
  /// See `nn::Linear::backward`; this also takes layers with rotations.
  Tensor backward(Context& ctx, const Tensor& bytes, const Tensor& dy) const;
  /// The rows `ids` of the weight, in the context's dtype. The caller keeps them inside it.
  Tensor embed(Context& ctx, const Tensor& bytes, const Tensor& ids) const;
  /// Host f32 [outputs, inputs]; see `effective_weight`. `bytes` are on the host.
  Tensor dense(Context& host, const Tensor& bytes) const;

 private:
  /// One GEMM, and its rotations with their rounds reversed and turned back.
  struct Part {
    nn::Linear::Group group;
    Rotations inverse;
  };
  struct Place {
    size_t part;
    size_t slot;
    int64_t offset;
    DType dtype;
    Shape shape;
  };

  using Slots = std::array<std::pair<std::string_view, Tensor*>, 13>;

  static Slots slots_of(Part& part);
  static nn::Linear layer_of(std::vector<Part> parts);
  std::vector<Part> parts_in(const Tensor& bytes) const;

  std::vector<Part> parts_;  ///< without tensors
  nn::Linear shell_;         ///< likewise
  std::vector<Place> places_;
  int64_t bytes_ = 0;
};

}  // namespace halfbyte::interop
