// One pass over a long row lists, in order, the scores that clear a guessed threshold. The list is then ranked.
//
// A full list is cut down to its best k, which raises the threshold. One that ends short of k is made again with none.
#pragma once
#include "ranking/guess.cuh"
#include "ranking/short_row.cuh"
#include "ranking/team.cuh"

struct Shared {
  alignas(16) u32 list[2 * CAPACITY];  // the scores' float32 bits, and then their slots
  Histogram histogram;
  union {
    u16 order[CAPACITY / 2];
    Sampler sampler;  // it is last read before the first selection's first barrier
  };
  int sizes[MOST_BLOCKS];  // of the helpers' lists
  Team team;
};

__device__ __noinline__ void recover(const Job& job, u32 row, int at, int size, Threshold threshold);

struct Sieve {
  Shared& shared;
  const Row& row;
  Counter count;
  int at, stop;  // the slots that are still to be sifted
  Threshold threshold;
  int size = 0;

  // Asks for a tile's worth of scores from slot `first`.
  template <int COUNT>
  DEVICE void prefetch(int first) const {
    constexpr int MARGIN = 16 / sizeof(Score);  // keeps whole 16-byte pieces inside the row
    const int from = max(first, MARGIN), slots = min(first + COUNT * THREADS, stop) - from & -MARGIN;
    if (threadIdx.x == 0 && slots > 0)
      prefetch_to_l2(reinterpret_cast<const void*>(u64(row.base + from) & ~15ull), slots * sizeof(Score));
  }

  // Lists the next tile's scores that clear the threshold. If room runs out, it stops at a warp and returns false.
  template <int COUNT>
  DEVICE bool sift(const Tile<COUNT>& tile) {
    u32 kept = 0;
    if (const int first = at + tile.warp_slot(); first < stop) {
      kept = first >= row.begin && first + tile.warp_slots() <= stop ? tile.all() : row.candidates(tile, at, stop);
      if (const u32 lowest = threshold.lowest_key_at(first); lowest > NAN_KEY) {
        const float limit = number_of_key(max(lowest, MINUS_INFINITY_KEY));
        kept &= tile.where([=](u32 bits) { return __uint_as_float(bits) >= limit; });
      }
    }
    const Counts counts = count(__popc(kept));
    const bool fits = size + counts.before_warp + counts.in_warp <= CAPACITY;
    if (__all_sync(ALL_LANES, fits && counts.in_warp)) {
      const int first = at + tile.slot(0);
      tile.number(kept, shared.list + size + counts.before_warp, [&](int item, u32* entry) {
        entry[0] = tile.items[item], entry[CAPACITY] = first + tile.distance(item);
      });
    }
    if (size + counts.in_block <= CAPACITY) {
      size += counts.in_block, at += tile.SLOTS;
      return true;
    }
    size += count(fits ? __popc(kept) : 0).in_block, at += count(fits ? COUNT : 0).in_block;
    return false;
  }

  // Goes as far as there is room. `depth` is the threshold's in the sample, during whose choice the first tile comes.
  // L2 is asked for so many tiles AHEAD.
  template <int AHEAD = 0, int COUNT = ITEMS>
  DEVICE void sift_slice(const Sampler::Batch& samples, int depth) {
    Sampler::Sample best = Sampler::draws() ? Sampler::draw(samples, row) : Sampler::Sample{};
    // Asking for the tile before the samples have come is slower.
    asm volatile("" : "+r"(best.key)::"memory");
    __syncwarp();
    Tile<COUNT> tile;
    row.load(tile, at, stop);
    if constexpr (AHEAD > 0) prefetch<AHEAD * COUNT>(at + tile.SLOTS);
    threshold = shared.sampler.choose(best, depth);
    __syncwarp();  // with the votes, it shows that the loop is uniform, which spares registers
    while (__all_sync(ALL_LANES, sift(tile) && at < stop)) {
      row.load(tile, at, stop);
      if (AHEAD) prefetch<COUNT>(at + AHEAD * tile.SLOTS);
      __syncwarp();
    }
    at = min(at, stop);
  }

  // To the team. An unfinished list is too long to be joined.
  DEVICE int reported_size() const { return at < stop ? CAPACITY + 1 : size; }

  template <bool BY_VALUES = false>
  DEVICE Winners rank(Window hint = {}) {
    __syncthreads();
    Held<CAPACITY / THREADS> held;
    held.load(shared.list, size);
    return select<BY_VALUES>(shared.histogram, held, row.job.k, shared.order, count, hint);
  }

  // Whether the threshold may have kept out a winner.
  DEVICE bool is_short() const { return threshold.key != NO_KEY && size < row.job.k; }

  DEVICE void write(int found) const {
    row.write(found, [&](int at) { return shared.list[CAPACITY + shared.order[at]]; });
  }

  // The owner writes the result, and releases the slots up to `kept_end`. The list's slots are read only after `wait`.
  template <class Wait>
  DEVICE void finish(int kept_end, Wait wait) {
    Winners winners = {-1};
    if (at >= row.end && !is_short())
      winners = rank<TRIES_VALUES>(TRIES_VALUES || threshold.key == NO_KEY ? Window{} : shared.sampler.window());
    wait();
    if (winners.gave_up()) return recover(row.job, row.row, at, size, threshold);
    write(winners.count);
    row.release(0, kept_end);
  }

  // Cuts a full list down to its best k, and raises the threshold to them.
  DEVICE void make_room() {
    const Winners winners = rank();
    // Entries only move towards the front, so a batch overwrites none that a later batch reads.
    for (int first = 0; first < winners.count; first += THREADS) {
      const int to = first + threadIdx.x, from = shared.order[min(to, winners.count - 1)];
      const u32 score = shared.list[from], slot = shared.list[CAPACITY + from];
      __syncthreads();
      if (to < winners.count) shared.list[to] = score, shared.list[CAPACITY + to] = slot;
    }
    size = winners.count;
    // Later ties lose to the k that are listed. With fewer than k, the floor is NO_KEY.
    if (winners.floor >= threshold.key) threshold = {winners.floor, 0};
  }

  // Sifts the rest of the row, however many of its scores clear the threshold.
  DEVICE void finish_alone() {
    for (stop = row.end; at < stop;) {
      Tile<CAPACITY / THREADS> tile;
      row.load(tile, at, stop);
      prefetch<2 * CAPACITY / THREADS>(at + CAPACITY);
      if (!sift(tile)) make_room();
    }
  }
};

// For when the list overflowed, came short or must be ranked by keys. It is kept out of the way of the usual path.
__device__ __noinline__ void recover(const Job& job, u32 number, int at, int size, Threshold threshold) {
  Shared& shared = shared_memory<Shared>();
  const Row row(job, number);
  Sieve sieve{shared, row, {shared.histogram.totals}, at, row.end, threshold, size};
  __syncthreads();
  do {
    if (sieve.at >= row.end && sieve.is_short()) sieve.threshold = {}, sieve.size = sieve.at = 0;
    sieve.finish_alone();
  } while (sieve.is_short());
  sieve.write(sieve.rank().count);
  row.release(0, row.end);
}
