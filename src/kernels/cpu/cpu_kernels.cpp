#include "kernels/cpu/cpu_kernels.h"

#include "kernels/cpu/driver.h"

namespace halfbyte::kernels {

const Kernels& cpu_kernels() {
  static const cpu::Cpu kCpu;
  return kCpu;
}

}  // namespace halfbyte::kernels
