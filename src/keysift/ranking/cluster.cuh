// What a team inside a cluster tells each other while it ranks one row, of which each block has a slice.
#pragma once
#include "device/remote.cuh"
#include "ranking/sieve.cuh"

// A round's bins make 32 groups, each with a pair of bins for every lane.
constexpr int GROUPS = 32, GROUP_BINS = 64;
constexpr int LISTS = 2 * (TRIES_VALUES + ceil_div(32 - ZERO_BITS, DIGIT_BITS)), COUNTS = 2 + (DISCARD && VALUES);
static_assert(Histogram::BINS == GROUPS * GROUP_BINS && WARPS == GROUPS && ITEMS * THREADS < 1 << 16);

// They take the place of the sieve's list, as a team uses only one or the other.
struct Tallies {
  u32 lists[LISTS][MOST_BLOCKS][32];            // 0 for the blocks that a team lacks
  u32 own_pairs[GROUPS][32], own_sums[GROUPS];  // a pair is two counts of 16 bits
};
static_assert(sizeof(Tallies) <= sizeof(Shared::list) && sizeof(Tallies::lists) <= 16 * THREADS);

// Every message has a place and a barrier of its own, so nothing waits for one to be free again.
struct Mailbox {
  static constexpr int SCORES = LISTS + COUNTS, CLOSE_CALLS = SCORES, SLOTS = SCORES + 1;

  int blocks[MOST_BLOCKS];  // of a team that was DEALT, by rank
  int counts[COUNTS][MOST_BLOCKS];
  Barrier landed[SLOTS + 1];

  // Tells the cluster that this block can take messages. A sender must first call cluster_wait(). It takes about
  // 0.2 us, so blocks do it while their first scores are on the way.
  DEVICE void open() {
    if (lane_id() == 0 && warp_id() <= SLOTS) landed[warp_id()].init(1), publish_barriers();
    cluster_arrive_relaxed();
  }
};

// The `Blocks` of histogram.cuh.
struct Cluster {
  static constexpr bool SHARES_ROW = true;

  Mailbox& mailbox;
  Tallies& tallies;
  const Team team;
  int lists = 0, counts = 0;
  u32 drawn;  // this and the next are the same in all blocks, and so is their ruler
  int row_slots;

  DEVICE int rank() const { return team.rank; }
  DEVICE int block_of(int rank) const { return DEALT ? mailbox.blocks[rank] : rank; }

  // The warps read runs of 32 that are spread over the whole row, from end to end.
  DEVICE void draw_sample(const Row& row) {
    const u32 step = u32(row.end - row.begin - 32) / (WARPS - 1);
    drawn = __float_as_uint(widen(__ldcg(row.base + row.begin + warp_id() * step + lane_id())));
    row_slots = row.end;
  }

  DEVICE u32 sample(u32) const { return drawn; }
  DEVICE int slots(int) const { return row_slots; }

  DEVICE void expect_rounds() const {
    if (threadIdx.x < sizeof(tallies.lists) / 16 && threadIdx.x / 8 % MOST_BLOCKS >= team.size)
      reinterpret_cast<uint4*>(tallies.lists)[threadIdx.x] = {};
    if (lane_id() == 0 && warp_id() < LISTS + COUNTS)
      mailbox.landed[warp_id()].arrive_expecting(4 * team.size * (warp_id() < LISTS ? 32 : 1));
  }

  // Whole histograms would take longer to send than two short lists do: the sums by groups, and then the bins of the
  // group that holds the `wanted`th key. Warp `b` sends to the block of rank `b`.
  DEVICE Crossing find(Histogram& histogram, int wanted, Counter&) {
    __syncthreads();
    const Histogram::Bins own = histogram.bins[threadIdx.x];
    const int in_group = __reduce_add_sync(ALL_LANES, own.counts[0] + own.counts[1]);
    histogram.reset();
    tallies.own_pairs[warp_id()][lane_id()] = own.counts[0] | own.counts[1] << 16;
    if (lane_id() == 0) tallies.own_sums[warp_id()] = in_group;
    __syncthreads();
    if (__any_sync(ALL_LANES, warp_id() < team.size)) {  // the vote shows that it is uniform
      post(lists, tallies.own_sums);
      const int sum = add_up(lists, [](u32 word) { return word; });
      const bool is_earlier = sum_through_lane(sum) < wanted;
      const int group = __popc(__ballot_sync(ALL_LANES, is_earlier));
      post(lists + 1, tallies.own_pairs[group]);
      if (__any_sync(ALL_LANES, warp_id() == 0)) {
        wanted -= __reduce_add_sync(ALL_LANES, is_earlier ? sum : 0);
        u32 both = 0;
        const int second = add_up(lists + 1, [&](u32 pair) { return both += pair, pair >> 16; });
        const int sizes[] = {int(both - (u32(second) << 16)), second};
        Crossing::find(histogram.crossing, wanted, group * GROUP_BINS + 2 * lane_id(), sizes, sizes[0] + second);
      }
    }
    lists += 2;
    __syncthreads();
    return histogram.crossing;
  }

  DEVICE void post(int list, const u32 (&words)[32]) const {
    send(block_of(warp_id()), &tallies.lists[list][team.rank][lane_id()], words[lane_id()], mailbox.landed[list]);
  }

  // Over all blocks, for this lane.
  template <class Term>
  DEVICE int add_up(int list, Term term_of) const {
    mailbox.landed[list].wait(0);
    int sum = 0;
#pragma unroll
    for (const auto& words : tallies.lists[list]) sum += term_of(words[lane_id()]);
    return sum;
  }

  // After the first round, whose lists say what each earlier block has in the crossing's bin and above it.
  DEVICE void expect_close_calls(CloseCalls& close, const Crossing& crossing) const {
    if (threadIdx.x == THREADS - 1) mailbox.landed[Mailbox::CLOSE_CALLS].arrive_expecting(8 * crossing.size);
    const int block = WARPS - 1 - warp_id();  // the last warps have the fewest scores
    if (block >= team.rank) return;
    const u32 pair = tallies.lists[1][block][lane_id()], low = pair & 0xffff, high = pair >> 16;
    const int ahead = crossing.bin % GROUP_BINS - 2 * lane_id();
    const u32 in_groups = lane_id() < crossing.bin / GROUP_BINS ? tallies.lists[0][block][lane_id()] : 0;
    const int above = __reduce_add_sync(ALL_LANES, in_groups + (ahead > 0 ? low : 0) + (ahead > 1 ? high : 0));
    if (u32(ahead) > 1) return;
    atomicAdd(&close.earlier_winners, above);
    atomicAdd(&close.first_in_team, ahead ? high : low);
  }

  DEVICE void send_close_calls(CloseCalls& close) const {
    const int block = WARPS - 1 - warp_id();
    const u32* from = reinterpret_cast<const u32*>(close.own);
    u32* to = reinterpret_cast<u32*>(close.of_team + close.first_in_team);
#pragma unroll 1
    for (int i = lane_id(); block < team.size && i < 2 * close.own_size; i += 32)
      send(block_of(block), to + i, from[i], mailbox.landed[Mailbox::CLOSE_CALLS]);
  }

  DEVICE void wait_for_close_calls() const { mailbox.landed[Mailbox::CLOSE_CALLS].wait(0); }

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
      const int owner = block_of(0);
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
