// How the Hopper scoring kernel's work is dealt out. The producer and the consumers each derive the same schedule.
#pragma once
#include "device/numbers.cuh"
#include "device/shares.cuh"
#include "device/unranked.cuh"

// As `Columns` in job.py.
enum Columns { TOKENS, TOUCHED_BLOCKS, WHOLE_BLOCKS, LISTED_TOKENS, SAMPLED_TOKENS };

constexpr int STAGE_KEYS = 128;
constexpr int FAR = 0x7fffffff;

struct Window {
  i64 first, width, keep_first, keep_last;
  const int* blocks;
  i64 block_count;
  Unranked unranked;
};

// One row. `low` and `high` are columns. The others count entries, which differ from columns only in a list.
struct Span {
  int sequence;  // -1 if the row has no columns to score
  int low, high;
  int start, end, head_end, tail_start;
};

DEVICE Span span_of(const Rows& rows, const Window& window, int first_row, int index) {
  const int last = int(rows.count) - 1;
  const Range range = rows.range(min(first_row + min(index, TILE_ROWS - 1), last));
  const bool exists = index < TILE_ROWS && first_row + index <= last;
  int start = exists ? range.start : 0, end = exists ? range.end : 0;
  int head_end = start + int(window.keep_first), tail_start = end - int(window.keep_last);
  if constexpr (COLUMNS == TOUCHED_BLOCKS) {
    head_end = ceil_div(max(head_end, start + 1), BLOCK_SIZE), tail_start = min(tail_start, end - 1) / BLOCK_SIZE;
    start /= BLOCK_SIZE, end = ceil_div(end, BLOCK_SIZE);
  } else if constexpr (COLUMNS == WHOLE_BLOCKS || COLUMNS == SAMPLED_TOKENS) {
    head_end = start = ceil_div(start, BLOCK_SIZE), tail_start = end /= BLOCK_SIZE;
  }
  int low = start, high = end;
  if constexpr (COLUMNS == LISTED_TOKENS) low = 0, high = end ? int(window.block_count) * BLOCK_SIZE : 0;
  const int first = FROM_ZERO ? 0 : int(window.first), stop = first + int(window.width);
  low = FROM_ZERO ? 0 : clamp(low, first, stop), high = FROM_ZERO ? min(u32(high), u32(stop)) : clamp(high, low, stop);
  return {high - low > int(window.unranked.k) ? range.sequence : -1, low, high, start, end, head_end, tail_start};
}

// A share of the columns of one tile of rows, for one key head. `begin` and `end` are fractions, in units of 2^-32.
// With ROUND_ROBIN the splits take stages round-robin instead, so that each knows its first ones without the row's end.
struct Item {
  int first_row, group;
  u64 begin, end;
  u32 split, splits;
};

// What a stage costs if `sets` have rows in its pass. plan.py has the cost for all. To guess too low is worse than too
// high, as one block then holds up the rest.
DEVICE int steps_of_stage(int sets) { return !MIXED ? 1 : sets == 1 && WGMMA ? 2 : sets + 2; }

// Of all passes over a tile of rows, if the rows of a sequence are adjacent.
DEVICE int steps_of_tile(const Rows& rows, const Window& window, u32 tile) {
  int steps = 0, most = 0, sequence = -1, first_set = 0, each = 1;
#pragma unroll 8
  for (int row = 0; row < TILE_ROWS; row++) {
    const Span span = span_of(rows, window, tile * TILE_ROWS, row);
    if (span.sequence >= 0 && span.sequence != sequence)
      steps += most * each, most = 0, sequence = span.sequence, first_set = row / ROWS;
    if (MIXED && span.sequence >= 0) each = steps_of_stage(row / ROWS - first_set + 1);
    most = max(most, span.sequence < 0 ? 0 : int(ceil_div<u32>(span.high, STAGE_KEYS) - u32(span.low) / STAGE_KEYS));
  }
  return steps + most * each;
}

// A decode batch may have many rows that are too short to be scored. Their tiles then cost nothing.
constexpr bool SKIPS_IDLE = BALANCED && !MIXED && COLUMNS == TOKENS && !LIST_CAPACITY;

// A whole warp finds the round after `round` in which its block has an item, or else one past its last.
DEVICE int next_round(const Rows& rows, const Window& window, const Share& share, int round) {
  if constexpr (!SKIPS_IDLE) return round + 1;
  const auto has_work = [&](u32 tile) { return steps_of_tile(rows, window, tile) > 0; };
  return share.next(share.begin.unit + round + 1, has_work) - share.begin.unit;
}

