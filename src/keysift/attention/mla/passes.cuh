// Two passes that share a row among many blocks, and still give the bits of one block: see invariant.cuh.
// mla_weights.cu divides the tokens. mla_sums.cu divides the dimensions, and each of its blocks goes through all tiles
// in order. Both grids are parts x blocks of heads x rows.
#pragma once
#include "attention/mla/slices.cuh"

// The macro HANDED_HEADS is 32 or 64: those of a block, rounded up.
constexpr u32 HANDING_THREADS = 2 * HANDED_HEADS;

// What the first pass hands to the second: for each tile, the `Weights` of the threads that have heads.
struct Handover {
  struct Tile {
    Weights::Words<HANDING_THREADS> words;
    Softmax alone[HANDING_THREADS];
  };

  Tile* data;  // [rows, blocks of heads, tiles]
  i64 tiles;

  DEVICE Tile& operator[](u32 tile) const { return data[(blockIdx.z * gridDim.y + blockIdx.y) * u32(tiles) + tile]; }
};
