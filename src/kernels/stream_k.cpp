#include "kernels/stream_k.h"

namespace halfbyte::kernels {
namespace {

double wave_clocks(int64_t windows, int active_workers, const StreamKCosts& costs) {
  constexpr double kUnhidden = 0.15;  // of the shorter of arithmetic and reading
  const auto [shorter, longer] = std::minmax({costs.window, active_workers * costs.window_of_memory});
  return static_cast<double>(windows) * (longer + kUnhidden * shorter);
}

}  // namespace

PricedStreamK plan_stream_k(int tiles, int windows, int workers, const StreamKCosts& costs) {
  constexpr int kSharersPerRead = 8;
  constexpr double kReadClocks = 800;
  const int rest = tiles % workers;
  const double full_waves = wave_clocks(int64_t{tiles / workers} * windows, workers, costs);
  PricedStreamK best{{std::min(tiles, workers), windows, tiles, 0, 0},
                     full_waves + wave_clocks(rest > 0 ? windows : 0, rest, costs)};
  for (int sharers = rest + 1; sharers <= std::min(workers, rest * std::min(windows, StreamK::kMostSharersOfTile));
       ++sharers) {
    const int segments = sharers % rest == 0 ? 1 : 2;
    const auto reads = static_cast<double>(ceil_div(ceil_div(sharers, rest), kSharersPerRead));
    const double clocks = full_waves + wave_clocks(ceil_div(int64_t{rest} * windows, sharers), sharers, costs) +
                          segments * (costs.exchange + reads * kReadClocks);
    if (clocks < best.clocks)
      best = {{tiles > workers ? workers : sharers, windows, tiles - rest, rest * windows, sharers}, clocks};
  }
  return best;
}

}  // namespace halfbyte::kernels
