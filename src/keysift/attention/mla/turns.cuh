// A persistent block takes rows in turn. The grid is blocks of WIDE heads x rows, and a block's rows are as far apart
// as the grid is long. With the macro ALLOTTED, they are those that allot_pages.cu has listed.
#pragma once
#include "attention/mla/latents.cuh"

struct Turns {
  const Rows& rows;
  const int* listed;
  const u32 listed_count = ALLOTTED ? __shfl_sync(ALL_LANES, listed[0], 0) : 0;  // the shuffle shows that it is uniform

  DEVICE static u32 number(u32 turn) { return blockIdx.y + turn * gridDim.y; }
  DEVICE static u32 first_head() { return blockIdx.x * WIDE; }
  DEVICE bool has(u32 turn) const { return number(turn) < (ALLOTTED ? listed_count : u32(rows.count)); }
  DEVICE u32 row(u32 turn) const { return ALLOTTED ? listed[min(number(turn) + 1, listed_count)] : number(turn); }
};
