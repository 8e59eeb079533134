// Top-k of long rows. One pass lists, in order, the scores that clear a guessed threshold, and ranks the list.
//
// A full list is cut down to its best k, which raises the threshold. One that ends short of k is made again with none.
#include "device/afresh.cuh"
#include "ranking/team.cuh"

struct Args {
  Job job;
  i64 depth;  // of the threshold in the sample
  i64 share;  // of a row that a cluster's block takes, in units of 2^-32, rounded up
  i64 helpers;
  Post* posts;
  const int* wanted;  // if given, a row that has 0 here is left as it is
};

// For when the list overflowed or came short. It is kept out of line, and so out of the way of the usual path.
__device__ __noinline__ void recover(const Job& job, u32 index, int at, int size, Threshold threshold) {
  Shared& shared = shared_memory<Shared>();
  const Row row(job, index);
  Sieve sieve{shared, row, {shared.selector.totals}, at, row.end, threshold, size};
  __syncthreads();
  do {
    if (sieve.at >= row.end) sieve.threshold = {}, sieve.size = sieve.at = 0;
    sieve.finish_alone();
  } while (sieve.is_short());
  sieve.write_best({});
  row.release();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) topk_long(const __grid_constant__ Args args) {
  Shared& shared = afresh(shared_memory<Shared>());
  let_next_kernel_start();
  shared.selector.reset();
  wait_for_earlier_kernel();

  const u32 helpers = HELPED ? args.helpers : 0;
  const auto end_of = [&](u32 index) { return args.wanted && !args.wanted[index] ? 0 : Extent(args.job, index).end; };
  const int some_end = HELPED && threadIdx.x < gridDim.x - helpers ? end_of(threadIdx.x) : 0;
  Counter count{shared.selector.totals};
  Team team = {int(blockIdx.x - helpers), 0, 1};
  if (CLUSTERED) team = {int(blockIdx.y), cluster_rank(), cluster_size()};
  if (blockIdx.x < helpers && !(team = find_team(shared, count, helpers, some_end, end_of)).size) return;

  if (args.wanted && !args.wanted[team.row]) return;
  ShortRow<CAPACITY / THREADS> short_row(args.job, team.row, !team.rank);
  const Row row(args.job, team.row);
  if (row.end <= CAPACITY) {
    if (team.rank) return;
    return short_row.rank(row, shared.selector, shared.order);
  }
  const bool draws = threadIdx.x < Sampler::SAMPLERS;
  Sampler::Batch samples;
  if (draws) samples.load(row, 0);
  if (HELPED && !team.rank && wants_help(row.end))
    if (const Team found = find_team(shared, count, helpers, some_end, end_of); found.size) team = found;
  const int rank = team.rank;
  const int share = (CLUSTERED ? __umulhi(row.end - 1, u32(args.share)) : u32(row.end - 1) / team.size) + 128 & ~127;
  Sieve sieve{shared, row, count, rank * share, min(rank * share + share, row.end)};

  // The first tile is on its way while the threshold is chosen.
  Tile<ITEMS> tile;
  row.load(tile, sieve.at, sieve.stop);
  if (CLUSTERED) sieve.announce();
  const Sampler::Sample best = draws ? Sampler::draw(samples, row) : Sampler::Sample{};
  sieve.threshold = shared.sampler.choose(best, args.depth);
  while (sieve.sift(tile) && sieve.at < sieve.stop) row.load(tile, sieve.at, sieve.stop);

  if (HELPED && rank) return post_list(sieve, args.posts[blockIdx.x]);
  const bool collected = HELPED && team.size > 1 && collect_lists(sieve, args.posts + team.first_helper, team.size - 1);
  const bool joined = CLUSTERED && sieve.join();
  sieve.at = joined || collected ? row.end : min(sieve.at, sieve.stop);
  // With a joined list of k or more and no values to write, no block reads the row again, and the idle ones discard it.
  const bool discardable = DISCARD && joined && !sieve.is_short() && !VALUES;
  if (discardable && rank) row.discard(rank - 1, cluster_size() - 1);
  if (rank) return;
  if (sieve.at < row.end || sieve.is_short()) {
    if (joined) shared.slots_landed.wait(0);
    return recover(args.job, row.row, sieve.at, sieve.size, sieve.threshold);
  }
  sieve.write_best(shared.sampler.window(), joined);
  if (!discardable) row.release();
}
