#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "core/context.h"
#include "kernels/operands.h"
#include "nn/kronecker.h"

namespace halfbyte {
struct Window;
}  // namespace halfbyte

namespace halfbyte::interop {
class FlatLinear;
}  // namespace halfbyte::interop

namespace halfbyte::nn {

struct TensorSpec;

/// `wanted` if `w` takes it. Otherwise `wide`, except that ConvRot answers int8-block with its own int8.
Recipe nearest_recipe(const QuantMatrix& w, Recipe wanted);

/// How a layer rounds its input at the options' precision. `w` may lack its tensors. `has_rotation` is ParoQuant's.
Recipe recipe_for(const Options& options, const QuantMatrix& w, bool full_precision = false, bool has_rotation = false);

/// A LoRA, y += (x down^T) up^T, on the unquantised input. Its scale is in `down`'s global scales.
struct Lora {
  QuantMatrix down{};  ///< dense [rank, inputs]
  Tensor up{};         ///< [outputs, rank], in the activations' dtype
  /// LoKrs, which are added to the finished output. With only these, `down` and `up` are absent.
  std::vector<Kronecker> kroneckers{};
};

struct LayerOutput {
  Tensor y;
  Tensor input;
};

/// The gradients of a LoRA's factors, in f32. A backward pass adds to them. Absent for a LoRA that is not trained.
struct LoraGradient {
  Tensor down{};  ///< [rank, inputs], of the values before their scale
  Tensor up{};    ///< [outputs, rank]
};

/// One or more layers that read the same input, with their outputs side by side. Layers that agree in format and in
/// how they take their input become one matrix and run as one GEMM; each keeps its own global scale. Parts with
/// distinct rotations become partitions of that GEMM where they meet at a multiple of `kTileRows` outputs.
class Linear {
 public:
  Linear() = default;
  /// `parts` are on the host, and so is the layer until `move_to`. The recipe follows the context's precision.
  Linear(Context& ctx, const std::vector<LinearWeights>& parts);

  int64_t inputs() const { return groups_.at(0).matrix.cols; }
  int64_t outputs() const { return outputs_; }
  /// The distinct recipes of the parts.
  std::vector<Recipe> recipes() const;
  /// How many rotated copies of the input the layer makes. Neighbours with equal rotations share one.
  int64_t distinct_rotations() const;
  /// The same layer, sharing its weights, with the `nearest_recipe` for the parts that quantise their input.
  Linear with_recipe(Recipe recipe) const;
  /// The same layer, which shows `watch` the `coarseness` of each int8-hadamard input before it writes any output.
  Linear watched(std::function<void(const Tensor&)> watch) const;
  /// The table's entries for the parts; null unless a `Loader` has read them.
  const std::vector<TensorSpec>* specs() const { return specs_.get(); }
  void set_specs(std::shared_ptr<const std::vector<TensorSpec>> specs) { specs_ = std::move(specs); }
  bool has_lora() const { return static_cast<bool>(lora_.up); }
  /// The layer's one matrix if there is no more to it and its input stays as it is, and otherwise null.
  const QuantMatrix* bare_matrix() const;
  /// `lora` is on the device that the layer runs on. An empty one removes it.
  void set_lora(const Lora& lora);

  /// The base layer's tensors, for moving or streaming it.
  std::vector<Tensor*> tensors();
  int64_t bytes() const;
  void move_to(Device device);

  /// The layer's output in x's dtype, or in `out` if that is given.
  Tensor operator()(Context& ctx, const RowSource& x, const Tensor& out = {}) const;
  /// The output, and the rows of x from the pass that prepares them, for a layer that reads them as they are.
  LayerOutput keeping_input(Context& ctx, const RowSource& x, const Tensor& out = {}) const;
  /// The outputs of this layer and of `other`, from one pass over x where both take their input alike.
  std::array<Tensor, 2> beside(Context& ctx, const Linear& other, const RowSource& x) const;
  /// `residual` applied to the output. `out` may be the residual's base.
  Tensor add_to(Context& ctx, const Residual& residual, const RowSource& x, const Tensor& out = {}) const;
  /// silu(gate) * value of the output [gate | value]: computed in the GEMM's epilogue where the kernels can and
  /// `Fusions::swiglu` allows, and otherwise left for the next layer's input pass.
  RowSource swiglu(Context& ctx, const RowSource& x) const;
  /// `ops::convolve_f16`, for one dense layer of f16.
  Tensor convolve_f16(Context& ctx, const Tensor& x, const Window& window, const Tensor& base) const;

  /// The gradient of the input, given that of the output. The weights are frozen, and rounding the input counts as the
  /// identity. The LoRA's own go to `gradient`, for which alone the rows `x` are read.
  Tensor backward(Context& ctx, const Tensor& dy, const RowSource& x = {}, const LoraGradient& gradient = {}) const;

  /// The input as the first part takes it.
  Prepared prepare(Context& ctx, const RowSource& x) const;

 private:
  friend class interop::FlatLinear;

  struct Group {
    QuantMatrix matrix;
    InputForm form;
    Tensor bias;

    /// ConvRot's rotation of the input is a pass of its own.
    bool rotates_apart() const { return matrix.rotation_group != 0 && !shares_rotation(matrix, form.recipe); }
  };
  /// The prepared input of one GEMM, and its epilogue so far.
  struct Call {
    Prepared x;
    Epilogue epilogue;
  };

  bool is_one_gemm() const { return groups_.size() == 1 && !groups_[0].rotates_apart() && lora_.kroneckers.empty(); }
  bool reads_rows_as_they_are() const;
  /// The layer in one launch that computes x too; a LoRA's first factor takes another. y is absent, with nothing
  /// written, unless there is a kernel for that.
  LayerOutput try_one_launch(Context& ctx, const RowSource& x, Epilogue epilogue, const Tensor& out,
                             bool keeps_input = false) const;
  /// The group's form for an input that goes straight to its GEMM.
  InputForm gemm_form(const Group& group, bool keeps_input = false) const;
  Prepared prepare_for(Context& ctx, const Group& group, const RowSource& x, const InputForm& form) const;
  void show_watch(const Prepared& x) const;
  /// The bias, and the LoRA on the source of x.
  Epilogue begin_epilogue(Context& ctx, const Prepared& x) const;
  Call begin_gemm(Context& ctx, const RowSource& x, bool keeps_input = false) const;
  Tensor run_groups(Context& ctx, const Tensor& x, Tensor out) const;
  /// The epilogue that adds the LoRA's share to the input's gradient.
  Epilogue lora_backward(Context& ctx, const Tensor& dy, const RowSource& x, const LoraGradient& gradient) const;

  std::vector<Group> groups_;
  int64_t outputs_ = 0;
  Lora lora_;
  std::shared_ptr<const std::vector<TensorSpec>> specs_;
  std::function<void(const Tensor&)> watch_;
};

}  // namespace halfbyte::nn
