// Exact selection among the scores that a block holds in registers.
#pragma once
#include "ranking/row.cuh"

// Keys are unsigned and ordered as the ranking is. Those of 16-bit scores end in ZERO_BITS zeros.
constexpr u32 NO_KEY = 0, NAN_KEY = 1 << 16, MINUS_INFINITY_KEY = 0x00800000, ZERO_KEY = 0x80000000;
constexpr u32 INFINITY_KEY = -MINUS_INFINITY_KEY;
constexpr int ZERO_BITS = FORMAT == FLOAT32 ? 0 : FORMAT == BFLOAT16 ? 16 : 13;

DEVICE u32 key_of_number(u32 bits) {
  const u32 sign = int(bits) >> 31;
  return (bits ^ (sign | ZERO_KEY)) - sign;
}
DEVICE float number_of_key(u32 key) { return __uint_as_float(key < ZERO_KEY ? -key : key - ZERO_KEY); }
DEVICE bool either_is_nan(float a, float b) { return !(a < b || a >= b); }

// Every row's last warp has items to hide while the others wait, so that step is kept apart from the rare NaNs.
template <int COUNT>
DEVICE void turn_into_keys(Tile<COUNT>& tile, u32 candidates) {
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < COUNT; i += 2)
    has_nan |= either_is_nan(__uint_as_float(tile.items[i]), __uint_as_float(tile.items[i + 1]));
#pragma unroll
  for (u32& item : tile.items) item = key_of_number(item);
  if (candidates != tile.ALL) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) tile.items[i] = candidates >> i & 1 ? tile.items[i] : NO_KEY;
  }
  if (__builtin_expect(has_nan, 0)) {
#pragma unroll
    for (u32& key : tile.items)
      if (key - MINUS_INFINITY_KEY > INFINITY_KEY - MINUS_INFINITY_KEY)
        key = key == NO_KEY || (SKIPS_ABSENT && key == key_of_number(ABSENT_BITS)) ? NO_KEY : NAN_KEY;
  }
}

// The keys of a list of `size` float32 scores in shared memory.
template <int COUNT>
DEVICE void load_keys(Tile<COUNT>& keys, const u32* scores, int size) {
  if (keys.warp_slot() >= size) return;
#pragma unroll
  for (int i = 0; i < keys.VECTORS; ++i) keys.set_vector(i, *reinterpret_cast<const uint4*>(scores + keys.slot(4 * i)));
  turn_into_keys(keys, keys.before(size));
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

// The bin of the `wanted`th key counted, how many of that bin's keys are wanted, and how many it has.
struct alignas(16) Crossing {
  int bin, wanted, size;

  // A warp finds it among its lanes' bins, which start at each lane's `first_bin`.
  template <int COUNT>
  static DEVICE void find(Crossing& crossing, int wanted, int first_bin, const int (&sizes)[COUNT]) {
    int sum = 0;
#pragma unroll
    for (int size : sizes) sum += size;
    wanted -= sum_through_lane(sum) - sum;
    Crossing found = {0, 0, 0};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (wanted > 0) found = {first_bin + i, wanted, sizes[i]};
      wanted -= sizes[i];
    }
    if (found.wanted && wanted <= 0) crossing = found;
  }
};

// The `Blocks` that rank a row, if it is only this one. cluster.cuh has the other kind.
struct OneBlock {
  static constexpr bool SHARES_ROW = false;

  template <class Selector>
  DEVICE Crossing find(Selector& selector, int wanted, Counter& count) const {
    __syncthreads();
    const auto own = selector.bins[threadIdx.x];
    selector.reset();
    int sum = 0;
#pragma unroll
    for (int size : own.counts) sum += size;
    const Counts counts = count(sum);
    wanted -= counts.before_warp;
    if (wanted > 0 && wanted <= counts.in_warp)
      Crossing::find(selector.crossing, wanted, threadIdx.x * Selector::OWN_BINS, own.counts);
    __syncthreads();
    return selector.crossing;
  }

  DEVICE void tell(int) const {}
  DEVICE int before() const { return 0; }
};

// The selector's shared memory. Its bins are zero between selections.
struct Selector {
  static constexpr int BINS = 1 << DIGIT_BITS, OWN_BINS = BINS / THREADS;

