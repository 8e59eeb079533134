// A persistent block takes rows in turn. The grid is blocks of WIDE heads x rows, and a block's rows are as far apart
// as the grid is long.
#pragma once
#include "attention/mla/latents.cuh"

struct Turns {
  const Rows& rows;

  DEVICE static u32 row(u32 turn) { return blockIdx.y + turn * gridDim.y; }
  DEVICE static u32 first_head() { return blockIdx.x * WIDE; }
  DEVICE bool has(u32 turn) const { return row(turn) < u32(rows.count); }
};
