// The streams that let several contexts, on several threads, share a card.
#pragma once

#include "core/gpu.h"

namespace halfbyte::gpu {

/// Blocks of a split product wait for each other, and more such launches at once could fill the card with blocks that
/// all wait. See `StreamK::kMostSharersOfTile`.
constexpr int kMostWorkStreams = 4;

/// A stream for a context's kernels. Beyond `kMostWorkStreams` on one card, contexts share them.
Stream work_stream(int index);

/// A stream that is not ordered against the default one, whose use by any thread would end a recording on an ordinary
/// stream.
Stream make_stream_apart(int index);

}  // namespace halfbyte::gpu