constexpr u64 ALL_COLUMNS = u64(1) << 32;

// It aims at the middle of the cut's step, so that rounding cannot move it to another.
DEVICE u64 fraction_at(const Cut& cut) {
  const u32 fraction = fminf(fmaf(cut.step, 0x1p32f, 0x1p31f) * fast_inverse(max(cut.steps, 1u)), 0x1.fffffep31f);
  return cut.step ? fraction : 0;
}

// A BALANCED block takes one key head of a share of the stages. Otherwise, of the tiles, counted once for each key
// head, the first `whole` are one item each, and the others are split.
struct Schedule {
  i64 tiles, whole, splits;
  i64 split_share;  // 2^32 / splits, rounded up
  Balance balance;

  DEVICE u32 split_tiles() const { return u32(tiles) * GROUPS - u32(whole); }

  // Blocks take items back and forth, which evens out causal rows. Neighbours differ in their rows, and so share keys.
  DEVICE u32 number(int round) const {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  DEVICE bool has_item(const Share& share, int round) const {
    if constexpr (BALANCED) return share.reaches(share.begin.unit + round);
    return number(round) < u32(whole) + split_tiles() * u32(splits);
  }

  DEVICE Item item(const Share& share, int round) const {
    if constexpr (BALANCED) {
      const u32 tile = share.begin.unit + round;
      const u64 begin = fraction_at(share.begin), end = fraction_at(share.end);  // side by side, with no branch
      return {int(tile) * TILE_ROWS, int(blockIdx.x % GROUPS), round ? 0 : begin,
              tile == share.end.unit ? end : ALL_COLUMNS};
    }
    u64 begin = 0, end = ALL_COLUMNS;
    u32 at = number(round), split = 0;
    const bool is_split = at >= u32(whole);
    if (is_split) {
      split = (at - u32(whole)) / split_tiles();
      at -= split * split_tiles();
      begin = min(split * u64(split_share), ALL_COLUMNS), end = min(begin + split_share, ALL_COLUMNS);
    }
    const u32 group = GROUPS > 1 ? at / u32(tiles) : 0;
    return {int(at - group * u32(tiles)) * TILE_ROWS, int(group), begin, end, split, is_split ? u32(splits) : 1};
  }
};

// The rows of an item that share a sequence, and the item's share of their columns.
struct Pass {
  int sequence;  // -1 when there are no more
  int begin, stop;
  u32 splits;

  DEVICE u32 step() const { return (ROUND_ROBIN ? splits : 1) * STAGE_KEYS; }
  DEVICE u32 column(u32 stage) const { return begin + stage * step(); }
  DEVICE u32 stages() const { return (stop - begin + step() - STAGE_KEYS) / step(); }
};

constexpr int ROWS_PER_LANE = ceil_div(SETS * ROWS, 32);

// A warp holds a tile's spans, lane l those of rows l + 32 i. If there is only one row, every lane has it.
DEVICE int row_of_lane(int i) { return TILE_ROWS == 1 ? 0 : 32 * i + threadIdx.x % 32; }
DEVICE int least_of_rows(int x) { return TILE_ROWS == 1 ? x : __reduce_min_sync(ALL_LANES, x); }
DEVICE int most_of_rows(int x) { return TILE_ROWS == 1 ? x : __reduce_max_sync(ALL_LANES, x); }

// The pass for the highest sequence under `below`. A whole warp calls it.
DEVICE Pass next_pass(const Span (&spans)[ROWS_PER_LANE], int below, const Item& item) {
  int sequence = -1, low = FAR, high = 0;
  for (const Span& span : spans) sequence = max(sequence, span.sequence < below ? span.sequence : -1);
  sequence = most_of_rows(sequence);
  if (sequence < 0) return {-1, 0, 0};
  for (const Span& span : spans)
    if (span.sequence == sequence) low = min(low, span.low), high = max(high, span.high);
  const u32 first = FROM_ZERO ? 0 : u32(least_of_rows(low)) / STAGE_KEYS;
  const u32 stages = ceil_div<u32>(most_of_rows(high), STAGE_KEYS) - first;
  if (ROUND_ROBIN)
    return {sequence, int(first + item.split) * STAGE_KEYS, int(first + stages) * STAGE_KEYS, item.splits};
  const auto edge = [&](u64 fraction) { return int(first + (stages * fraction >> 32)) * STAGE_KEYS; };
  return {sequence, edge(item.begin), edge(item.end)};
}
