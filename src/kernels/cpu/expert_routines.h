// What the experts' driver asks of one instruction set. routines.h explains the split.
#pragma once

#include "kernels/cpu/routines.h"

namespace halfbyte::kernels::cpu {

/// An `ExpertSwiglu` and its operands.
struct SwigluArgs {
  Rows x;
  Rows out;
  int64_t cols;  ///< of `out`
  float limit;
  float alpha;
  float shift;
  bool interleaved;
};

/// One row of `ops::combine_experts`.
struct CombineArgs {
  Rows outputs;  ///< at the row's first pair
  const float* weights;
  int64_t choices;
  const void* shared;
  float shared_weight;
  void* out;
  int64_t cols;
};

struct ExpertRoutines {
  void (*swiglu)(const SwigluArgs& args, Range rows);
  void (*combine_row)(const CombineArgs& args);
};

namespace portable {
extern const ExpertRoutines kExpertRoutines;
}
namespace avx2 {
extern const ExpertRoutines kExpertRoutines;
}
namespace avx512 {
extern const ExpertRoutines kExpertRoutines;
}

}  // namespace halfbyte::kernels::cpu
