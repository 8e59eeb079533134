// Top-k of a few long rows. Rows are dealt to the clusters round-robin. In each, the first blocks own one, and the
// others are dealt to the long ones by length. A team ranks its row in registers if it fits, and otherwise sifts it.
#include "device/afresh.cuh"
#include "ranking/cluster.cuh"

constexpr int LONGEST_ALONE = SHORT_ITEMS * THREADS;

struct Args {
  Job job;
  i64 rows, depth;
};

struct ClusterShared : Shared {
  Mailbox mailbox;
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

DEVICE void rank_in_registers(Shared& shared, Cluster& cluster, const Row& row, int first, int stop) {
  Tile<ITEMS> tile;
  const bool busy = tile.warp_slot() < stop - first;
  if (busy) row.load(tile, first, stop);
  cluster_wait();
  cluster.expect_rounds();
  if (busy) turn_into_keys(tile, row.candidates<ITEMS>(first, stop));

  Counter count{shared.selector.totals};
  const int k = row.job.k;
  const int found = shared.selector.select(tile, stop - first, k, shared.order, count, {}, cluster).count;
  const int before = cluster.before(), last = cluster.team.rank + 1 == cluster.team.size ? k : before + found;
  row.write(before, before + found, last, [&](int at) { return first + shared.order[at - before]; });
  if constexpr (DISCARD && VALUES) cluster.sync();  // writing them reads the row
  row.release(first, stop);
}

DEVICE void sift_and_rank(Shared& shared, Cluster& cluster, const Row& row, int first, int stop, int depth) {
  const Team& team = cluster.team;
  Sieve sieve{shared, row, {shared.selector.totals}, first, stop};
  sieve.sift_slice(Sampler::Batch(row), depth);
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
  ClusterShared& shared = afresh(shared_memory<ClusterShared>());
  let_next_kernel_start();
  shared.selector.reset();
  shared.mailbox.open();
  const int rows = args.rows, block = cluster_rank();
  wait_for_earlier_kernel();

  Team team = DEALT ? Team{block, 0, 1} : Team{0, block, cluster_size(), 1};
  if (DEALT && row_of(block) >= rows && !(team = find_team(args.job, rows)).size) return;
  const int owner = team.row, number = row_of(owner);
  if (!args.job.wanted.load(number, 1)) return;
  ShortRow<SHORT_ITEMS> short_row(args.job, number, !team.rank);
  const Row row(args.job, number);
  if (row.end > LONGEST_ALONE) {  // ptxas puts the other branch first, where its code arrives soonest
    if (DEALT && !team.rank) team = find_team(args.job, rows);
    Cluster cluster{shared.mailbox, reinterpret_cast<Histograms&>(shared.list), team, owner};
    const int share = team.share(row.end), first = team.rank * share, stop = min(first + share, row.end);
    if (share <= ITEMS * THREADS) rank_in_registers(shared, cluster, row, first, stop);
    else sift_and_rank(shared, cluster, row, first, stop, args.depth);
  } else if (!team.rank) {
    short_row.rank(row, shared.selector, shared.order);
  }
}
