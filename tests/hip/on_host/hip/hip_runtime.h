// One block of an AMD GPU on the host: a thread for each lane, and every wavefront in step at its permutes.
#pragma once

#include <algorithm>
#include <barrier>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

namespace emulated {

struct Wavefront {
  explicit Wavefront(unsigned lanes) : step(lanes) {}

  std::barrier<> step;
  int offered[64] = {};  ///< a lane that does not run gives 0
};

struct Index {
  unsigned x;
};

inline thread_local Index thread_index, block_size;
inline thread_local unsigned width;
inline thread_local Wavefront* wavefront;
inline thread_local std::barrier<>* block;

/// ds_bpermute_b32: `address` is four times the lane to read, modulo the width.
inline int permute(int address, int value) {
  wavefront->offered[thread_index.x % width] = value;
  wavefront->step.arrive_and_wait();
  const int received = wavefront->offered[address / 4 % width];
  wavefront->step.arrive_and_wait();
  return received;
}

inline void run_block(unsigned threads, unsigned wavefront_width, const std::function<void()>& kernel) {
  std::barrier<> whole(threads);
  std::deque<Wavefront> wavefronts;
  for (unsigned first = 0; first < threads; first += wavefront_width)
    wavefronts.emplace_back(std::min(wavefront_width, threads - first));
  std::vector<std::jthread> lanes;
  for (unsigned index = 0; index < threads; ++index) {
    lanes.emplace_back([&, index] {
      thread_index = {index}, block_size = {threads}, width = wavefront_width;
      wavefront = &wavefronts[index / wavefront_width], block = &whole;
      kernel();
    });
  }
}

}  // namespace emulated

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define threadIdx emulated::thread_index
#define blockDim emulated::block_size
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() emulated::block->arrive_and_wait()
#define __lane_id() (emulated::thread_index.x % emulated::width)
#define __builtin_amdgcn_ds_bpermute emulated::permute
#define __uint_as_float halfbyte::from_bits

struct float2 {
  float x, y;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
