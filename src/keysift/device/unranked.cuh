// A row with no more than k tokens keeps them all. So the kernel that would score it writes its result, and top-k
// leaves it alone.
#pragma once
#include "device/lanes.cuh"
#include "device/rows.cuh"

// Whether all tokens of a range, which is not empty, are there. A whole warp calls it.
DEVICE bool is_whole(const Rows& rows, const Range& range) {
  const int step = PAGE_SIZE ? PAGE_SIZE : range.end - range.start, last = range.end - 1;
  bool whole = true;
#pragma unroll 1
  for (i64 position = range.start + i64(lane_id()) * step; position < i64(last) + step; position += 32 * i64(step))
    whole &= rows.locate(range.sequence, min(position, i64(last)), true).present();
  return __all_sync(ALL_LANES, whole);
}

struct Unranked {
  int* indices;  // [rows x key heads, k], from an aligned address
  i64 k;         // 0 if every row is ranked

  DEVICE bool covers(const Range& range) const { return range.end - range.start <= int(k); }

  // By a whole warp, if the row is covered. An empty one is left to top-k, which knows whether it is wanted.
  DEVICE void write(u32 unit, const Rows& rows, const Range& range) const {
    if (!range.end || !covers(range)) return;
    int* const own = indices + unit * k;
    const u32 length = range.end - range.start, lane = lane_id();
    u32 listed = 0, found = length;
    const bool has_all = is_whole(rows, range);
    const auto index = [&](u32 at) { return at < found ? int(range.start + at) : -1; };
    if (has_all && k % 4 == 0) {
#pragma unroll 2
      for (u32 at = 4 * lane; at < u32(k); at += 128)
        *reinterpret_cast<int4*>(own + at) = {index(at), index(at + 1), index(at + 2), index(at + 3)};
      return;
    }
    if (!has_all) {
#pragma unroll 1
      for (u32 first = 0; first < length; first += 32) {
        const u32 position = range.start + first + lane;
        const Place place = rows.locate(range.sequence, position, position < range.end);
        const u32 present = __ballot_sync(ALL_LANES, place.present());
        if (present >> lane & 1) own[listed + __popc(present & (1u << lane) - 1)] = position;
        listed += __popc(present);
      }
      found = listed;
    }
#pragma unroll 1
    for (u32 at = listed + lane; at < u32(k); at += 32) own[at] = index(at);
  }
};
