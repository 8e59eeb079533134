// What a team inside a cluster tells each other while it ranks one row, of which each block has a slice.
#pragma once
#include "device/remote.cuh"
#include "ranking/sieve.cuh"

// A round's bins make 32 groups, each with a pair of bins for every lane.
constexpr int GROUPS = 32, GROUP_BINS = 64;
constexpr int LISTS = 2 * ceil_div(32 - ZERO_BITS, DIGIT_BITS), COUNTS = 2 + (DISCARD && VALUES);
static_assert(Selector::BINS == GROUPS * GROUP_BINS && WARPS == GROUPS && ITEMS * THREADS < 1 << 16);

// They take the place of the sieve's list, as a team uses only one or the other.
struct Histograms {
  u32 lists[LISTS][MOST_BLOCKS][32];            // 0 for the blocks that a team lacks
  u32 own_pairs[GROUPS][32], own_sums[GROUPS];  // a pair is two counts of 16 bits
};
static_assert(sizeof(Histograms) <= sizeof(Shared::list) && sizeof(Histograms::lists) <= 16 * THREADS);

// Every message has a place and a barrier of its own, so nothing waits for one to be free again.
struct Mailbox {
  static constexpr int SCORES = LISTS + COUNTS, SLOTS = SCORES + 1;

  int counts[COUNTS][MOST_BLOCKS];
  Barrier landed[SLOTS + 1];

  // Tells the cluster that this block can take messages. A sender must first call cluster_wait().
  DEVICE void open() {
    if (lane_id() == 0 && warp_id() <= SLOTS) landed[warp_id()].init(1), publish_barriers();
    cluster_arrive_relaxed();
  }
};

// The `Blocks` of radix.cuh.
struct Cluster {
  static constexpr bool SHARES_ROW = true;

  Mailbox& mailbox;
  Histograms& histograms;
  const Team team;
  const int owner;
  int lists = 0, counts = 0;

  DEVICE int block_of(int rank) const { return rank ? team.first_helper + rank - 1 : owner; }

  DEVICE void expect_rounds() const {
    if (threadIdx.x < sizeof(histograms.lists) / 16 && threadIdx.x / 8 % MOST_BLOCKS >= team.size)
      reinterpret_cast<uint4*>(histograms.lists)[threadIdx.x] = {};
    if (lane_id() == 0 && warp_id() < LISTS + COUNTS)
      mailbox.landed[warp_id()].arrive_expecting(4 * team.size * (warp_id() < LISTS ? 32 : 1));
  }

  // Whole histograms would take longer to send than two short lists do: the sums by groups, and then the bins of the
  // group that holds the `wanted`th key. Warp `b` sends to the block of rank `b`.
  DEVICE Crossing find(Selector& selector, int wanted, Counter&) {
    __syncthreads();
    const Selector::Bins own = selector.bins[threadIdx.x];
    const int in_group = __reduce_add_sync(ALL_LANES, own.counts[0] + own.counts[1]);
    selector.reset();
    histograms.own_pairs[warp_id()][lane_id()] = own.counts[0] | own.counts[1] << 16;
    if (lane_id() == 0) histograms.own_sums[warp_id()] = in_group;
    __syncthreads();
    if (__any_sync(ALL_LANES, warp_id() < team.size)) {  // the vote shows that it is uniform
      post(lists, histograms.own_sums);
      const int sum = add_up(lists, [](u32 word) { return word; });
      const bool is_earlier = sum_through_lane(sum) < wanted;
      const int group = __popc(__ballot_sync(ALL_LANES, is_earlier));
      post(lists + 1, histograms.own_pairs[group]);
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
    send(block_of(warp_id()), &histograms.lists[list][team.rank][lane_id()], words[lane_id()], mailbox.landed[list]);
  }

  // Over all blocks, for this lane.
  template <class Term>
  DEVICE int add_up(int list, Term term_of) const {
    mailbox.landed[list].wait(0);
    int sum = 0;
#pragma unroll
    for (const auto& words : histograms.lists[list]) sum += term_of(words[lane_id()]);
    return sum;
  }

  DEVICE void tell(int count) {
    if (threadIdx.x < team.size)
      send(block_of(threadIdx.x), &mailbox.counts[counts][team.rank], count, mailbox.landed[LISTS + counts]);
    ++counts;
  }

  // The sum of what the first `blocks` last told. By then, all have read their slices.
  DEVICE int told_by(int blocks) const {
    mailbox.landed[LISTS + counts - 1].wait(0);
    return __reduce_add_sync(ALL_LANES, lane_id() < blocks ? mailbox.counts[counts - 1][lane_id()] : 0);
  }
  DEVICE int before() const { return told_by(team.rank); }

  DEVICE void sync() { __syncthreads(), tell(0), before(); }

  // Appends the helpers' lists to the owner's, unless one is unfinished or they do not fit. Their slots may still be
  // on the way.
  DEVICE bool join(Sieve& sieve) {
    u32* const list = sieve.shared.list;
    Barrier &scores_landed = mailbox.landed[Mailbox::SCORES], &slots_landed = mailbox.landed[Mailbox::SLOTS];
    if (threadIdx.x == 0) mailbox.landed[LISTS].arrive_expecting(4 * team.size);
    __syncthreads();
    tell(sieve.reported_size());
    const int total = told_by(team.size);
    if (total > CAPACITY) return false;
    if (team.rank) {
      u32* to = list + before();
#pragma unroll 1
      for (int i = threadIdx.x; i < sieve.size; i += THREADS) send(owner, to + i, list[i], scores_landed);
#pragma unroll 1
      for (int i = CAPACITY + threadIdx.x; i < CAPACITY + sieve.size; i += THREADS)
        send(owner, to + i, list[i], slots_landed);
    } else {
      const int bytes = 4 * (total - sieve.size);
      if (threadIdx.x == 0) scores_landed.arrive_expecting(bytes), slots_landed.arrive_expecting(bytes);
      scores_landed.wait(0);
    }
    sieve.size = total, sieve.at = sieve.row.end;
    return true;
  }
};
