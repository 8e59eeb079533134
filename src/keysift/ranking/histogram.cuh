// The bins into which a block counts its scores, and the search for the one that holds the kth.
#pragma once
#include "ranking/row.cuh"

// Keys are unsigned and ordered as the ranking is. Those of 16-bit scores end in ZERO_BITS zeros.
constexpr u32 NO_KEY = 0, NAN_KEY = 1 << 16, MINUS_INFINITY_KEY = 0x00800000, ZERO_KEY = 0x80000000;
constexpr u32 INFINITY_KEY = -MINUS_INFINITY_KEY;
constexpr int ZERO_BITS = FORMAT == FLOAT32 ? 0 : FORMAT == BFLOAT16 ? 16 : 13;

DEVICE u32 key_of_number(u32 bits) {
  const u32 sign = int(bits) >> 31;
  return (bits ^ (sign | ZERO_KEY)) - sign;
}
DEVICE float number_of_key(u32 key) { return __uint_as_float(key < ZERO_KEY ? -key : key - ZERO_KEY); }

// The bin of the `wanted`th score counted, how many of that bin's scores are wanted, and how many it has.
struct alignas(16) Crossing {
  int bin, wanted, size;

  // A warp finds it among its lanes' bins, which start at each lane's `first_bin` and add up to `sum`.
  template <int COUNT>
  static DEVICE void find(Crossing& crossing, int wanted, int first_bin, const int (&sizes)[COUNT], int sum) {
    wanted -= sum_before_lane(sum);
    Crossing found = {0, 0, 0};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (wanted > 0) found = {first_bin + i, wanted, sizes[i]};
      wanted -= sizes[i];
    }
    if (found.wanted && wanted <= 0) crossing = found;
  }
};

// The scores of a crossing's bin, if they are few enough to be compared with each other.
template <int BLOCK>
struct CloseCallsOf {
  static constexpr int MOST = BLOCK < 512 ? BLOCK / 4 : 128;

  // `place` has the block's rank from bit 15, the warp from bit 10, and then the slot in that warp.
  struct alignas(8) Entry {
    float score;
    u32 place;
  };

  Entry own[MOST], of_team[MOST];
  u32 wins[BLOCK];
  u32 own_size;
  int first_in_team, earlier_winners;
};

// A block's shared memory. Its bins are zero before a round, and again once its crossing is found.
template <int BLOCK>
struct HistogramOf {
  static constexpr int BINS = 1 << DIGIT_BITS, OWN_BINS = BINS / BLOCK;

  struct alignas(OWN_BINS < 4 ? 4 * OWN_BINS : 16) Bins {
    int counts[OWN_BINS];
  };

  union {
    Bins bins[BLOCK];           // from the highest scores down
    CloseCallsOf<BLOCK> close;  // no round can follow them
  };
  int spare_bin;  // takes the keys that are out of a round's range, which is cheaper than branching round them
  Crossing crossing;
  Counter::Shared totals;

  // A barrier must follow.
  DEVICE void reset() { bins[threadIdx.x] = {}; }
  DEVICE void tally(u32 bin) { atomicAdd(reinterpret_cast<int*>(bins) + bin, 1); }

  static_assert(sizeof(close) <= sizeof(bins));
};
using CloseCalls = CloseCallsOf<THREADS>;
using Histogram = HistogramOf<THREADS>;

// A thread's winners, and their counts.
struct Marks {
  u32 wins;
  Counts counts;
  u32 floor = NO_KEY;  // no winner's key is lower
};

// The `Blocks` that rank a row, if it is only this one. cluster.cuh has the other kind.
struct OneBlock {
  static constexpr bool SHARES_ROW = false;

  template <int BLOCK>
  DEVICE Crossing find(HistogramOf<BLOCK>& histogram, int wanted, BlockCounter<BLOCK / 32>& count) const {
    __syncthreads();
    const auto own = histogram.bins[threadIdx.x];
    histogram.reset();
    int sum = 0;
#pragma unroll
    for (int size : own.counts) sum += size;
    const Counts counts = count(sum);
    wanted -= counts.before_warp;
    if (wanted > 0 && wanted <= counts.in_warp)
      Crossing::find(histogram.crossing, wanted, threadIdx.x * histogram.OWN_BINS, own.counts, sum);
    __syncthreads();
    return histogram.crossing;
  }

  DEVICE int rank() const { return 0; }
  DEVICE u32 sample(u32 own) const { return own; }
  DEVICE int slots(int own) const { return own; }
  DEVICE void tell(int) const {}
  DEVICE int before() const { return 0; }
};
