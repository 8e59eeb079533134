// Finds the best k of any scores, in rounds that each fix some more bits of the kth key.
#pragma once
#include "ranking/histogram.cuh"

DEVICE bool either_is_nan(float a, float b) { return !(a < b || a >= b); }

// Every row's last warp has items to hide while the others wait, so that step is kept apart from the rare NaNs.
template <int COUNT, int BLOCK>
DEVICE void turn_into_keys(Tile<COUNT, BLOCK>& tile, u32 candidates) {
  u32(&items)[COUNT] = tile.items;
  bool has_nan = false;
  tile.each([&](int i) {
    if (i % 2 == 0) has_nan |= either_is_nan(__uint_as_float(items[i]), __uint_as_float(items[i + 1]));
    items[i] = key_of_number(items[i]);
  });
  if (candidates != tile.all()) tile.each([&](int i) { items[i] = candidates >> i & 1 ? items[i] : NO_KEY; });
  if (__builtin_expect(has_nan, 0)) {
    tile.each([&](int i) {
      if (u32& key = items[i]; key - MINUS_INFINITY_KEY > INFINITY_KEY - MINUS_INFINITY_KEY)
        key = key == NO_KEY || (SKIPS_ABSENT && key == key_of_number(ABSENT_BITS)) ? NO_KEY : NAN_KEY;
    });
  }
}

// The keys from `high` down, in bins of `1 << shift`.
struct Window {
  u32 high = ~0u;
  int shift = 32 - DIGIT_BITS;
};

// Slots from `slots` on hold NO_KEY, which never wins. A `hint` saves a round if the `k`th key is in it. It must not
// lie above that key.
template <int COUNT, int BLOCK, class Blocks>
DEVICE Marks mark_by_keys(HistogramOf<BLOCK>& histogram, const Tile<COUNT, BLOCK>& keys, int slots, int k,
                          BlockCounter<BLOCK / 32>& count, Window hint, Blocks& blocks) {
  const bool busy = keys.warp_slot() < slots;

  // Keys above `high` win, and so do the first `last.wanted` of those from `high - span` to `high`.
  u32 high = ~0u, span = ~0u;
  Crossing last = {0, k, k};
  if (blocks.SHARES_ROW || slots > k) {
    int shift = hint.shift;
    u32 used = Histogram::BINS;
    bool is_hinted = hint.high != ~0u;
    high = hint.high;
    if (busy) keys.each([&](int i) { histogram.tally(min(high - min(keys.items[i], high) >> shift, used)); });
#pragma unroll 1
    while (true) {
      last = blocks.find(histogram, last.wanted, count);
      if (is_hinted && last.bin == 0) {  // which also holds whatever is above the hint
        high = ~0u, shift = Window{}.shift, last.wanted = k;
      } else {
        high -= u32(last.bin) << shift, span = (1u << shift) - 1;
        if (last.wanted == last.size || shift == ZERO_BITS) break;
        const int bits = min(shift - ZERO_BITS, DIGIT_BITS);
        shift -= bits, used = 1 << bits;
      }
      is_hinted = false;
      if (busy) keys.each([&](int i) { histogram.tally(min(high - keys.items[i] >> shift, used)); });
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
      keys.number(ties, counts.before_warp, [&](int item, int number) {
        if (number >= last.wanted) wins ^= 1u << item;
      });
    }
  }
  const Counts counts = count(__popc(wins));
  blocks.tell(counts.in_block);
  return {wins, counts, floor};
}
