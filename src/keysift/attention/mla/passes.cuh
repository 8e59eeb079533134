// Two passes that share a row among many blocks, and still give the bits of one block: see invariant.cuh.
// mla_weights.cu divides the tokens. mla_sums.cu divides the dimensions, and each of its blocks goes through all tiles
// in order. Both grids are parts x blocks of heads x rows. They leave a row with a long window to mla_wide.cu.
#pragma once
#include "attention/mla/slices.cuh"

// What the first pass hands to the second.
struct Handover {
  struct Tile {
    OwnWeights::Words words;
    OwnWeights::Softmaxes alone;
  };

  Tile* data;  // [rows, blocks of heads, tiles]
  i64 tiles;

  DEVICE Tile& operator[](u32 tile) const { return data[(blockIdx.z * gridDim.y + blockIdx.y) * u32(tiles) + tile]; }
};
