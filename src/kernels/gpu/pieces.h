// Cutting a GEMM into pieces, so that its scratch memory is bounded.
#pragma once

#include <algorithm>

#include "kernels/operands.h"

namespace halfbyte::kernels {

constexpr int64_t kRowScratchBytes = int64_t{96} << 20;
/// Bounds what a GEMM takes beside an expanded weight: widened rows, sums and cuBLASLt's workspace.
constexpr int64_t kGemmScratchBytes = int64_t{256} << 20;

inline int64_t rows_within(int64_t bytes, int64_t row_bytes) {
  constexpr int64_t kWholeTiles = 256;
  return std::max(kWholeTiles, bytes / row_bytes / kWholeTiles * kWholeTiles);
}

/// Rows whose 32-bit sums, and those of the LoRA, fit the scratch buffer.
inline int64_t rows_per_sums(int64_t outputs, const Epilogue& epilogue) {
  return rows_within(kRowScratchBytes, outputs * (epilogue.lora_input ? 8 : 4));
}

inline Epilogue for_rows(Epilogue epilogue, int64_t begin, int64_t end) {
  epilogue.lora_input = epilogue.lora_input.slice_rows(begin, end);
  epilogue.residual.base = epilogue.residual.base.slice_rows(begin, end);
  epilogue.residual.table_rows = epilogue.residual.table_rows.slice_rows(begin, end);
  return epilogue;
}

inline Epilogue for_outputs(Epilogue epilogue, int64_t begin, int64_t end) {
  epilogue.bias = epilogue.bias.slice_rows(begin, end);
  epilogue.lora_weight = epilogue.lora_weight.slice_rows(begin, end);
  epilogue.residual.base = epilogue.residual.base.slice_cols(begin, end);
  epilogue.residual.gate = epilogue.residual.gate.slice_cols(begin, end);
  return epilogue;
}

}  // namespace halfbyte::kernels
