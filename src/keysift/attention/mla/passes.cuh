// Two passes that share a row among many blocks, and still give the bits of one block: see invariant.cuh.
// mla_weights.cu divides the tokens. mla_sums.cu divides the dimensions, and each of its blocks goes through all tiles
// in order. Both grids are parts x blocks of heads x rows.
#pragma once
#include "attention/mla/wide.cuh"
#include "device/lanes.cuh"

static_assert(INVARIANT && !EXTRA && !MIXED && !BALANCED);

// What the first pass hands to the second: for each tile, the `Weights` of a warpgroup's threads.
struct Handover {
  struct Tile {
    uint4 words[4][WARPGROUP];
    Softmax alone[WARPGROUP];

    DEVICE void put(const Weights& x) {
      const u32 *from = x.words, own = threadIdx.x % WARPGROUP;
#pragma unroll
      for (int i = 0; i < 4; i++, from += 4) words[i][own] = {from[0], from[1], from[2], from[3]};
      alone[own] = x.alone;
    }
    DEVICE Weights get() const {
      Weights x;
      u32 *to = x.words, own = threadIdx.x % WARPGROUP;
#pragma unroll
      for (int i = 0; i < 4; i++, to += 4) {
        const uint4 four = words[i][own];
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      }
      x.alone = alone[own];
      return x;
    }
  };

  Tile* data;  // [rows, blocks of heads, tiles]
  i64 tiles;

  DEVICE Tile& operator[](u32 tile) const { return data[(blockIdx.z * gridDim.y + blockIdx.y) * u32(tiles) + tile]; }
};
