// The blocks that share a row: its owner, which has rank 0, and helpers whose numbers are adjacent.
#pragma once
#include "device/lanes.cuh"

constexpr int MOST_BLOCKS = 16;

struct Team {
  int row, rank, size, first_helper;

  // The slots that each block takes of a row, in whole warps' vectors. The margin is above the division's error.
  DEVICE int share(int end) const { return int(__fdividef(end - 1, size) * (1 + 0x1p-20f)) + 128 & ~127; }
};
