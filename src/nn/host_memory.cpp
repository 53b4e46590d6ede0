#include "nn/host_memory.h"

namespace halfbyte::nn {

Tensor host_memory_for(Device device, int64_t bytes) {
  if (!device.is_gpu()) return Tensor::empty({bytes}, DType::u8);
  const std::shared_ptr<void> pinned = gpu::allocate_pinned(bytes);
  return Tensor::wrap(pinned.get(), {bytes}, DType::u8, Device::cpu(), pinned);
}

}  // namespace halfbyte::nn
