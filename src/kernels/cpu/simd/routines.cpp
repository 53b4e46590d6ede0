#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {

const Routines kRoutines{prepare,         find_amax,  convert,  rotate_rows, add_residual,
                         transform_heads, pack_input, multiply, attend};

}  // namespace halfbyte::kernels::cpu::HB_ISA
