// Repacking is a transpose of each tile. Experts that stream go through it on every use.
#include "kernels/repack.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/cpu.h"

namespace halfbyte::kernels::cpu {
namespace {

/// Rows lie a power of two apart, and so would push each other out of the cache: each line is used up at once.
template <int kWords>
void move_words(const uint32_t* stored, int64_t row_words, uint32_t* tile) {
  for (int row = 0; row < kTileRows; ++row, stored += row_words) {
    for (int word = 0; word < kWords; ++word) tile[word * kTileRows + row] = stored[word];
  }
}

void move_codes(const Repacking& work, int64_t first_row) {
  constexpr int kLineWords = 16;
  constexpr int kTileWords = kTileCols / kCodesPerWord;
  const int64_t row_words = work.layout.cols / kCodesPerWord;
  const uint32_t* stored = work.stored_codes + first_row * row_words;
  uint32_t* tile = work.codes + work.layout.word_index(first_row, 0);
  int64_t word = 0;
  for (; word + kLineWords <= row_words; word += kLineWords)
    move_words<kLineWords>(stored + word, row_words, tile + word * kTileRows);
  for (; word < row_words; word += kTileWords)
    move_words<kTileWords>(stored + word, row_words, tile + word * kTileRows);
  if (work.high_nibble_first)
    std::transform(tile, tile + row_words * kTileRows, tile, [](uint32_t codes) { return io::swap_nibbles(codes); });
}

void move_scales(const Repacking& work, int64_t first_row) {
  const int64_t blocks = work.layout.blocks_per_row;
  uint8_t* tile = work.scales + work.layout.fp4_scale_index(first_row, 0);
  const uint8_t* stored = work.stored_scales;
  const bool swizzled = work.swizzled;
  for (int64_t row = 0; row < kTileRows; ++row) {
    for (int64_t block = 0; block < blocks; ++block) {
      tile[block * kTileRows + row] =
          stored[swizzled ? io::swizzled_index(first_row + row, block, blocks) : (first_row + row) * blocks + block];
    }
  }
  const uint8_t magnitude = work.layout.format == Format::nvfp4 ? 0x7F : 0xFF;
  std::array<uint8_t, kTileRows> largest{};
  for (int64_t block = 0; block < blocks; ++block) {
    for (int row = 0; row < kTileRows; ++row)
      largest[row] = std::max<uint8_t>(largest[row], tile[block * kTileRows + row] & magnitude);
  }
  for (int row = 0; row < kTileRows; ++row) work.finish(first_row + row, largest[row]);
}

}  // namespace

void Cpu::repack(Context& ctx, const Repacking& work) const {
  const int64_t tiles = work.layout.rows / kTileRows;
  ctx.threads().run(work.count * tiles, [&](int64_t task, int /*worker*/) {
    const Repacking one = work.of(task / tiles);
    move_codes(one, task % tiles * kTileRows);
    move_scales(one, task % tiles * kTileRows);
  });
}

}  // namespace halfbyte::kernels::cpu
