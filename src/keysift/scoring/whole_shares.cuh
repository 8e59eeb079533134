// In a short call, the costs of starting on units can give some blocks a step more than any need have. Each unit then
// gets whole shares of its own, of 1 to 4 steps.
#pragma once
#include "device/shares.cuh"

template <int BLOCK_WARPS>
struct WholeShares {
  static constexpr u32 LARGEST = 4;

  u32 (&by_warp)[BLOCK_WARPS];
  u32 shares;
  // The shares that units need, in a byte for each size. One that overflows spoils only those of smaller sizes.
  u32 own, of_warp, all;

  DEVICE static u32 needed(u32 size, u32 counts) { return counts >> 8 * (LARGEST - size) & 255; }

  DEVICE void count(int steps) {
    own = 0;
#pragma unroll
    for (u32 size = 1; size <= LARGEST; size++) own = (own << 8) + ceil_div(u32(max(steps, 0)), size);
    const u32 in_warp = __reduce_add_sync(ALL_LANES, own);
    if (lane_id() == 0) by_warp[warp_id()] = in_warp;
  }

  // After a barrier.
  DEVICE void add_up() {
    of_warp = lane_id() < BLOCK_WARPS ? by_warp[lane_id()] : 0, all = __reduce_add_sync(ALL_LANES, of_warp);
  }

  // Sets share `number`, if these shares are smaller than those of the `total` cost. A whole warp calls it.
  DEVICE bool cut(Share& share, u32 number, u32 total, u32 start_cost, u32 steps) const {
    const u32 tried = lane_id() % LARGEST + 1;
    const bool fits_a_byte = tried <= start_cost + 1 & total <= 255 * tried;
    const u32 sizes = __ballot_sync(ALL_LANES, fits_a_byte & needed(tried, all) <= shares & total > tried * shares);
    if (!sizes) return false;
    const u32 earlier_warps = __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? of_warp : 0), size = __ffs(sizes);
    const u32 place = number - needed(size, earlier_warps + sum_before_lane(own));
    if (place < needed(size, own)) {
      const u32 unit = threadIdx.x, stop = (place + 1) * size;
      share.begin = {unit, place * size, steps}, share.end = {unit + (stop >= steps), stop < steps ? stop : 0, steps};
    }
    return true;
  }
};
