// How the blocks of a persistent GEMM share its tiles.
#pragma once

#include <algorithm>

#include "core/scalar.h"

namespace halfbyte::kernels {

/// Workers take whole tiles in turn. The tiles of a last wave that would leave workers idle are cut instead: their
/// windows of columns, one after another, are dealt out in equal runs to the first `sharers` workers.
struct StreamK {
  /// Windows `first` to `first + count` of a tile.
  struct Segment {
    int tile, first, count;
  };

  /// A tile's sharers are neighbours and wait only for each other. Blocks start in order, so a launch that shares the
  /// GPU with others has at most this many waiting for one that has not started.
  static constexpr int kMostSharersOfTile = 16;

  int workers;
  int windows;  ///< of a tile
  int whole_tiles;
  int shared_windows;  ///< of all the later tiles
  int sharers;         ///< at least one for each shared tile, at most one for each of their windows

  HB_HD bool is_shared(int tile) const { return tile >= whole_tiles; }
  HB_HD int first_window_of(int worker) const {
    return worker < sharers ? worker * shared_windows / sharers : shared_windows;
  }
  HB_HD int worker_of(int tile, int window) const {
    return (((tile - whole_tiles) * windows + window + 1) * sharers - 1) / shared_windows;
  }
  /// Numbers the shared segments, below `2 * workers`. Those of one tile are neighbours.
  HB_HD int slot(int worker, int tile) const { return worker + tile - whole_tiles; }

  /// A worker's segments in order. The shared ones, two at most, come first, so that their sums are there in time.
  class Walk {
   public:
    HB_HD Walk(const StreamK& plan, int worker)
        : window_(plan.first_window_of(worker)), end_(plan.first_window_of(worker + 1)), whole_tile_(worker) {}

    HB_HD bool next(const StreamK& plan, Segment& segment) {
      if (window_ < end_) {
        const int first = window_ % plan.windows;
        segment = {plan.whole_tiles + window_ / plan.windows, first, std::min(plan.windows - first, end_ - window_)};
        window_ += segment.count;
        return true;
      }
      segment = {whole_tile_, 0, plan.windows};
      whole_tile_ += plan.workers;
      return segment.tile < plan.whole_tiles;
    }

   private:
    int window_, end_, whole_tile_;
  };
};

/// What a plan costs, in clocks.
struct StreamKCosts {
  double window;            ///< for a worker alone
  double window_of_memory;  ///< for the memory that all workers share
  double exchange;          ///< of one segment's sums
};

struct PricedStreamK {
  StreamK plan;
  double clocks;
};

/// The cheapest plan for at most `workers`.
PricedStreamK plan_stream_k(int tiles, int windows, int workers, const StreamKCosts& costs);

}  // namespace halfbyte::kernels
