#pragma once

#include "kernels/vae.h"
#include "nn/linear.h"

namespace halfbyte::nn {

/// A bound on what one `convolve` takes from the arena beside its result.
constexpr int64_t kConvolutionScratchBytes = int64_t{288} << 20;

/// A convolution's weights as the matrix that `convolve` multiplies by: f32 [outputs, taps * inputs].
/// kernel: host floats [outputs, inputs, taps...]
Tensor kernel_matrix(const Tensor& kernel, ThreadPool& threads);

/// A transposed convolution that multiplies the length by `stride` is an ordinary one with `stride` times the outputs,
/// each row of whose result is that many positions. This gives its kernel, whose taps are odd in number and centred.
/// kernel: host f32 [inputs, outputs, taps], where taps - stride is even and not negative
Tensor untransposed_kernel(const Tensor& kernel, int64_t stride, ThreadPool& threads);

/// Scales each row of the host f32 tensor `directions` to its length in `lengths`, in place: weight normalisation.
void set_row_lengths(const Tensor& directions, const Tensor& lengths, ThreadPool& threads);

/// `layer` on the window of each output, a bounded number of rows at a time, plus `base` unless that is absent.
/// x: [items * window.inputs(), inputs]  result, base: [items * window.outputs(), outputs]
Tensor convolve(Context& ctx, const Linear& layer, const Tensor& x, const Window& window, const Tensor& base = {});

}  // namespace halfbyte::nn
