// Top-k of a few long rows. Rows are dealt to the clusters round-robin. In each, the first blocks own one, and the
// others are dealt to the long ones by length. A team ranks its row in registers if it fits, and otherwise sifts it.
#include "device/afresh.cuh"
#include "ranking/cluster.cuh"

constexpr int LONGEST_ALONE = 8192;

struct Args {
  i64 rows, depth;
  Job job;
};

struct ClusterShared : Shared {
  Mailbox mailbox;

  DEVICE Tallies& tallies() { return reinterpret_cast<Tallies&>(list); }
};

DEVICE int row_of(int owner) { return owner * gridDim.y + blockIdx.y; }

// Each warp finds its block's team. Lane `l` stands for the row that block `l` owns, if there is one.
DEVICE Team find_team(const Job& job, int rows) {
  const int end = wanted_end(job, min(row_of(lane_id()), rows - 1));
  const int owners = __popc(__ballot_sync(ALL_LANES, row_of(lane_id()) < rows));
  const int through = sum_through_lane(lane_id() < owners && end > LONGEST_ALONE ? end - LONGEST_ALONE / 2 >> 10 : 0);
  const int total = max(__shfl_sync(ALL_LANES, through, 31), 1), block = cluster_rank();
  const int stop = owners + int(__fdividef(through * (cluster_size() - owners), total) + .5f);
  const int owner = block < owners ? block : __popc(__ballot_sync(ALL_LANES, stop <= block));
  const int earlier = __shfl_sync(ALL_LANES, stop, owner - 1 & 31), first = owner ? earlier : owners;
  const int size = owner < owners ? __shfl_sync(ALL_LANES, stop, owner) - first + 1 : 0;
  return {owner, block < owners ? 0 : block - first + 1, size, first};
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
  held.candidates = row.candidates(held.tile, first, stop);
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
  sieve.sift_slice(samples, depth);
  cluster_wait();
  const bool joined = cluster.join(sieve);
  // With a joined list of k or more and no values to write, no block reads the row again.
  const bool is_spent = joined && !sieve.is_short() && !VALUES;
  if (team.rank) return is_spent ? row.release(first, stop) : void();
  sieve.finish(is_spent ? stop : row.end, [&] {
    if (joined) cluster.mailbox.landed[Mailbox::SLOTS].wait(0);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) topk_cluster(const __grid_constant__ Args args) {
  if (args.job.packing.leaves_idle()) return;
  ClusterShared& shared = afresh(shared_memory<ClusterShared>());
  let_next_kernel_start();
  reset_at_start(shared.histogram);
  const int rows = args.rows, block = cluster_rank();
  if (!KNOWN_LENGTHS) wait_for_earlier_kernel();

  Team team = DEALT ? Team{block, 0, 1} : Team{0, block, cluster_size(), 1};
  if (DEALT && row_of(block) >= rows && !(team = find_team(args.job, rows)).size) return;
  const int number = row_of(team.row);
  if (!args.job.wanted.load(number, 1)) return;
  const auto find_helpers = [&](int end) {
    if (DEALT && !team.rank && end > LONGEST_ALONE) team = find_team(args.job, rows);
  };
  const Row row = Row::open(args.job, number, !team.rank, find_helpers);
  // ptxas puts the other branch first, where its code arrives soonest.
  if (row.end > LONGEST_ALONE && !row.is_written(args.job)) {
    if (!KNOWN_LENGTHS) find_helpers(row.end);
    Cluster cluster{shared.mailbox, shared.tallies(), team};
    const int share = team.share(row.end), first = team.rank * share, stop = min(first + share, row.end);
    if (share <= ITEMS * THREADS) rank_slice<TRIES_VALUES>(shared, cluster, row, first, stop);
    else sift_and_rank(shared, cluster, row, first, stop, args.depth);
  } else if (!team.rank) {
    if (DEALT) cluster_arrive_relaxed();  // or the cluster's teams would wait for this block to end
    rank_short_row<LONGEST_ALONE / SHORT_BLOCK, SHORT_BLOCK>(row, shared);
  }
}
