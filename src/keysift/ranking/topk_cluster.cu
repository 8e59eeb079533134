// Top-k of a few long rows. Rows are dealt to the clusters round-robin. In each, the first blocks own one, and the
// blocks that have nothing to rank are dealt to the rows of over LONGEST_ALONE scores, by length. A team ranks its row
// in registers if it fits, and otherwise sifts it.
#include "device/afresh.cuh"
#include "ranking/cluster.cuh"

// A tile for sifting is somewhat more than a slice that is held, so that one just past that still takes a single tile.
constexpr int SIFTED_ITEMS = ITEMS * 5 / 4 & ~3;
constexpr int TILES_AHEAD = DISCARD ? 0 : 2;  // that L2 is asked for, unless the scores lie there

constexpr int ALONE = -1;  // the size of a team, if the block ranks a row of its own

struct Args {
  i64 rows, depth;
  Job job;
};

struct ClusterShared : Shared {
  Mailbox mailbox;

  DEVICE Tallies& tallies() { return reinterpret_cast<Tallies&>(list); }
};

DEVICE int row_of(int owner) { return owner * gridDim.y + blockIdx.y; }

// One warp finds its block's team. Lane `l` stands for block `l`, and for the row that it owns if there is one.
DEVICE void find_team(ClusterShared& shared, const Job& job, int rows) {
  const int lane = lane_id(), block = cluster_rank(), row = min(row_of(lane), rows - 1);
  const Extent extent(job, row);
  const bool is_busy = row_of(lane) < rows && job.wanted.load(row, 1) && !extent.keeps_all(job);
  const int weight = is_busy && extent.end > LONGEST_ALONE ? extent.end - 4096 >> 10 : 0;
  const bool is_alone = __any_sync(ALL_LANES, lane == block && is_busy && !weight);
  if (is_alone || !__any_sync(ALL_LANES, weight)) return void(shared.team.size = is_alone ? ALONE : 0);
  const bool is_free = !is_busy && lane < cluster_size();
  const u32 free = __ballot_sync(ALL_LANES, is_free);
  const auto place_of = [=](int block) { return __popc(free & (1u << block) - 1); };
  const int through = sum_through_lane(weight), total = __reduce_add_sync(ALL_LANES, weight);
  const int stop = __fdividef(through * __popc(free), total) + .5f;  // after the places of this row's helpers
  const int owner = free >> block & 1 ? __popc(__ballot_sync(ALL_LANES, stop <= place_of(block))) : block;
  const int earlier = __shfl_sync(ALL_LANES, stop, owner - 1 & 31), first = owner ? earlier : 0;
  const int size = __shfl_sync(ALL_LANES, stop, owner) - first + 1, rank = is_free ? place_of(lane) - first + 1 : 0;
  if (lane == owner || (rank > 0 && rank < size)) shared.mailbox.blocks[rank] = lane;
  if (lane == block) shared.team = {row_of(owner), rank, size};
}

__device__ __noinline__ void rank_slice_by_keys(const Job& job, u32 row, Team team, int lists, int first, int stop);

template <bool BY_VALUES>
DEVICE void rank_slice(Shared& shared, Cluster& cluster, const Row& row, int first, int stop) {
  Held<ITEMS> held;
  held.tile.fit(held.slots = max(stop - first, 0));
  if (BY_VALUES) cluster.draw_sample(row);
  if (held.busy()) row.load(held.tile, first, stop);
  constexpr bool IS_FIRST_TRY = BY_VALUES == TRIES_VALUES;
  if (IS_FIRST_TRY) cluster.mailbox.open();
  held.begin = first ? 0 : row.begin;
  if (IS_FIRST_TRY) cluster_wait(), cluster.expect_rounds();

  Counter count{shared.histogram.totals};
  const int k = row.job.k;
  const Winners winners = select<BY_VALUES>(shared.histogram, held, k, shared.order, count, {}, cluster);
  if (BY_VALUES && winners.gave_up())
    return rank_slice_by_keys(row.job, row.row, cluster.team, cluster.lists, first, stop);
  const int before = winners.before, after = before + winners.count;
  const int last = cluster.rank() + 1 == cluster.team.size ? k : after;
  row.write(before, after, last, [&](int at) { return first + shared.order[at - before]; });
  if constexpr (DISCARD && VALUES) cluster.sync();  // writing them reads the row
  row.release(first, stop);
}

