// What a share tells merge_shares.cu about the run that it begins in the middle of.
#pragma once
#include "device/basics.cuh"

struct alignas(16) Continued {
  u32 row, rows;        // it has no rows if there is no such run
  u32 shares, earlier;  // that continue it; and of those, the ones before this
};
