// How a block holds a run of values in registers, and how it numbers a subset of them in order.
#pragma once
#include "device/counter.cuh"

constexpr int WARPS = THREADS / 32;
using Counter = BlockCounter<WARPS>;

// A warp holds COUNT * 32 adjacent slots, dealt to its lanes four at a time so that its loads are coalesced.
// Bit `i` of a thread's mask stands for its item `i`.
template <int COUNT>
struct Tile {
  static constexpr int VECTORS = COUNT / 4, WARP_SLOTS = COUNT * 32, SLOTS = COUNT * THREADS;
  static constexpr u32 ALL = ~0u >> (32 - COUNT);

  u32 items[COUNT];

  static DEVICE int warp_slot() { return warp_id() * WARP_SLOTS; }
  static DEVICE int distance(int item) { return item / 4 * 128 + item % 4; }  // from item 0
  static DEVICE int slot(int item) { return warp_slot() + lane_id() * 4 + distance(item); }

  // The items whose slots are below `end`.
  static DEVICE u32 before(int end) {
    const int ahead = clamp(end - slot(0), 0, WARP_SLOTS);
    return u32((1ull << (ahead / 128 * 4 + min(ahead % 128, 4))) - 1);
  }

  DEVICE void set_vector(int vector, uint4 x) {
    items[4 * vector] = x.x, items[4 * vector + 1] = x.y, items[4 * vector + 2] = x.z, items[4 * vector + 3] = x.w;
  }

  template <class Test>
  DEVICE u32 where(Test test) const {
    u32 mask = 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (test(items[i])) mask |= 1u << i;
    return mask;
  }
};

// Calls `visit(item, number)` for the items in `mask`, numbering the warp's items from `first` in the order of slots.
// `first` may be a pointer.
template <int COUNT, class Number, class Visit>
DEVICE void number_in_order(u32 mask, Number first, Visit visit) {
  u32 nibbles = mask - (mask >> 1 & 0x55555555);
  nibbles = (nibbles & 0x33333333) + (nibbles >> 2 & 0x33333333);
#pragma unroll
  for (int base = 0; base < COUNT; base += 16) {
    // One sum along the warp serves four vectors, whose counts lie in bytes 0, 2, 1 and 3.
    const u32 counts = (nibbles >> base & 0xffff) * 0x1001 & 0x0f0f0f0f;
    const u32 through = sum_through_lane(counts), totals = __shfl_sync(ALL_LANES, through, 31);
#pragma unroll
    for (int vector = 0; vector < 4 && base + 4 * vector < COUNT; ++vector) {
      const int shift = vector % 2 * 16 + vector / 2 * 8;
      Number number = first + ((through - counts) >> shift & 255);
      first += totals >> shift & 255;
#pragma unroll
      for (int item = base + 4 * vector; item < base + 4 * vector + 4; ++item)
        if (mask >> item & 1) visit(item, number++);
    }
  }
}
