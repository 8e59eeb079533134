// The blocks that share a row: its owner, which has rank 0, and helpers.
#pragma once
#include "device/lanes.cuh"

constexpr int MOST_BLOCKS = 16;

struct Team {
  int row, rank, size;
  int first_helper;  // outside a cluster, where their numbers are adjacent

  // The slots that each block takes of a row, in whole warps' vectors. The margin is above the division's error.
  DEVICE int share(int end) const { return int(__fdividef(end - 1, size) * (1 + 0x1p-20f)) + 128 & ~127; }
};
