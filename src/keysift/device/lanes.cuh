// A thread's place in its block, and sums along a warp.
#pragma once
#include "device/warp.cuh"

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }

// The sum of `x` over this lane and those before it, always added in the same order.
template <class T>
DEVICE T sum_through_lane(T x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    if constexpr (sizeof(T) == 4 && T(0.5) == 0) {  // an integer of 32 bits
      x = add_earlier_lane(x, step);
    } else {
      const T earlier = __shfl_up_sync(ALL_LANES, x, step);
      if (lane_id() >= step) x += earlier;
    }
  }
  return x;
}

template <class Integer>
DEVICE Integer sum_before_lane(Integer x) {
  return sum_through_lane(x) - x;
}
