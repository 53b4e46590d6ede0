#include "kernels/shuffle_plan.h"

#include <array>
#include <cmath>

namespace halfbyte::kernels {
namespace {

constexpr int kSlots = kRotationGroup / 2;

/// One round of one group, by channel: v[i] becomes cosine[i] v[i] + sine[i] v[partner[i]].
struct Round {
  std::array<uint8_t, kRotationGroup> partner;
  std::array<float, kRotationGroup> cosine, sine;
};

/// Slot s belongs to lane s / 2.
struct Slots {
  std::array<uint8_t, kSlots> kept, sent;
};

Round read_round(const uint8_t* pairs, const float* turns) {
  Round round{};
  for (int k = 0; k < kRotationGroup; ++k) {
    const int i = pairs[k];
    round.partner[i] = pairs[k ^ 1];
    round.cosine[i] = turns[k & ~1];
    round.sine[i] = k % 2 == 0 ? turns[k + 1] : -turns[k];
  }
  return round;
}

/// Which slots must exchange their two results so that each pair of `next` has one kept and one sent value.
std::array<bool, kSlots> choose_exchanges(const Slots& slots, const Round& next) {
  std::array<uint8_t, kRotationGroup> slot_of{};
  for (int s = 0; s < kSlots; ++s) slot_of[slots.kept[s]] = slot_of[slots.sent[s]] = s;
  std::array<bool, kSlots> exchanges{};
  std::array<bool, kSlots> seen{};
  for (int start = 0; start < kSlots; ++start) {
    for (int sent = slots.sent[start]; !seen[slot_of[sent]];) {
      const int s = slot_of[sent];
      seen[s] = true;
      exchanges[s] = slots.sent[s] != sent;
      sent = next.partner[exchanges[s] ? slots.sent[s] : slots.kept[s]];
    }
  }
  return exchanges;
}

/// Spreads the 64 moves over two shuffles so that each lane sends once and receives once in either.
void plan_move(Slots& slots, const Round& next, int round, ShufflePlan& route) {
  std::array<uint8_t, kRotationGroup> sender_of{};
  std::array<uint8_t, kSlots> source{};
  std::array<uint8_t, kSlots> target{};
  for (int s = 0; s < kSlots; ++s) sender_of[slots.sent[s]] = s;
  for (int s = 0; s < kSlots; ++s) {
    slots.sent[s] = next.partner[slots.kept[s]];
    source[s] = sender_of[slots.sent[s]];
    target[source[s]] = s;
  }
  std::array<bool, kShuffleLanes> seen{};
  for (int start = 0; start < kSlots; start += 2) {
    for (int first = start; !seen[first / 2]; first = target[source[first ^ 1] ^ 1]) {
      seen[first / 2] = true;
      route.moves[first / 2][round] |= source[first] / 2 | source[first ^ 1] / 2 << ShufflePlan::kSecondLaneShift |
                                       (first % 2 == 1 ? ShufflePlan::kSwapReceived : 0);
      if (source[first] % 2 == 1) route.moves[source[first] / 2][round] |= ShufflePlan::kSwapSent;
    }
  }
}

// A turn cannot exchange its results, but it can give (sent, -kept). So registers hold channels up to a sign, which
// later turns take into their coefficients. Which sign each has at the end is free if the scales make up for it.
void plan_turns(const std::array<Round, kMostRotationRounds>& rounds,
                const std::array<Slots, kMostRotationRounds>& before,
                const std::array<std::array<bool, kSlots>, kMostRotationRounds>& exchanges, const float* scales,
                ShufflePlan& route) {
  std::array<float, kRotationGroup> sign{};
  sign.fill(1);
  for (int r = kMostRotationRounds - 1; r >= 0; --r) {
    for (int s = 0; s < kSlots; ++s) {
      const int kept = before[r].kept[s];
      const int sent = before[r].sent[s];
      const float cosine = rounds[r].cosine[kept];
      const float sine = rounds[r].sine[kept] * sign[kept] * sign[sent];
      float* turn = route.turns[r][s / 2] + s % 2 * 2;
      turn[0] = exchanges[r][s] ? sine : cosine;
      turn[1] = exchanges[r][s] ? cosine : sine;
      if (exchanges[r][s]) sign[kept] = -sign[kept];
    }
  }
  for (int lane = 0; lane < kShuffleLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int channel = route.channels[lane][0][i];
      route.scales[lane][i] = scales[channel] * sign[channel];
    }
  }
}

void note_channels(const Slots& slots, int end, ShufflePlan& route) {
  for (int s = 0; s < kSlots; ++s) {
    route.channels[s / 2][end][s % 2 * 2] = slots.kept[s];
    route.channels[s / 2][end][s % 2 * 2 + 1] = slots.sent[s];
  }
}

ShufflePlan plan_group(const Rotations& rotations, int64_t partition, int64_t begin) {
  const int64_t cols = rotations.channel_scales.cols();
  std::array<Round, kMostRotationRounds> rounds{};
  for (int r = 0; r < kMostRotationRounds; ++r) {
    if (r < rotations.rounds()) {
      rounds[r] = read_round(rotations.pairs.row<uint8_t>(partition) + r * cols + begin,
                             rotations.turns.row<float>(partition) + r * cols + begin);
    } else {
      rounds[r].partner = rounds[r - 1].partner;
      rounds[r].cosine.fill(1);
    }
  }
  ShufflePlan route{};
  Slots slots{};
  for (int s = 0; s < kSlots; ++s) {
    slots.kept[s] = rotations.pairs.row<uint8_t>(partition)[begin + 2 * static_cast<int64_t>(s)];
    slots.sent[s] = rounds[0].partner[slots.kept[s]];
  }
  note_channels(slots, 0, route);
  std::array<Slots, kMostRotationRounds> before{slots};
  std::array<std::array<bool, kSlots>, kMostRotationRounds> exchanges{};
  for (int r = 1; r < kMostRotationRounds; ++r) {
    exchanges[r - 1] = choose_exchanges(slots, rounds[r]);
    for (int s = 0; s < kSlots; ++s) {
      if (exchanges[r - 1][s]) std::swap(slots.kept[s], slots.sent[s]);
    }
    plan_move(slots, rounds[r], r, route);
    before[r] = slots;
  }
  note_channels(slots, 1, route);
  plan_turns(rounds, before, exchanges, rotations.channel_scales.row<float>(partition) + begin, route);
  return route;
}

}  // namespace

Tensor plan_shuffles(const Rotations& rotations) {
  const int64_t groups = rotations.channel_scales.cols() / kRotationGroup;
  Tensor shuffles = Tensor::empty({rotations.partitions.count * groups, sizeof(ShufflePlan)}, DType::u8);
  for (int64_t index = 0; index < shuffles.rows(); ++index) {
    shuffles.data<ShufflePlan>()[index] = plan_group(rotations, index / groups, index % groups * kRotationGroup);
  }
  return shuffles;
}

}  // namespace halfbyte::kernels
