// What the blocks of a cluster tell each other while they rank one row, of which each holds a slice.
#pragma once
#include "device/remote.cuh"
#include "ranking/radix.cuh"

constexpr int MOST_BLOCKS = 16;

// A round's bins make 32 groups, each with a pair of bins for every lane.
constexpr int GROUPS = 32, GROUP_BINS = 64;
static_assert(Selector::BINS == GROUPS * GROUP_BINS && ITEMS * THREADS < 1 << 16);

// Every message has a place and a barrier of its own, so nothing waits for one to be free again.
struct Mailbox {
  static constexpr int LISTS = 2 * ceil_div(32 - ZERO_BITS, DIGIT_BITS), COUNTS = 2;

  alignas(16) u32 lists[LISTS][MOST_BLOCKS][32];  // 0 for the blocks that a cluster lacks
  int counts[COUNTS][MOST_BLOCKS];
  Barrier landed[LISTS + COUNTS];
  u32 own_pairs[GROUPS][32], own_sums[GROUPS];  // a pair is two counts of 16 bits
};

// The `Blocks` of radix.cuh.
struct Cluster {
  static constexpr bool SHARES_ROW = true;

  Mailbox& mailbox;
  const int rank = cluster_rank(), size = cluster_size();
  int lists = 0, counts = 0;

  // Tells the others that this block can take messages. Follow with cluster_wait().
  DEVICE void open() const {
#pragma unroll
    for (int first = 0; first < sizeof(mailbox.lists) / 16; first += THREADS)
      if (const u32 at = first + threadIdx.x; at < sizeof(mailbox.lists) / 16 && at / 8 % MOST_BLOCKS >= size)
        reinterpret_cast<uint4*>(mailbox.lists)[at] = {};
    if (const int own = warp_id(); lane_id() == 0 && own < Mailbox::LISTS + Mailbox::COUNTS) {
      mailbox.landed[own].init(1);
      mailbox.landed[own].arrive_expecting(4 * size * (own < Mailbox::LISTS ? 32 : 1));
      publish_barriers();
    }
    cluster_arrive_relaxed();
  }

  // Whole histograms would take longer to send than two short lists do: the sums by groups, and then the bins of the
  // group that holds the `wanted`th key. Warp `b` sends to block `b`.
  DEVICE Crossing find(Selector& selector, int wanted, Counter&) {
    __syncthreads();
#pragma unroll
    for (int first = 0; first < GROUPS; first += WARPS) {
      int2& bins = reinterpret_cast<int2*>(selector.bins)[32 * first + threadIdx.x];
      const int2 own = bins;
      bins = {0, 0};
      mailbox.own_pairs[first + warp_id()][lane_id()] = own.x | own.y << 16;
      const int sum = __reduce_add_sync(ALL_LANES, own.x + own.y);
      if (lane_id() == 0) mailbox.own_sums[first + warp_id()] = sum;
    }
    __syncthreads();
    if (__any_sync(ALL_LANES, warp_id() < size)) {  // the vote shows that it is uniform
      post(lists, mailbox.own_sums);
      const int sum = add_up(lists, [](u32 word) { return word; });
      const bool is_earlier = sum_through_lane(sum) < wanted;
      const int group = __popc(__ballot_sync(ALL_LANES, is_earlier));
      post(lists + 1, mailbox.own_pairs[group]);
      if (__any_sync(ALL_LANES, warp_id() == 0)) {
        wanted -= __reduce_add_sync(ALL_LANES, is_earlier ? sum : 0);
        u32 both = 0;
        const int second = add_up(lists + 1, [&](u32 pair) { return both += pair, pair >> 16; });
        const int sizes[] = {int(both - (u32(second) << 16)), second};
        Crossing::find(selector.crossing, wanted, group * GROUP_BINS + 2 * lane_id(), sizes);
      }
    }
    lists += 2;
    __syncthreads();
    return selector.crossing;
  }

  DEVICE void post(int list, const u32 (&words)[32]) const {
    send(warp_id(), &mailbox.lists[list][rank][lane_id()], words[lane_id()], mailbox.landed[list]);
  }

  // Over all blocks, for this lane.
  template <class Term>
  DEVICE int add_up(int list, Term term_of) const {
    mailbox.landed[list].wait(0);
    int sum = 0;
#pragma unroll
    for (const auto& words : mailbox.lists[list]) sum += term_of(words[lane_id()]);
    return sum;
  }

  DEVICE void tell(int count) {
    if (threadIdx.x < size)
      send(threadIdx.x, &mailbox.counts[counts][rank], count, mailbox.landed[Mailbox::LISTS + counts]);
    ++counts;
  }

  // The sum of what earlier blocks last told. By then, all have read their slices.
  DEVICE int before() const {
    mailbox.landed[Mailbox::LISTS + counts - 1].wait(0);
    return __reduce_add_sync(ALL_LANES, lane_id() < rank ? mailbox.counts[counts - 1][lane_id()] : 0);
  }
};
