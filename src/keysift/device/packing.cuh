// A call whose rows might need several pieces of scratch has two sets of launches, of which pack_rows.cu lets one work:
// PACKED ones if all rows fit in one piece at their real lengths, and otherwise the SPARE ones. See packing.py.
#pragma once
#include "device/warp.cuh"

struct Packing {
  const int *fits, *origins;

  // Where column 0 of a row would lie, for one key head.
  DEVICE int origin(u32 unit) const { return PACKED ? origins[unit] : 0; }

  // For the first PACKED launch, in the place of its wait. Until then it may read whatever pack_rows.cu does not write.
  DEVICE bool wait_for_plan() const {
    wait_for_earlier_kernel();
    let_next_kernel_start();
    return *fits;
  }

  // For any later launch, at its start. An idle one holds up no other, but for one block that keeps them in order.
  DEVICE bool leaves_idle() const {
    if (!(PACKED || SPARE) || bool(*fits) == PACKED) return false;
    let_next_kernel_start();
    if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_earlier_kernel();
    return true;
  }
};
