// The layout of wgmma's operands in shared memory: rows of 128 bytes, swizzled, in a tile aligned to 1024 bytes.
#pragma once
#include "device/async.cuh"

enum class Operand { bf16, f16, e4m3 };

constexpr int WARPGROUP = 128;
constexpr int TILE_ROW_BYTES = 128;

// The offset of a row's 16-byte `piece`, 0 to 7. A box copy with the 128-byte swizzle writes the same layout.
DEVICE constexpr int swizzled(int row, int piece) { return row * TILE_ROW_BYTES + ((piece ^ row) & 7) * 16; }

// Names a tile to wgmma. One instruction sums over 32 bytes of each row or, transposed, over 16 rows.
struct Descriptor {
  u32 low, high;

  // The operand that lies `bytes` further on: 32 for the next step along the rows, 2048 for the next 16 rows.
  DEVICE Descriptor operator+(int bytes) const { return {low + (bytes >> 4), high}; }
  // For a loop. Each step's descriptor would otherwise be worked out ahead of it, or added up in 64 bits.
  DEVICE Descriptor opaque() const {
    u32 hidden = low;
    asm volatile("" : "+r"(hidden));
    return {hidden, high};
  }
  DEVICE u64 bits() const { return u64(high) << 32 | low; }
};

// A transposed operand wider than one row goes on in the tile `next_tile_bytes` further on.
DEVICE Descriptor describe(const void* tile, int next_tile_bytes = 16) {
  constexpr u32 SWIZZLE_128 = 1u << 30, EIGHT_ROWS = 8 * TILE_ROW_BYTES >> 4;
  return {(shared_address(tile) >> 4 & 0x3fff) | u32(next_tile_bytes >> 4) << 16, SWIZZLE_128 | EIGHT_ROWS};
}

// One step's operand with no swizzle: the first 16 bytes of each of its `rows`, and then the second 16 of each.
DEVICE Descriptor describe_halves(const void* halves, int rows) {
  return {(shared_address(halves) >> 4 & 0x3fff) | u32(rows) << 16, 8};
}
