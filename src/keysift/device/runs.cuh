// Draft rows, which a decode kernel serves together.
#pragma once
#include "device/lanes.cuh"
#include "device/rows.cuh"

// Adjacent rows of one sequence, inside one aligned stretch of RUN_ROWS. They read their keys together. With a
// BAND, they also have one start, and lengths that round up to one multiple of it.
template <u32 BAND>
struct DraftRunOf {
  int rows;     // 0 if the first row is part of an earlier run
  Range range;  // covers what any of them sees

  // What the rows of a run have in common.
  struct Kind {
    decltype(Rows::sequences)::Type sequence;
    u32 start = 0, band = 0;

    DEVICE Kind(const Rows& all, u32 row) : sequence(all.sequences.load(row)) {
      if constexpr (BAND > 0) start = all.range(row).start, band = ceil_div(all.range(row).end - start, BAND);
    }
    DEVICE bool operator==(const Kind& other) const {
      return sequence == other.sequence & start == other.start & band == other.band;
    }
  };

  DEVICE static DraftRunOf at(const Rows& all, u32 first) {
    DraftRunOf run{1, all.range(first)};
    if constexpr (RUN_ROWS == 1) return run;
    const Kind kind(all, first);
#pragma unroll
    for (int i = 1; i < RUN_ROWS; i++) {
      const u32 row = min(first + i, u32(all.count) - 1);
      const Range own = all.range(row), known = run.range;
      const bool joins = Kind(all, row) == kind && run.rows == i && row == first + i && row % RUN_ROWS;
      run.rows += joins;
      if (joins && own.end)
        run.range = {known.end ? min(known.start, own.start) : own.start, max(known.end, own.end), own.sequence};
    }
    if (first % RUN_ROWS && Kind(all, first - 1) == kind) run.rows = 0;
    return run;
  }

  // The same in fewer instructions, where a whole warp asks. A lane reads each row.
  DEVICE static DraftRunOf of_warp(const Rows& all, u32 first) {
    if constexpr (RUN_ROWS == 1) return at(all, first);
    const u32 earlier = first % RUN_ROWS, most = min(RUN_ROWS - earlier, u32(all.count) - first), lane = lane_id();
    const u32 row = first + min(lane, most - 1);
    const Range own = all.range(row);
    const Kind kind(all, first);
    const bool follows_on = earlier && Kind(all, first - (earlier > 0)) == kind;
    const u32 rows = __reduce_min_sync(ALL_LANES, Kind(all, row) == kind ? most : lane);
    const bool sees = lane < rows && own.end;
    const int end = __reduce_max_sync(ALL_LANES, sees ? own.end : 0);
    const int start = STARTS_BYTES ? __reduce_min_sync(ALL_LANES, sees ? own.start : end) : 0;
    return {follows_on ? 0 : int(rows), {start, end, end ? int(kind.sequence) : 0}};
  }
};
