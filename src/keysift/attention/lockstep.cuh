// The order in which a block goes through its share, so that sequences with a long prefix in common find its pages in
// L2. As far as they can, all blocks read step `s` of their runs at time `s`, modulo the length of a share.
#pragma once
#include "attention/segments.cuh"

struct Lockstep {
  static constexpr u32 NO_ROW = 0x7fffffff;

  const Share& share;
  bool defers;  // the run that the share begins inside, which then comes last

  // L2 keeps runs of up to `kept_steps` in any order. Their shared and own pages are then best read side by side.
  DEVICE Lockstep(const Share& share, u32 kept_steps)
      : share(share), defers(share.begin.step && share.begin.steps > kept_steps) {}

  // Follow both with `share.reaches`.
  DEVICE u32 first() const { return defers ? from(share.begin.unit + 1) : share.begin.unit; }
  DEVICE u32 after(u32 row, u32 run_rows) const { return is_deferred(row) ? NO_ROW : from(row + run_rows); }

  // How far a block jumps ahead in the deferred run, if its share of that ends after `stop` tokens.
  DEVICE u32 lead(u32 stop) const {
    const u32 period = max(share.total / gridDim.y, 1u);
    return (period - ceil_div(stop, STEP) % period) % period * STEP;
  }

  DEVICE bool is_deferred(u32 row) const { return defers && row == share.begin.unit; }
  DEVICE u32 from(u32 row) const { return !share.reaches(row) && defers ? share.begin.unit : row; }
};
