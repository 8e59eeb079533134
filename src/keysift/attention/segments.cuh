// What a block of a decode kernel attends to. Without BALANCED that is one part of one row. With it, a block goes
// through a share of all rows' steps, in a segment for each run of rows that the share touches.
#pragma once
#include "attention/continued.cuh"
#include "attention/positions.cuh"
#include "attention/result.cuh"
#include "device/runs.cuh"
#include "device/shares.cuh"

constexpr u32 STEP = STEP_TOKENS, TO_THE_END = 0x7fffffff;  // in tokens
static_assert(RUN_ROWS == 1 || (BALANCED && !SPARSE));

using DraftRun = DraftRunOf<BAND_TOKENS>;

struct Segment {
  u32 row;
  u32 first, stop;  // dense ones count from the start of the run's range
  u32 target;       // the row of the result
  bool is_partial;
};

struct EveryRow {
  DEVICE bool operator()(u32) const { return true; }
};

// A run that several shares take gets a partial result from each: in slot 2s + 1 from the share s that begins it, and
// in slot 2s from the others. A slot has RUN_ROWS rows.
struct Segments {
  Result whole, partial;
  Continued* continued;
  Balance balance;

  // A whole block finds share blockIdx.y, of the rows that are taken. Sparse ones have `width` columns.
  template <int BLOCK_WARPS, class Taken = EveryRow>
  DEVICE void find(Share& share, int (&scratch)[BLOCK_WARPS], const Rows& rows, u32 width = 0,
                   Taken is_taken = {}, HeadStart head = {}) const {
    const auto steps = [&](u32 row) {
      const DraftRun run = DraftRun::at(rows, row);
      const u32 length = run.range.end - run.range.start;
      return is_taken(row) && run.rows ? int(ceil_div(SPARSE ? min(length, width) : length, STEP)) : ALREADY_COUNTED;
    };
    balance.find(share, scratch, blockIdx.y, rows.count, steps, head);
  }

  // One warp of every block calls it once, in the place of let_next_kernel_start. The fence lets the merge read its
  // part before this kernel ends. It takes about 0.5 us, so the warp should have something else to wait for.
  DEVICE void let_merge_start(const Share& share, const Rows& rows, HeadStart head = {}) const {
    if (blockIdx.x == 0) {
      Continued run{share.begin.unit, 0, 0, 0};
      if (share.begin.step) {
        run.rows = DraftRun::of_warp(rows, run.row).rows;
#pragma unroll 1
        for (u32 other = lane_id(); other < gridDim.y; other += 32)
          if (balance.cuts_same_unit(other, share, blockIdx.y, head)) run.shares++, run.earlier += other < blockIdx.y;
      }
      run.shares = __reduce_add_sync(ALL_LANES, run.shares), run.earlier = __reduce_add_sync(ALL_LANES, run.earlier);
      if (lane_id() == 0) continued[blockIdx.y] = run, __threadfence();
      __syncwarp();
    }
    let_next_kernel_start();
  }

  DEVICE static Segment of(const Share& share, u32 row) {
    const u32 first = row == share.begin.unit ? share.begin.step * STEP : 0;
    const u32 stop = row == share.end.unit ? share.end.step * STEP : TO_THE_END;
    const bool is_partial = first || stop != TO_THE_END;
    return {row, first, stop, is_partial ? (2 * blockIdx.y + !first) * RUN_ROWS : row, is_partial};
  }

  DEVICE const Result& result(const Segment& segment) const { return BALANCED && segment.is_partial ? partial : whole; }
};
