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
    if (tile.warp_slot() >= begin && tile.warp_slot() + tile.warp_slots() <= slots) return;
    const int first = begin - tile.slot(0), stop = slots - tile.slot(0);
    tile.each([&](int i) {
      if (tile.distance(i) >= stop || (i < 4 && i < first)) tile.items[i] = ABSENT_BITS;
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
// and each lists its own winners.
//
// A selection by keys must follow a barrier. One BY_VALUES is a block's last, unless it gives up. Callers then go by
// keys in a function that is not inlined, which ptxas puts out of the way of the usual path.
template <bool BY_VALUES, int COUNT, int BLOCK, class Blocks = OneBlock>
DEVICE Winners select(HistogramOf<BLOCK>& histogram, Held<COUNT, BLOCK>& held, int k, u16* order,
                      BlockCounter<BLOCK / 32>& count, Window hint = {}, Blocks&& blocks = {}) {
  auto& tile = held.tile;
  const bool busy = held.busy();
  Marks marks;
  if constexpr (!BY_VALUES) {
    if (busy) turn_into_keys(tile, held.candidates());
    marks = mark_by_keys(histogram, tile, held.slots, k, count, hint, blocks);
  } else if (blocks.SHARES_ROW || held.slots > k) {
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

template <int BLOCK>
DEVICE HistogramOf<BLOCK>& histogram_for(Histogram& histogram) {
  return reinterpret_cast<HistogramOf<BLOCK>&>(histogram);
}

// By threads that never leave early. A barrier must follow.
DEVICE void reset_at_start(Histogram& histogram) {
  if (THREADS == SHORT_BLOCK || threadIdx.x < SHORT_BLOCK) histogram_for<SHORT_BLOCK>(histogram).reset();
}

template <int COUNT, int BLOCK, class Shared>
__device__ __noinline__ void rank_by_keys(const Job& job, u32 row);

// Ranks a row of at most COUNT slots for each of BLOCK threads, and writes its result. Other threads must then leave.
// The histogram must have been reset. It waits for the scores itself, as late as it can.
template <int COUNT, int BLOCK = THREADS, bool BY_VALUES = TRIES_VALUES, class Shared>
DEVICE void rank_short_row(const Row& row, Shared& shared, const Opening* opening = nullptr) {
  if constexpr (BY_VALUES == TRIES_VALUES) {  // only a first try asks
    if (row.is_written(row.job)) {
      if (row.row == 0) wait_for_scores();  // which keeps the launches in order
      return;
    }
    if (row.keeps_all(row.job)) return wait_for_scores(), row.write_all();
    if (BLOCK < THREADS && __any_sync(ALL_LANES, threadIdx.x >= BLOCK)) return;  // the vote shows that it is uniform
  }
  Held<COUNT, BLOCK> held;
  held.tile.fit(held.slots = row.end);
  if (opening && opening->holds(row)) {
#pragma unroll
    for (int i = 0; i < LEAST_VECTORS; ++i) held.tile.set_vector(i, widen(opening->vectors[i]));
  } else if (held.busy()) {
    row.load<true>(held.tile, 0, row.end);
  } else {
    wait_for_scores();
  }
  held.begin = row.begin;
  if (!BY_VALUES) __syncthreads();
  HistogramOf<BLOCK>& histogram = histogram_for<BLOCK>(shared.histogram);
  BlockCounter<BLOCK / 32> count{histogram.totals};
  const Winners winners = select<BY_VALUES>(histogram, held, row.job.k, shared.order, count);
  if constexpr (BY_VALUES)
    if (winners.gave_up()) return rank_by_keys<COUNT, BLOCK, Shared>(row.job, row.row);
  row.write_slots<BLOCK>(winners.count, shared.order);
  row.release<BLOCK>(0, row.end);
}

template <int COUNT, int BLOCK, class Shared>
__device__ __noinline__ void rank_by_keys(const Job& job, u32 row) {
  rank_short_row<COUNT, BLOCK, false>(Row(job, row), shared_memory<Shared>());
}
