// Finds the best k of most float32 rows in one round, whose bins divide the range of a sample evenly. The few scores
// that share the kth's bin are then compared with each other.
#pragma once
#include "ranking/histogram.cuh"

// 16-bit scores have too many ties, and small blocks too few lanes to compare them.
constexpr bool TRIES_VALUES = FORMAT == FLOAT32 && THREADS >= 128;

// A higher score never has a later bin, however this rounds. NaN has the last.
struct Ruler {
  static constexpr u32 LAST_BIN = Histogram::BINS - 1;

  float factor, offset;

  // From a sample of each thread's, with one barrier. The sample takes the middle of the bins or, if the row has so few
  // `losers` that the kth may lie far below it, only the first.
  DEVICE Ruler(u32 sample, int losers, Counter::Shared& by_warp, int warps) {
    const bool is_finite = fabsf(__uint_as_float(sample)) < number_of_key(INFINITY_KEY);
    const u32 key = key_of_number(sample);
    const u32 highest = __reduce_max_sync(ALL_LANES, is_finite ? key : 0);
    const u32 lowest = __reduce_min_sync(ALL_LANES, is_finite ? key : ~0u);
    if (lane_id() == 0) by_warp[0][warp_id()] = highest, by_warp[1][warp_id()] = lowest;
    __syncthreads();
    const float high = number_of_key(__reduce_max_sync(ALL_LANES, u32(by_warp[0][lane_id() % warps])));
    const float low = number_of_key(__reduce_min_sync(ALL_LANES, u32(by_warp[1][lane_id() % warps])));
    const float bottom = losers < 128 ? 0.75f : 0.125f, top = 0.875f;
    factor = __fdividef(top - bottom, high - low), offset = fmaf(-low, factor, bottom);
  }

  DEVICE bool is_usable() const { return factor > 0 && factor < number_of_key(INFINITY_KEY); }

  DEVICE float height(u32 score) const { return __saturatef(fmaf(__uint_as_float(score), factor, offset)); }

  // The whole part of LAST_BIN x (1 - height). A subnormal's bits are a whole number, so that takes no conversion.
  DEVICE u32 bin(u32 score) const {
    constexpr float LAST = LAST_BIN * 0x1p-149f;
    return __float_as_uint(__fmaf_rz(height(score), -LAST, LAST));
  }

  // Its sign bit is set just if the score's bin comes before `bin`, since rounding keeps a sign.
  DEVICE float past(u32 score, int bin) const { return fmaf(height(score), -float(LAST_BIN), int(LAST_BIN) - bin); }
};

// Gives the winners among the close calls to their threads, and adds them to the counts that `count` has been given.
// The warps take the calls in turn, and each lane compares one other with it.
template <int BLOCK, class Blocks>
DEVICE void settle(CloseCallsOf<BLOCK>& close, const Crossing& crossing, BlockCounter<BLOCK / 32>& count,
                   Blocks& blocks) {
  if constexpr (Blocks::SHARES_ROW) blocks.send_close_calls(close);
  int number = warp_id();
  if (__any_sync(ALL_LANES, number >= crossing.size)) return;
  if constexpr (Blocks::SHARES_ROW) blocks.wait_for_close_calls();
  const auto* entries = Blocks::SHARES_ROW ? close.of_team : close.own;
#pragma unroll 1
  do {
    const auto own = entries[number];
    const int rank = Blocks::SHARES_ROW ? own.place >> 15 : 0, warp = own.place >> 10 & 31;
    int better = 0, at = lane_id();
#pragma unroll 1
    do {
      const auto other = entries[at];
      const bool is_better = other.score > own.score | (other.score == own.score & other.place < own.place);
      better += __popc(__ballot_sync(ALL_LANES, is_better & at < crossing.size));
    } while (__any_sync(ALL_LANES, (at += 32) < crossing.size));
    if (lane_id() || better >= crossing.wanted) continue;
    if (rank < blocks.rank()) atomicAdd(&close.earlier_winners, 1);
    if (rank != blocks.rank()) continue;
    atomicOr(&close.wins[32 * warp + (own.place >> 2 & 31)], 1u << ((own.place >> 5 & 28) + own.place % 4));
    count.add(warp);
  } while (__any_sync(ALL_LANES, (number += BLOCK / 32) < crossing.size));
}

// Items that are no candidates are NaN. If it gives up, the histogram is as it was.
template <int COUNT, int BLOCK, class Blocks>
DEVICE bool mark_by_values(Marks& marks, HistogramOf<BLOCK>& histogram, const Tile<COUNT, BLOCK>& scores, int slots,
                           int k, BlockCounter<BLOCK / 32>& count, Blocks& blocks) {
  const bool busy = scores.warp_slot() < slots;
  const u32 sample = blocks.sample(busy ? scores.items[0] : ABSENT_BITS);
  const Ruler ruler(sample, blocks.slots(slots) - k, histogram.totals, BLOCK / 32);
  if (!ruler.is_usable()) return false;
  if (busy) scores.each([&](int i) { histogram.tally(ruler.bin(scores.items[i])); });
  const Crossing crossing = blocks.find(histogram, k, count);
  if (crossing.bin == ruler.LAST_BIN || crossing.size > histogram.close.MOST) return false;

  auto& close = histogram.close;
  if constexpr (Blocks::SHARES_ROW) blocks.expect_close_calls(close, crossing);
  u32 wins = 0, calls = 0;
  Ruler again = ruler;
  if (COUNT > 16) asm volatile("" : "+r"(reinterpret_cast<u32&>(again.offset)));  // or the bins are kept, and spill
  if (busy) {
    const uint2 before = scores.signs([&](u32 score) {
      return float2{again.past(score, crossing.bin), again.past(score, crossing.bin + 1)};
    });
    wins = before.x, calls = before.x ^ before.y;
  }
  count.put(__reduce_add_sync(ALL_LANES, __popc(wins)));
#pragma unroll 1
  for (; calls; calls &= calls - 1) {
    const u32 at = atomicInc(&close.own_size, close.MOST);  // ptxas would wrap an atomicAdd in votes
    const u32 item = __ffs(calls) - 1, slot = lane_id() * 4 + scores.distance(item);
    close.own[at] = {__uint_as_float(scores.pick(item)), u32(blocks.rank() << 15 | warp_id() << 10) | slot};
  }
  __syncthreads();
  settle(close, crossing, count, blocks);
  __syncthreads();
  wins |= close.wins[threadIdx.x];
  marks = {wins, count.get(__reduce_add_sync(ALL_LANES, __popc(wins)))};
  return true;
}
