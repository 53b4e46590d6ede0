// From the names that a dialect claims to a checked layer, by types and shapes alone.
#pragma once

#include "io/declarations.h"
#include "io/stored_layer.h"

namespace halfbyte::io {

/// Sets the format and the stored sizes, and empties the names of tensors that the format does not have.
/// A claim puts the layer's first scale in `block_scales`, whatever it turns out to be.
void measure(const TensorFiles& files, const Declarations& declared, StoredLayer& layer);

/// True if a microscaled layer's block scales have the shape that they would have in that order.
bool block_scales_fit(const TensorFiles& files, StoredLayer layer, bool swizzled);

/// Once the byte order is set: checks the remaining shapes, finds the true size and counts the bytes.
void complete(const TensorFiles& files, const Declarations& declared, StoredLayer& layer);

}  // namespace halfbyte::io