__device__ __noinline__ void rank_slice_by_keys(const Job& job, u32 row, Team team, int lists, int first, int stop) {
  ClusterShared& shared = shared_memory<ClusterShared>();
  Cluster cluster{shared.mailbox, shared.tallies(), team, lists};
  rank_slice<false>(shared, cluster, Row(job, row), first, stop);
}

DEVICE void sift_and_rank(Shared& shared, Cluster& cluster, const Row& row, int first, int stop, int depth) {
  const Team& team = cluster.team;
  Sieve sieve{shared, row, {shared.histogram.totals}, first, stop};
  const Sampler::Batch samples(row);
  cluster.mailbox.open();
  sieve.sift_slice<TILES_AHEAD, SIFTED_ITEMS>(samples, depth);
  cluster_wait();
  const bool joined = cluster.join(sieve);
  // With a joined list of k or more and no values to write, no block reads the row again.
  const bool is_spent = joined && !sieve.is_short() && !VALUES;
  if (team.rank) return is_spent ? row.release(first, stop) : void();
  sieve.finish(is_spent ? stop : row.end, [&] {
    if (joined) cluster.mailbox.landed[Mailbox::SLOTS].wait(0);
  });
}

DEVICE void rank_in_team(ClusterShared& shared, const Team& team, const Row& row, int depth) {
  Cluster cluster{shared.mailbox, shared.tallies(), team};
  const int share = team.share(row.end), first = team.rank * share, stop = min(first + share, row.end);
  if (share <= ITEMS * THREADS) rank_slice<TRIES_VALUES>(shared, cluster, row, first, stop);
  else sift_and_rank(shared, cluster, row, first, stop, depth);
}

extern "C" __global__ IN_CLUSTERS(1) __launch_bounds__(THREADS, RESIDENT)
void topk_cluster(const __grid_constant__ Args args) {
  if (args.job.packing.leaves_idle()) return;
  ClusterShared& shared = afresh(shared_memory<ClusterShared>());
  const Job& job = args.job;
  let_next_kernel_start();
  reset_at_start(shared.histogram);
  const int rows = args.rows, block = cluster_rank(), number = row_of(DEALT ? block : 0);
  const bool is_owner = DEALT || !block;  // of row `number`, if there is one
  if (!KNOWN_LENGTHS) wait_for_earlier_kernel();

  if (DEALT && __any_sync(ALL_LANES, threadIdx.x >= SHORT_BLOCK)) {
    // These warps have no part in a short row, and every instruction of theirs would delay it.
    if (number < rows) job.prefetch(number);
    if (__any_sync(ALL_LANES, warp_id() == SHORT_BLOCK / 32)) find_team(shared, job, rows);
    sync_named(UPPER_HALF, THREADS - SHORT_BLOCK);
    if (__any_sync(ALL_LANES, shared.team.size == ALONE)) return;
  } else if ((!DEALT || number < rows) && job.wanted.load(number, 1)) {
    if (!DEALT && is_owner) job.prefetch(number);
    const Row row(job, number);
    Opening<false> opening(job, number);
    if (row.keeps_all(job)) {
      if (is_owner && !row.is_written(job)) wait_for_scores(), row.write_all();
    } else if (row.end > LONGEST_ALONE) {  // ptxas puts the other branch first, where its code arrives soonest
      if (!DEALT) return wait_for_scores(), rank_in_team(shared, {number, block, cluster_size()}, row, args.depth);
    } else if (is_owner) {
      if (DEALT) cluster_arrive_relaxed();  // or the cluster's teams would wait for this block to end
      if (!opening.holds(row)) return rank_short_row<LONGEST_ALONE / SHORT_BLOCK, SHORT_BLOCK>(row, shared);
      return opening.rank(row, shared);
    }
    // Nothing reads this. Unused, these loads would be waited for when their registers are next needed, and with them
    // a team's sample, before its scores are asked for.
    if (DEALT && (OFFSETS_BYTES || TABLE_BYTES)) shared.sizes[warp_id()] = row.added + row.sequence;
  }
  if constexpr (DEALT) {
    __syncthreads();
    if (const Team team = shared.team; team.size) {
      const Row row(job, team.row);
      return wait_for_scores(), rank_in_team(shared, team, row, args.depth);
    }
  }
  if (number == 0) wait_for_scores();  // which keeps the launches in order
}
