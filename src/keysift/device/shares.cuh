// Divides ragged work into equal shares, by lengths that only the GPU knows. The work is a line of units, such as rows,
// and a unit is some number of steps. Every block adds them all up for itself, so there is no planning kernel.
#pragma once
#include "device/async.cuh"
#include "device/counter.cuh"

// The `steps` of a unit that no share starts on, as it has no work or is done along with an earlier one.
constexpr int ALREADY_COUNTED = -1;

// The place before `step` of `unit`. Unless that is step 0, `steps` is all that the unit has. It is aligned because
// NVRTC 13.0 stores two fields of a share's end at once wherever that would suit its beginning.
struct alignas(8) Cut {
  u32 unit, step, steps;
};

struct Share {
  Cut begin, end;
  u32 total;  // the cost of all units

  // For units from `begin.unit` on. The vote shows the compiler that loops over them are uniform.
  DEVICE bool reaches(u32 unit) const { return __any_sync(ALL_LANES, unit < end.unit + (end.step > 0)); }

  // A whole warp finds the first unit from `unit` on that `has_work`, or else one that the share does not reach.
  template <class Test>
  DEVICE u32 next(u32 unit, Test has_work) const {
    for (; reaches(unit); unit += 32) {
      const u32 own = unit + lane_id();
      const u32 found = __ballot_sync(ALL_LANES, own < end.unit + (end.step > 0) && has_work(own));
      if (found) return unit + __ffs(found) - 1;
    }
    return unit;
  }
};

// The first `shares` start sooner than the others, by the time of so many steps.
struct alignas(8) HeadStart {
  u32 shares, steps;
};

// For `Balance::find`, in the place of a division that suits some batches better.
struct NoShortcut {
  DEVICE void count(int steps) {}
  DEVICE void add_up() {}
  DEVICE bool cut(Share& share, u32 number, u32 total, u32 start_cost, u32 steps) const { return false; }
};

// shares.py packs this. The cost of all units must be under 2^31.
struct Balance {
  i64 reciprocal;   // 2^32 / the number of shares, rounded up
  i64 start_cost;   // of starting on a unit, in steps
  i64 least_steps;  // a unit is never cut closer than this to either end

  // Where share `number` begins on a line whose units cost `total`, before that is moved to a cut.
  DEVICE u32 edge(u32 number, u32 total, HeadStart head) const {
    const u32 lead = head.shares ? min(head.steps, total / head.shares) : 0, rest = total - head.shares * lead;
    const u32 even = max(u32(rest * (number * u64(reciprocal)) >> 32), number * u32(least_steps));
    return even + min(number, head.shares) * lead;
  }

  // Whether share `other` begins inside the same unit as `share`, which has that `number` and begins inside one.
  DEVICE bool cuts_same_unit(u32 other, const Share& share, u32 number, HeadStart head) const {
    const int step = share.begin.step + edge(other, share.total, head) - edge(number, share.total, head);
    const int least = least_steps;
    return step >= least && step <= int(share.begin.steps) - least;
  }

  DEVICE u32 cost(int steps) const { return steps == ALREADY_COUNTED ? 0 : u32(start_cost) + steps; }

  // Sets `cut` if its edge, which lies `ahead` of the unit's start, is inside the unit. Then it moves on to the next.
  // The unit's steps come after `start` of its cost.
  DEVICE void look_for(Cut& cut, u32& ahead, u32 unit, int steps, u32 start) const {
    const u32 least = least_steps, step = max(ahead, start) - start;
    // Field by field: NVRTC 13.0 leaves the omitted ones unset in a choice between `Cut{unit}` and a whole one.
    const bool at_start = step < least, at_end = !at_start && step + least > steps;
    if (ahead < cost(steps)) cut.unit = unit + at_end, cut.step = at_start || at_end ? 0 : step, cut.steps = steps;
    ahead -= cost(steps);
  }

  // A block's first BLOCK_WARPS find share `number`, and end with a barrier: the named one, unless they are all.
  // With ENDS_EARLY a share ends behind its last unit, and not before the next that counts. Those must all have steps.
  // The `shortcut` is asked if each thread has one unit at most.
  template <int BARRIER = 0, bool ENDS_EARLY = false, int BLOCK_WARPS, class Steps, class Shortcut = NoShortcut>
  DEVICE void find(Share& share, int (&by_warp)[BLOCK_WARPS], u32 number, u32 units, Steps steps_of,
                   HeadStart head = {}, Shortcut shortcut = {}) const {
    const auto sync = [] { BARRIER ? sync_named(BARRIER, 32 * BLOCK_WARPS) : __syncthreads(); };
    const u32 each = ceil_div(units, 32u * BLOCK_WARPS), first = threadIdx.x * each;
    // Other warps only pass the barriers, since every instruction of theirs would delay these.
    const bool has_units = __any_sync(ALL_LANES, first < units);
    u32 own = 0, total, to_begin, to_end;
    const auto add_up = [&] {
      const u32 through = sum_through_lane(own);
      if (lane_id() == 31) by_warp[warp_id()] = through;
      if (threadIdx.x == 0) share.begin = share.end = {units, 0, 0};
      sync();
      const Counts counts = Counts::of_warps<BLOCK_WARPS>(by_warp, 0);
      shortcut.add_up(), total = counts.in_block;
      const u32 before = counts.before_warp + through - own;
      if (threadIdx.x == 0) share.total = total;
      const u32 stop = edge(number + 1, total, head), start = start_cost;
      to_begin = edge(number, total, head) - before;
      to_end = (ENDS_EARLY ? max(min(stop, total), start) - start : stop) - before;
    };
    // A thread counts its units, and then goes through them again for the cuts. One loop does both, so that with a unit
    // each the code runs straight through. Jumping over copies of `steps_of` would cost a short call up to 0.3 us.
    bool is_counted = false;
#pragma unroll 1
    for (u32 taken = 0; !is_counted || taken < each;) {
      const u32 unit = first + taken++;
      const int found = has_units ? steps_of(min(unit, units - 1)) : 0, steps = unit < units ? found : ALREADY_COUNTED;
      if (!is_counted) {
        own += cost(steps);
        if (taken < each) continue;
        shortcut.count(steps), add_up(), is_counted = true;
        if (!has_units) break;
        if (each > 1) {
          taken = 0;
          continue;
        }
        if (shortcut.cut(share, number, total, start_cost, steps)) break;
      }
      look_for(share.begin, to_begin, unit, steps, start_cost);
      look_for(share.end, to_end, unit, steps, ENDS_EARLY ? 0 : start_cost);
    }
    sync();
  }
};
