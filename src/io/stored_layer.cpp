#include "io/stored_layer.h"

#include "io/byte_order.h"

namespace halfbyte::io {

std::vector<std::string> StoredLayer::tensors() const {
  std::vector<std::string> names{codes, block_scales, global_scales, codebook, input_scale, bias, pre_quant_scale};
  std::erase(names, "");
  names.insert(names.end(), others.begin(), others.end());
  return names;
}

Shape StoredLayer::stacked(Shape shape) const {
  if (info.experts > 0) shape.insert(shape.begin(), info.experts);
  return shape;
}

Shape StoredLayer::block_scale_shape() const {
  if (swizzled) return swizzled_shape(stored_rows, blocks_per_row());
  const int64_t rows = ceil_div(stored_rows, block_rows);
  return transposed ? Shape{blocks_per_row(), rows} : Shape{rows, blocks_per_row()};
}

}  // namespace halfbyte::io
