// Prefix sums over a block, always added in the same order.
#pragma once
#include "device/lanes.cuh"

struct Counts {
  int before_warp, in_warp, in_block;

  // What earlier threads counted, if this one's count was `own`.
  DEVICE int before(int own) const { return before_warp + sum_through_lane(own) - own; }
};

// Adds up a count over the block, with one barrier. Calls alternate between two buffers, so none waits for the last
// one's readers.
template <int WARPS>
struct BlockCounter {
  using Shared = int[2][32];

  Shared& totals;
  int parity = 0;

  DEVICE Counts operator()(int count) {
    const int in_warp = __reduce_add_sync(ALL_LANES, count);
    if constexpr (WARPS == 1) {
      __syncwarp();
      return {0, in_warp, in_warp};
    }
    put(in_warp);
    __syncthreads();
    return get(in_warp);
  }

  // The same in steps, with barriers between them.
  DEVICE void put(int in_warp) {
    parity ^= 1;
    if (lane_id() == 0) totals[parity][warp_id()] = in_warp;
  }
  DEVICE void add(int warp) const { atomicAdd(&totals[parity][warp], 1); }
  DEVICE Counts get(int in_warp) const {
    const int total = lane_id() < WARPS ? totals[parity][lane_id()] : 0;
    return {__reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? total : 0), in_warp,
            __reduce_add_sync(ALL_LANES, total)};
  }
};
