// Where one thread's scores go during a pass: all into a matrix or, with a LIST_CAPACITY, the best into lists.
#pragma once
#include "device/cache_hints.cuh"
#include "device/lanes.cuh"
#include "ranking/marks.cuh"
#include "scoring/queries.cuh"

DEVICE float absent_score() { return __uint_as_float(ABSENT_BITS); }

// A score at the edge of a range, among forced columns or of a key that is not there.
DEVICE float edge_score(float score, const Span& span, int column, int entry, bool marks_absent) {
  const float infinity = __uint_as_float(0x7f800000);
  const int at = COLUMNS == LISTED_TOKENS ? entry : column;
  const bool kept = at < span.head_end || at >= span.tail_start;
  if constexpr (COLUMNS == TOUCHED_BLOCKS) return kept ? infinity : entry < 0 ? -infinity : score;
  return entry < 0 ? (marks_absent ? absent_score() : -infinity) : kept ? infinity : score;
}

DEVICE void store_score(float& to, float score) {
  if constexpr (HOLDS_SCORES) store_held(to, score);
  else to = score;
}

// A thread's rows lie four apart, and its keys eight. `column` is that of its first key.
struct MatrixWriter {
  float* out;  // at column 0 of its first row
  i64 row_stride;
  const int* origins;  // from its first row, as are the spans. They count only if it is PACKED.
  const Span* spans;
  u32 rows;  // a bit for each of its rows that it writes
  bool marks_absent;

  DEVICE void write(const Scores& scores, int column, bool plain, const int* entries, int) const {
    each(column, [&](int i, int key, float& to) {
      if (plain) store_score(to, scores[i][key]);
    });
    if (plain) return;
    each(column, [&](int i, int key, float& to) {
      const Span& span = spans[4 * i];
      const int own = column + 8 * key;
      if (own >= span.low && own < span.high)
        store_score(to, edge_score(scores[i][key], span, own, entries[8 * key], marks_absent));
    });
  }

  DEVICE void flush(int) const {}

  template <class Visit>
  DEVICE void each(int column, Visit visit) const {
    float* at = out + column;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++, at += 4 * row_stride) {
      if (PACKED && i) at = out + column + (i64(origins[4 * i]) - origins[0]);
#pragma unroll
      for (int key = 0; key < KEYS_PER_THREAD; key++)
        if (rows >> i & 1) visit(i, key, at[8 * key]);
    }
  }
};

// `Sifting` of tuned.py. See docs/kernels/select.md.
struct Sifting {
  const int* best_blocks;  // [T, depth]: the best of each row's samples, and their scores
  const float* best_scores;
  i64 depth, stride;
  uint2* lists;  // [T, LIST_CAPACITY]: scores and their columns, in no order
  u32* sizes;    // [T, 32], from 0: a line for each counter, as atomics on one line queue up
};

// A score clears it by reaching `least` or, from column `ties_end` on, `higher`. So whatever fails ranks below whatever
// clears. NaN clears no threshold, and nothing clears a threshold of NaN.
struct alignas(16) Threshold {
  float least, higher;
  u32 ties_end;

  DEVICE bool is_cleared(float score, u32 column) const { return score >= (column < ties_end ? least : higher); }
};

// NaN follows infinity.
DEVICE float next_above(float x) {
  return __uint_as_float(x < 0 ? __float_as_uint(x) - 1 : __float_as_uint(fabsf(x)) + 1);
}

// A whole warp finds the worst of a row's best samples. With too few of them, the padding lets every number through.
DEVICE Threshold find_threshold(const Sifting& sifting, i64 row) {
  const int depth = sifting.depth;
  const float* scores = sifting.best_scores + row * depth;
  float least = __uint_as_float(0x7f800000);
  for (int at = lane_id(); at < depth; at += 32) least = fminf(least, scores[at]);
#pragma unroll
  for (int flip = 1; flip < 32; flip *= 2) least = fminf(least, __shfl_xor_sync(ALL_LANES, least, flip));
  u32 ties_end = 0;
  for (int at = lane_id(); at < depth; at += 32) {
    const int block = sifting.best_blocks[row * depth + at];
    if (scores[at] == least) ties_end = max(ties_end, block < 0 ? ~0u : (block + 1) * u32(sifting.stride));
  }
  return {least, next_above(least), __reduce_max_sync(ALL_LANES, ties_end)};
}

#if LIST_CAPACITY
// For threads that have one row. A score is stored two writes after its place is asked for, so nothing waits.
struct ListWriter {
  const Sifting& to;
  u32 row;
  const Span* span;
  Threshold threshold;
  u32 places[2][KEYS_PER_THREAD];  // for the even writes, and the odd
  uint2 waiting[2][KEYS_PER_THREAD];

  DEVICE void write(const Scores& scores, int column, bool plain, const int* entries, int parity) {
    flush(parity);
    float own[KEYS_PER_THREAD];
#pragma unroll
    for (int key = 0; key < KEYS_PER_THREAD; key++) own[key] = scores[0][key];
    if (!plain) {
#pragma unroll
      for (int key = 0; key < KEYS_PER_THREAD; key++) {
        const int at = column + 8 * key;
        const int entry = at >= span->low && at < span->high ? entries[8 * key] : -1;
        own[key] = edge_score(own[key], *span, at, entry, true);  // absent is NaN, which clears no threshold
      }
    }
#pragma unroll
    for (int key = 0; key < KEYS_PER_THREAD; key++) {
      waiting[parity][key] = {__float_as_uint(own[key]), u32(column + 8 * key)};
      if (threshold.is_cleared(own[key], column + 8 * key)) places[parity][key] = atomicAdd(to.sizes + row * 32, 1);
    }
  }

  DEVICE void flush(int parity) {
#pragma unroll
    for (int key = 0; key < KEYS_PER_THREAD; key++) {
      if (places[parity][key] < LIST_CAPACITY)
        to.lists[row * LIST_CAPACITY + places[parity][key]] = waiting[parity][key];
      places[parity][key] = ~0u;
    }
  }
};
#endif
