// Ranks a row that one block holds in registers, and writes its result.
#pragma once
#include "ranking/select.cuh"

template <int BLOCK>
DEVICE HistogramOf<BLOCK>& histogram_for(Histogram& histogram) {
  return reinterpret_cast<HistogramOf<BLOCK>&>(histogram);
}

// By threads that never leave early. A barrier must follow.
DEVICE void reset_at_start(Histogram& histogram) {
  if (THREADS == SHORT_BLOCK || threadIdx.x < SHORT_BLOCK) histogram_for<SHORT_BLOCK>(histogram).reset();
}

// Whether a row needs no ranking. Its result is then written.
DEVICE bool keeps_whole(const Row& row) {
  if (row.is_written(row.job)) {
    if (row.row == 0) wait_for_scores();  // which keeps the launches in order
    return true;
  }
  if (!row.keeps_all(row.job)) return false;
  wait_for_scores(), row.write_all();
  return true;
}

// It waits for the scores, as late as it can.
template <int COUNT, int BLOCK>
DEVICE void hold(Held<COUNT, BLOCK>& held, const Row& row) {
  held.tile.fit(held.slots = row.end);
  if (held.busy()) row.load<true>(held.tile, 0, row.end);
  else wait_for_scores();
  held.begin = row.begin;
}

template <int COUNT, int BLOCK, class Shared>
__device__ __noinline__ void rank_by_keys(const Job& job, u32 number);

// For a row that is not kept whole, once the histogram has been reset.
template <bool BY_VALUES = TRIES_VALUES, int COUNT, int BLOCK, class Shared>
DEVICE void rank_held(Held<COUNT, BLOCK>& held, const Row& row, Shared& shared) {
  constexpr bool HAS_LOSERS = !SKIPS_ABSENT || LEAVES_SHORT;
  if (!BY_VALUES) __syncthreads();
  HistogramOf<BLOCK>& histogram = histogram_for<BLOCK>(shared.histogram);
  BlockCounter<BLOCK / 32> count{histogram.totals};
  const Winners winners = select<BY_VALUES, HAS_LOSERS>(histogram, held, row.job.k, shared.order, count);
  if constexpr (BY_VALUES)
    if (winners.gave_up()) return rank_by_keys<COUNT, BLOCK, Shared>(row.job, row.row);
  row.write_slots<BLOCK>(winners.count, shared.order);
  row.release<BLOCK>(0, row.end);
}

template <int COUNT, int BLOCK, class Shared>
__device__ __noinline__ void rank_by_keys(const Job& job, u32 number) {
  const Row row(job, number);
  Held<COUNT, BLOCK> held;
  hold(held, row);
  rank_held<false>(held, row, shared_memory<Shared>());
}

// Threads past the first BLOCK must leave. The vote shows that it is uniform.
template <int BLOCK>
DEVICE bool is_spare() {
  return BLOCK < THREADS && __any_sync(ALL_LANES, threadIdx.x >= BLOCK);
}

// For up to COUNT slots for each of BLOCK threads.
template <int COUNT, int BLOCK = THREADS, class Shared>
DEVICE void rank_short_row(const Row& row, Shared& shared) {
  if (is_spare<BLOCK>()) return;
  Held<COUNT, BLOCK> held;
  hold(held, row);
  rank_held(held, row, shared);
}

// A row's least tile, whose addresses are worked out while its length is on the way. If it LOADS the tile then too, a
// block cannot end before that has come.
template <bool LOADS>
struct Opening {
  using Least = Held<4 * LEAST_VECTORS, SHORT_BLOCK>;

  Least held;
  const Vector* from;
  int slots = held.tile.SLOTS;

  DEVICE Opening(const Job& job, u32 row) {
    if constexpr (!ALIGNED) return;
    slots = min(slots, int(job.width) & ~3);  // so that no vector sticks out of the matrix
    from = reinterpret_cast<const Vector*>(job.row(row) + u32(held.tile.slot(0)));
    asm volatile("" : "+l"(from));  // or each load works its address out
    if (LOADS) load(slots);
  }

  DEVICE void load(int stop) {
#pragma unroll
    for (int i = 0; i < LEAST_VECTORS; ++i)
      held.tile.set_vector(i, widen(held.tile.slot(4 * i) < stop ? __ldcs(from + 32 * i) : Vector{}));
  }

  DEVICE bool holds(const Extent& row) const { return row.end <= slots; }

  // In the code for longer rows, jumping over the items that this one lacks would take about 0.2 us.
  template <class Shared>
  DEVICE void rank(const Row& row, Shared& shared) {
    if (is_spare<SHORT_BLOCK>()) return;
    held.slots = row.end;
    if (!ALIGNED) hold(held, row);
    else if (!LOADS) wait_for_scores(), load(row.end);
    rank_held(held, row, shared);
  }
};
