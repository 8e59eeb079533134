// How kernels whose rows share keys deal them out. A run is the adjacent rows of one sequence inside one aligned
// stretch of `stretch` rows. Only the device knows where sequences change, so every warp works out its block's runs.
#pragma once
#include "device/rows.cuh"
#include "device/warp.cuh"

struct Run {
  int first_row, rows, kv_head, part, sequence;
  int start, end;                // what any of its rows sees
  int common_start, common_end;  // what all of them see, leaving out those that see nothing
  int first_tile, tiles;

  // Of `count` tiles from `first`.
  DEVICE void take_part(int first, u32 count, u32 parts) {
    const u32 each = ceil_div(count, parts), skipped = min(part * each, count);
    first_tile = first + skipped, tiles = min(each, count - skipped);
  }

  template <int TOKENS>
  DEVICE bool all_see(int tile) const {
    return tile * TOKENS >= common_start && tile * TOKENS <= common_end - TOKENS;
  }
};

struct Runs {
  Rows rows;
  i64 stretch, kv_heads, parts;
  i64 spare;  // blocks, for each KV head and part, that take the runs which begin inside a stretch

  DEVICE bool follows_on(i64 row) const { return rows.sequences.load(row) == rows.sequences.load(row - 1); }

  template <int TOKENS>
  DEVICE Run measure(int first_row, int kv_head, int part) const {
    constexpr int FAR = 0x7fffffff;
    Run run{first_row, 0, kv_head, part, 0, FAR, 0, 0, FAR};
    const int most = min(stretch - first_row % u32(stretch), rows.count - first_row);
    for (int base = 0; base == run.rows && base < most; base += 32) {
      const int local = base + threadIdx.x % 32;
      const Range range = local < most ? rows.range(first_row + local) : Range{};
      const u32 breaks = __ballot_sync(ALL_LANES, local >= most || (local && !follows_on(first_row + local)));
      run.rows += breaks ? __ffs(breaks) - 1 : 32;
      const bool live = local < run.rows && range.end;
      run.sequence = max(run.sequence, __reduce_max_sync(ALL_LANES, live ? range.sequence : 0));
      run.start = min(run.start, __reduce_min_sync(ALL_LANES, live ? range.start : FAR));
      run.end = max(run.end, __reduce_max_sync(ALL_LANES, live ? range.end : 0));
      run.common_start = max(run.common_start, __reduce_max_sync(ALL_LANES, live ? range.start : 0));
      run.common_end = min(run.common_end, __reduce_min_sync(ALL_LANES, live ? range.end : FAR));
    }
    run.take_part(run.start / TOKENS, run.end ? (run.end - 1) / TOKENS + 1 - run.start / TOKENS : 0, parts);
    return run;
  }

  // Calls `visit` with each of this block's runs. Spare blocks come first, as their work is the least known. Each of
  // the others takes the run that opens one stretch, from the last stretch down, so that causal rows go longest first.
  template <int TOKENS, class Visit>
  DEVICE void for_each(Visit visit) const {
    const u32 kv_head = blockIdx.x % u32(kv_heads), rest = blockIdx.x / u32(kv_heads);
    const u32 part = rest % u32(parts), number = rest / u32(parts), count = rows.count;
    const bool is_spare = number < spare;
    const u32 step = is_spare ? spare : 1;
    u32 base = is_spare ? number : (ceil_div(count, u32(stretch)) - 1 - (number - spare)) * stretch;
    for (const u32 stop = is_spare ? count : base + 1; base < stop; base += 32 * step) {
      const u32 row = base + threadIdx.x % 32 * step;
      u32 opening = __ballot_sync(ALL_LANES, row < stop && (!is_spare || (row % u32(stretch) && !follows_on(row))));
      for (; opening; opening &= opening - 1) visit(measure<TOKENS>(base + (__ffs(opening) - 1) * step, kv_head, part));
    }
  }
};
