// Exact selection among the scores that a block holds in registers.
#pragma once
#include "ranking/row.cuh"

// Keys are unsigned and ordered as the ranking is. Those of 16-bit scores end in ZERO_BITS zeros.
constexpr u32 NO_KEY = 0, NAN_KEY = 1 << 16, MINUS_INFINITY_KEY = 0x00800000, ZERO_KEY = 0x80000000;
constexpr int ZERO_BITS = FORMAT == FLOAT32 ? 0 : FORMAT == BFLOAT16 ? 16 : 13;

DEVICE u32 key_of_number(u32 bits) { return int(bits) < 0 ? -bits : bits + ZERO_KEY; }
DEVICE float number_of_key(u32 key) { return __uint_as_float(key < ZERO_KEY ? -key : key - ZERO_KEY); }
DEVICE bool is_nan(u32 bits) { return __uint_as_float(bits) != __uint_as_float(bits); }

template <int COUNT>
DEVICE void turn_into_keys(Tile<COUNT>& tile, u32 candidates, u32 absent) {
  bool plain = candidates == tile.ALL;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) plain &= !is_nan(tile.items[i]);
  if (plain) {
#pragma unroll
    for (u32& item : tile.items) item = key_of_number(item);
    return;
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const u32 bits = tile.items[i];
    const u32 key = !is_nan(bits) ? key_of_number(bits) : bits == absent ? NO_KEY : NAN_KEY;
    tile.items[i] = candidates >> i & 1 ? key : NO_KEY;
  }
}

// The keys of a list of `size` float32 scores in shared memory.
template <int COUNT>
DEVICE void load_keys(Tile<COUNT>& keys, const u32* scores, int size, u32 absent) {
  if (keys.warp_slot() >= size) return;
#pragma unroll
  for (int i = 0; i < keys.VECTORS; ++i) keys.set_vector(i, *reinterpret_cast<const uint4*>(scores + keys.slot(4 * i)));
  turn_into_keys(keys, keys.before(size), absent);
}

struct Winners {
  int count;
  u32 floor;  // no winner's key is lower
};

// The keys from `high` down, in bins of `1 << shift`.
struct Window {
  u32 high = ~0u;
  int shift = 32 - DIGIT_BITS;
};

// The selector's shared memory. Its bins are zero between selections.
struct Selector {
  static constexpr int BINS = 1 << DIGIT_BITS, OWN_BINS = BINS / THREADS;

  struct alignas(OWN_BINS < 4 ? 4 * OWN_BINS : 16) Bins {
    int counts[OWN_BINS];
  };
  struct alignas(16) Crossing {
    int bin, wanted, size;
  };

  Bins bins[THREADS];  // from the highest keys down
  int spare_bin;       // takes the keys that are out of a round's range, which is cheaper than branching round them
  Crossing crossing;
  Counter::Shared totals;

  // A barrier must follow.
  DEVICE void reset() { bins[threadIdx.x] = {}; }