  struct alignas(OWN_BINS < 4 ? 4 * OWN_BINS : 16) Bins {
    int counts[OWN_BINS];
  };

  Bins bins[THREADS];  // from the highest keys down
  int spare_bin;       // takes the keys that are out of a round's range, which is cheaper than branching round them
  Crossing crossing;
  Counter::Shared totals;

  // A barrier must follow.
  DEVICE void reset() { bins[threadIdx.x] = {}; }

  // Lists in `order` the slots of the best `k` keys, ascending. Slots from `slots` on hold NO_KEY, which never wins.
  // A `hint` saves a round if the `k`th key is in it. It must not lie above that key.
  // Blocks that share a row have more than `k` slots between them, and each lists and tells its own winners.
  // A PEELED first round is a little faster, for more code.
  template <bool PEELED = false, int COUNT, class Blocks = OneBlock>
  DEVICE Winners select(const Tile<COUNT>& keys, int slots, int k, u16* order, Counter& count, Window hint = {},
                        Blocks&& blocks = {}) {
    const bool busy = keys.warp_slot() < slots;
    const auto tally = [&](auto bin_of) {
      if (!busy) return;
#pragma unroll
      for (u32 key : keys.items) atomicAdd(reinterpret_cast<int*>(bins) + bin_of(key), 1);
    };

    // Keys above `high` win, and so do the first `last.wanted` of those from `high - span` to `high`.
    u32 high = ~0u, span = ~0u;
    Crossing last = {0, k, k};
    if (blocks.SHARES_ROW || slots > k) {
      int shift = hint.shift, used = BINS;
      bool is_hinted = hint.high != ~0u;
      high = hint.high;
      tally([&](u32 key) { return min(high - min(key, high) >> shift, BINS); });
      // It gives whether another round is needed, and has then counted the keys for that.
      const auto narrow = [&] {
        last = blocks.find(*this, last.wanted, count);
        if (is_hinted && last.bin == 0) {  // which also holds whatever is above the hint
          high = ~0u, shift = Window{}.shift, last.wanted = k;
        } else {
          high -= u32(last.bin) << shift, span = (1u << shift) - 1;
          if (last.wanted == last.size || shift == ZERO_BITS) return false;
          const int bits = min(shift - ZERO_BITS, DIGIT_BITS);
          shift -= bits, used = 1 << bits;
        }
        is_hinted = false;
        tally([&](u32 key) { return min(high - key >> shift, used); });
        return true;
      };
      if (!PEELED || narrow()) {
#pragma unroll 1
        while (narrow()) {}
      }
    }

    const u32 floor = high - span;
    u32 wins = busy ? keys.where([=](u32 key) { return key >= max(floor, NO_KEY + 1); }) : 0;
    if (last.wanted < last.size) {
      const u32 ties = busy ? wins & keys.where([=](u32 key) { return key <= high; }) : 0;
      const Counts counts = count(__popc(ties));
      blocks.tell(counts.in_block);
      last.wanted -= blocks.before();
      if (counts.before_warp >= last.wanted) {
        wins ^= ties;
      } else if (counts.before_warp + counts.in_warp > last.wanted) {
        number_in_order<COUNT>(ties, counts.before_warp, [&](int item, int number) {
          if (number >= last.wanted) wins ^= 1u << item;
        });
      }
    }
    const Counts counts = count(__popc(wins));
    blocks.tell(counts.in_block);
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
    const Score* first = job.row(row) + tile.slot(0);
    if (!is_loaded) return;
#pragma unroll
    for (int i = 0; i < tile.VECTORS; ++i)
      tile.set_vector(i, widen(__ldcg(reinterpret_cast<const Vector*>(first) + 32 * i)));
  }

  // Ranks it, and writes its result. The selector must have been reset.
  DEVICE void rank(const Row& row, Selector& selector, u16* order) {
    if (row.keeps_all()) return row.write_all();
    const bool busy = tile.warp_slot() < row.end;
    if (busy && !is_loaded) row.load(tile, 0, row.end);
    __syncthreads();
    if (busy) turn_into_keys(tile, row.candidates<COUNT>(0, row.end));
    Counter count{selector.totals};
    const int found = selector.select<true>(tile, row.end, row.job.k, order, count).count;
    row.write(found, [&](int at) { return order[at]; });
    row.release(0, row.end);
  }
};
