// Exact selection among the scores that a block holds in registers.
#pragma once
#include "ranking/linear.cuh"
#include "ranking/radix.cuh"

// The float32 scores of a tile, whose candidates are the slots from `begin`, which is under 4, to `slots`.
template <int COUNT, int BLOCK = THREADS>
struct Held {
  Tile<COUNT, BLOCK> tile = {};  // an item that may be unset would hold its register from the kernel's start
  int slots, begin = 0;

  DEVICE bool busy() const { return tile.warp_slot() < slots; }
  DEVICE u32 candidates() const { return tile.between(begin, slots); }

  // Makes all other items of a busy warp absent.
  DEVICE void hide_others() {
    if (COUNT > 8 && tile.warp_slot() >= begin && tile.warp_slot() + tile.warp_slots() <= slots) return;
    const int first = begin - tile.slot(0), stop = slots - tile.slot(0);
    tile.each([&](int i) {
      if (tile.distance(i) >= stop || (!ALIGNED && i < 4 && i < first)) tile.items[i] = ABSENT_BITS;
    });
  }

  // From a list in shared memory.
  DEVICE void load(const u32* scores, int size) {
    tile.fit(slots = size);
#pragma unroll
    for (int i = 0; i < tile.VECTORS; ++i)
      tile.set_vector(i, tile.has_vector(i) ? *reinterpret_cast<const uint4*>(scores + tile.slot(4 * i)) : uint4{});
  }
};

struct Winners {
  int count, before;  // this block's, and those of the blocks before it
  u32 floor;          // by keys, no winner's is lower

  DEVICE bool gave_up() const { return count < 0; }
};

// Lists in `order` the slots of the best `k`, ascending. Blocks that share a row have more than `k` slots between them,
// and each lists its own winners. HAS_LOSERS promises as many of one block.
//
// A selection by keys must follow a barrier. One BY_VALUES is a block's last, unless it gives up. Callers then go by
// keys in a function that is not inlined, which ptxas puts out of the way of the usual path.
template <bool BY_VALUES, bool HAS_LOSERS = false, int COUNT, int BLOCK, class Blocks = OneBlock>
DEVICE Winners select(HistogramOf<BLOCK>& histogram, Held<COUNT, BLOCK>& held, int k, u16* order,
                      BlockCounter<BLOCK / 32>& count, Window hint = {}, Blocks&& blocks = {}) {
  auto& tile = held.tile;
  const bool busy = held.busy();
  Marks marks;
  if constexpr (!BY_VALUES) {
    if (busy) turn_into_keys(tile, held.candidates());
    marks = mark_by_keys(histogram, tile, held.slots, k, count, hint, blocks);
  } else if (blocks.SHARES_ROW || HAS_LOSERS || held.slots > k) {
    if (busy) held.hide_others();
    if (!mark_by_values(marks, histogram, tile, held.slots, k, count, blocks)) return {-1};
  } else {
    const auto is_present = [](u32 bits) { return !SKIPS_ABSENT || bits != ABSENT_BITS; };
    marks.wins = busy ? held.candidates() & tile.where(is_present) : 0;
    marks.counts = count(__popc(marks.wins));
  }
  if (marks.counts.in_warp) {
    int first = tile.slot(0);
    asm volatile("" : "+r"(first));  // or each item's slot is worked out ahead of time, and spills
    tile.number(marks.wins, order + marks.counts.before_warp, [&](int i, u16* to) { *to = first + tile.distance(i); });
  }
  __syncthreads();
  const int before = blocks.SHARES_ROW && BY_VALUES ? histogram.close.earlier_winners : blocks.before();
  return {marks.counts.in_block, before, marks.floor};
}
