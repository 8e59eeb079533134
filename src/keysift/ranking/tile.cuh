// How a block holds a run of values in registers, and how it numbers a subset of them in order.
#pragma once
#include "device/counter.cuh"

constexpr int WARPS = THREADS / 32;
using Counter = BlockCounter<WARPS>;

constexpr int LEAST_VECTORS = 2;  // of a thread

// A warp holds adjacent slots, dealt to its lanes in vectors of four so that its loads are coalesced.
// Bit `i` of a thread's mask stands for its item `i`. Here and elsewhere, BLOCK is the threads that have not left.
template <int COUNT, int BLOCK = THREADS>
struct Tile {
  static constexpr int VECTORS = COUNT / 4, SLOTS = COUNT * BLOCK;

  u32 items[COUNT];
  int vectors = VECTORS;  // that are in use

  // Spreads a short run over more warps.
  DEVICE void fit(int slots) {
    vectors = LEAST_VECTORS == VECTORS ? VECTORS : max(int(ceil_div<u32>(slots, 4 * BLOCK)), LEAST_VECTORS);
  }

  DEVICE int warp_slots() const { return vectors * 128; }
  DEVICE int warp_slot() const { return warp_id() * warp_slots(); }
  template <class Item>
  static DEVICE Item distance(Item item) {  // from item 0
    return item / 4 * 128 + item % 4;
  }
  DEVICE int slot(int item) const { return warp_slot() + lane_id() * 4 + distance(item); }

  DEVICE u32 all() const { return ~0u >> (32 - 4 * vectors); }

  // The items whose slots are below `end`.
  DEVICE u32 before(int end) const {
    const int ahead = clamp(end - slot(0), 0, warp_slots());
    return u32((1ull << (ahead / 128 * 4 + min(ahead % 128, 4))) - 1);
  }

  // Those from slot `begin` on. With ALIGNED, candidates begin no later than a tile does.
  DEVICE u32 between(int begin, int end) const { return before(end) & (ALIGNED ? ~0u : ~before(begin)); }

  DEVICE void set_vector(int vector, uint4 x) {
    items[4 * vector] = x.x, items[4 * vector + 1] = x.y, items[4 * vector + 2] = x.z, items[4 * vector + 3] = x.w;
  }

  DEVICE bool has_vector(int vector) const { return vector < LEAST_VECTORS || vector < vectors; }

  template <class Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i % 4 == 0 && !has_vector(i / 4)) break;
      visit(i);
    }
  }

  template <class Test>
  DEVICE u32 where(Test test) const {
    u32 mask = 0;
    each([&](int i) {
      if (test(items[i])) mask |= 1u << i;
    });
    return mask;
  }

  // Two such masks, of the sign bits of `numbers_of(item)`. Shifting those in takes half the instructions of a test.
  template <class NumbersOf>
  DEVICE uint2 signs(NumbersOf numbers_of) const {
    uint2 masks = {};
#pragma unroll
    for (int vector = VECTORS - 1; vector >= 0; --vector) {
      if (!has_vector(vector)) continue;
#pragma unroll
      for (int i = 4 * vector + 3; i >= 4 * vector; --i) {
        const float2 numbers = numbers_of(items[i]);
        masks.x = __funnelshift_l(__float_as_uint(numbers.x), masks.x, 1);
        masks.y = __funnelshift_l(__float_as_uint(numbers.y), masks.y, 1);
      }
    }
    return masks;
  }

  // An index that is not constant would move the items to local memory.
  template <int FIRST = 0, int SIZE = COUNT>
  DEVICE u32 pick(int item) const {
    if constexpr (SIZE == 1) {
      return items[FIRST];
    } else {
      constexpr int LOW = SIZE > 16 ? 16 : SIZE / 2;  // a power of two
      const u32 low = pick<FIRST, LOW>(item), high = pick<FIRST + LOW, SIZE - LOW>(item);
      return item & LOW ? high : low;
    }
  }

  // Calls `visit(item, number)` for the items in `mask`, numbering the warp's items from `first` in the order of slots.
  // `first` may be a pointer.
  template <class Number, class Visit>
  DEVICE void number(u32 mask, Number first, Visit visit) const {
    u32 nibbles = mask - (mask >> 1 & 0x55555555);
    nibbles = (nibbles & 0x33333333) + (nibbles >> 2 & 0x33333333);
#pragma unroll
    for (int base = 0; base < COUNT; base += 16) {
      // One sum along the warp serves four vectors, whose counts lie in bytes 0, 2, 1 and 3.
      if (!has_vector(base / 4)) return;
      const u32 counts = (nibbles >> base & 0xffff) * 0x1001 & 0x0f0f0f0f;
      const u32 through = sum_through_lane(counts), totals = __shfl_sync(ALL_LANES, through, 31);
#pragma unroll
      for (int vector = 0; vector < 4 && base + 4 * vector < COUNT; ++vector) {
        if (vector == 2 && !has_vector(base / 4 + 2)) return;
        const int shift = vector % 2 * 16 + vector / 2 * 8;
        Number number = first + ((through - counts) >> shift & 255);
        first += totals >> shift & 255;
#pragma unroll
        for (int item = base + 4 * vector; item < base + 4 * vector + 4; ++item)
          if (mask >> item & 1) visit(item, number++);
      }
    }
  }
};
