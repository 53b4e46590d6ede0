#pragma once

#include "kernels/hyper_connections.h"

namespace halfbyte::ops {

struct Collapsed {
  Tensor x;       ///< [rows, width]
  Tensor mixing;  ///< f32 [rows, mixing_size], or absent
};

/// A block's input from `streams` X [rows, n * width], in f32 with one rounding. With z = projection rms(X), in parts
/// of n, n and n * n values that each have their own scale and base:
///
///   x    = sum_i (sigmoid(z1[i]) + eps) X[i]
///   post = 2 sigmoid(z2)
///   M    = softmax over j of z3[i, j], plus eps; then its columns and rows are normalised in turn, columns first and
///          last, `rounds` times for the columns
Collapsed collapse_streams(Context& ctx, const Tensor& streams, const HyperConnection& connection);

/// The streams after a block whose output is y: X'[j] = post[j] y + sum_i M[i, j] X[i], in f32 with one rounding.
Tensor spread_over_streams(Context& ctx, const Tensor& streams, const Tensor& y, const Tensor& mixing);

}  // namespace halfbyte::ops
