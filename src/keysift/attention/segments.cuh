// What a block of a decode kernel attends to. Without BALANCED that is one part of one row. With it, a dense block
// goes through a share of all rows' steps, in a segment for each run of rows that the share touches.
#pragma once
#include "attention/positions.cuh"
#include "attention/result.cuh"
#include "device/shares.cuh"

constexpr u32 STEP = 64, TO_THE_END = 0x7fffffff;  // in tokens
static_assert(BALANCED ? !SPARSE : RUN_ROWS == 1);

// Adjacent rows of one sequence, inside one aligned stretch of RUN_ROWS. They read their keys together.
struct Run {
  int rows;     // 0 if the first row is part of an earlier run
  Range range;  // covers what any of them sees

  DEVICE static Run at(const Rows& all, u32 first) {
    Run run{1, all.range(first)};
    if constexpr (RUN_ROWS == 1) return run;
    const auto sequence = all.sequences.load(first);
#pragma unroll
    for (int i = 1; i < RUN_ROWS; i++) {
      const u32 row = min(first + i, u32(all.count) - 1);
      const Range own = all.range(row), known = run.range;
      const bool joins = all.sequences.load(row) == sequence && run.rows == i && row == first + i && row % RUN_ROWS;
      run.rows += joins;
      if (joins && own.end)
        run.range = {known.end ? min(known.start, own.start) : own.start, max(known.end, own.end), own.sequence};
    }
    if (first % RUN_ROWS && all.sequences.load(first - 1) == sequence) run.rows = 0;
    return run;
  }
};

struct Segment {
  u32 row;
  u32 first, stop;  // dense ones count from the start of the run's range
  u32 target;       // the row of the result
  bool is_partial;
};

// The run that a share begins in the middle of. It has no rows if there is none.
struct alignas(8) Continued {
  u32 row, rows;
};

// A run that several shares take gets a partial result from each: in slot 2s + 1 from the share s that begins it, and
// in slot 2s from the others. A slot has RUN_ROWS rows.
struct Segments {
  Result whole, partial;
  Continued* continued;
  Balance balance;

  // A whole block finds share blockIdx.y.
  template <int BLOCK_WARPS>
  DEVICE void find(Share& share, int (&scratch)[BLOCK_WARPS], const Rows& rows) const {
    balance.find(share, scratch, blockIdx.y, rows.count, [&](u32 row) {
      const Run run = Run::at(rows, row);
      return run.rows ? int(ceil_div(u32(run.range.end - run.range.start), STEP)) : ALREADY_COUNTED;
    });
    if (blockIdx.x == 0 && threadIdx.x == 0)
      continued[blockIdx.y] = {share.begin.unit, share.begin.step ? u32(Run::at(rows, share.begin.unit).rows) : 0};
  }

  DEVICE static Segment of(const Share& share, u32 row) {
    const u32 first = row == share.begin.unit ? share.begin.step * STEP : 0;
    const u32 stop = row == share.end.unit ? share.end.step * STEP : TO_THE_END;
    const bool is_partial = first || stop != TO_THE_END;
    return {row, first, stop, is_partial ? (2 * blockIdx.y + !first) * RUN_ROWS : row, is_partial};
  }

  DEVICE const Result& result(const Segment& segment) const { return BALANCED && segment.is_partial ? partial : whole; }
};
