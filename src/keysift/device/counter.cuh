// Prefix sums over a block, always added in the same order.
#pragma once
#include "device/lanes.cuh"

struct Counts {
  int before_warp, in_warp, in_block;

  // From each warp's count in shared memory, after a barrier.
  template <int BLOCK_WARPS>
  DEVICE static Counts of_warps(const int* by_warp, int in_warp) {
    const int own = lane_id() < BLOCK_WARPS ? by_warp[lane_id()] : 0;
    return {__reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? own : 0), in_warp, __reduce_add_sync(ALL_LANES, own)};
  }

  // What earlier threads counted, if this one's count was `own`.
  DEVICE int before(int own) const { return before_warp + sum_before_lane(own); }
};

// Adds up a count over the block, with one barrier. Calls alternate between two buffers, so none waits for the last
// one's readers.
template <int BLOCK_WARPS>
struct BlockCounter {
  using Shared = int[2][32];

  Shared& totals;
  int parity = 0;

  DEVICE Counts operator()(int count) {
    const int in_warp = __reduce_add_sync(ALL_LANES, count);
    if constexpr (BLOCK_WARPS == 1) {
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
  DEVICE Counts get(int in_warp) const { return Counts::of_warps<BLOCK_WARPS>(totals[parity], in_warp); }
};