  // The bin of the `wanted`th key counted, how many of that bin's keys are wanted, and how many it has.
  DEVICE Crossing find(int wanted, Counter& count) {
    __syncthreads();
    const Bins own = bins[threadIdx.x];
    reset();
    int sum = 0;
#pragma unroll
    for (int size : own.counts) sum += size;
    const Counts counts = count(sum);
    wanted -= counts.before_warp;
    if (wanted > 0 && wanted <= counts.in_warp) {
      wanted -= sum_through_lane(sum) - sum;
      Crossing found = {0, 0, 0};
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i) {
        if (wanted > 0) found = {int(threadIdx.x) * OWN_BINS + i, wanted, own.counts[i]};
        wanted -= own.counts[i];
      }
      if (found.wanted && wanted <= 0) crossing = found;
    }
    __syncthreads();
    return crossing;
  }

  // One round of the selection.
  template <int COUNT, class BinOf>
  DEVICE Crossing tally(const Tile<COUNT>& keys, bool busy, int wanted, Counter& count, BinOf bin_of) {
    if (busy) {
#pragma unroll
      for (u32 key : keys.items) atomicAdd(reinterpret_cast<int*>(bins) + bin_of(key), 1);
    }
    return find(wanted, count);
  }

  // Lists in `order` the slots of the best `k` keys, ascending. Slots from `slots` on hold NO_KEY, which never wins.
  // A `hint` saves a round if the `k`th key is in it. It must not lie above that key.
  template <int COUNT>
  DEVICE Winners select(const Tile<COUNT>& keys, int slots, int k, u16* order, Counter& count, Window hint = {}) {
    const bool busy = keys.warp_slot() < slots;

    // Keys above `high` win, and so do the first `last.wanted` of those from `high - span` to `high`.
    u32 high = ~0u, span = ~0u;
    Crossing last = {0, k, k};
    if (slots > k) {
      int shift = hint.shift;
      if (hint.high != ~0u) {
        last = tally(keys, busy, last.wanted, count,
                     [&](u32 key) { return min((hint.high - min(key, hint.high)) >> shift, BINS); });
        if (last.bin) high = hint.high;  // the first bin also holds whatever is above the hint
      }
      if (high == ~0u) {
        shift = Window{}.shift;
        last = tally(keys, busy, k, count, [](u32 key) { return ~key >> Window{}.shift; });
      }
      while (true) {
        high -= u32(last.bin) << shift;
        span = (1u << shift) - 1;
        if (last.wanted == last.size || shift == ZERO_BITS) break;
        shift = max(shift - DIGIT_BITS, ZERO_BITS);
        last = tally(keys, busy, last.wanted, count, [&](u32 key) { return min(high - key, span + 1) >> shift; });
      }
    }

    const u32 floor = high - span;
    u32 wins = busy ? keys.where([=](u32 key) { return key >= max(floor, NO_KEY + 1); }) : 0;
    if (last.wanted < last.size) {
      const u32 ties = busy ? wins & keys.where([=](u32 key) { return key <= high; }) : 0;
      const Counts counts = count(__popc(ties));
      if (counts.before_warp >= last.wanted) {
        wins ^= ties;
      } else if (counts.before_warp + counts.in_warp > last.wanted) {
        number_in_order<COUNT>(ties, counts.before_warp, [&](int item, int number) {
          if (number >= last.wanted) wins ^= 1u << item;
        });
      }
    }
    const Counts counts = count(__popc(wins));
    if (counts.in_warp) {
      int first = keys.slot(0);
      asm volatile("" : "+r"(first));  // or each item's slot is worked out ahead of time, and spills
      number_in_order<COUNT>(wins, order + counts.before_warp, [&](int i, u16* to) { *to = first + keys.distance(i); });
    }
    __syncthreads();
    return {counts.in_block, floor};
  }
};

// A row of at most COUNT slots a thread.
template <int COUNT>
struct ShortRow {
  Tile<COUNT> tile;
  bool is_loaded;

  // The first EARLY_SLOTS are read beside the row's length, and not after it.
  DEVICE ShortRow(const Job& job, u32 row, bool is_owner = true)
      : is_loaded(EARLY_SLOTS && is_owner && tile.warp_slot() + tile.WARP_SLOTS <= min(EARLY_SLOTS, int(job.width))) {
    static_assert(ALIGNED || !EARLY_SLOTS);
    const Score* first = reinterpret_cast<const Score*>(job.scores) + row * job.score_stride + tile.slot(0);
    if (!is_loaded) return;
#pragma unroll
    for (int i = 0; i < tile.VECTORS; ++i)
      tile.set_vector(i, widen(__ldcg(reinterpret_cast<const Vector*>(first) + 32 * i)));
  }

  // Ranks it, and writes its result. The selector must have been reset. With SHORTCUT, a row is not ranked if it has
  // no more than k candidates, and none of them is absent.
  template <bool SHORTCUT = true>
  DEVICE void rank(const Row& row, Selector& selector, u16* order) {
    const bool busy = tile.warp_slot() < row.end;
    const u32 absent = row.job.absent, candidates = row.candidates<COUNT>(0, row.end);
    bool all_win = SHORTCUT && __all_sync(ALL_LANES, row.end - row.begin <= row.job.k);  // the vote shows it is uniform
    if (!all_win || absent) {
      if (busy && !is_loaded) row.load(tile, 0, row.end);
      if (all_win) all_win = !__syncthreads_or(candidates & tile.where([=](u32 bits) { return bits == absent; }));
    }
    if (all_win) {
      row.write(row.end - row.begin, [&](int at) { return row.begin + at; });
      return row.release();
    }
    __syncthreads();
    if (busy) turn_into_keys(tile, candidates, absent);
    Counter count{selector.totals};
    row.write(selector.select(tile, row.end, row.job.k, order, count).count, [&](int at) { return order[at]; });
    row.release();
  }
};
