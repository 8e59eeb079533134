// Top-k of many long rows, which are sifted: by a block each, and with the macro HELPED by helpers too.
#include "device/afresh.cuh"
#include "ranking/helpers.cuh"

constexpr int LONGEST_HELD = 16384;  // in registers, with no sifting

struct Args {
  i64 depth, helpers;
  Post* posts;
  Job job;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) topk_long(const __grid_constant__ Args args) {
  if (args.job.packing.leaves_idle()) return;
  Shared& shared = afresh(shared_memory<Shared>());
  let_next_kernel_start();
  reset_at_start(shared.histogram);
  if (!KNOWN_LENGTHS) wait_for_earlier_kernel();

  const u32 helpers = HELPED ? args.helpers : 0;
  Counter count{shared.histogram.totals};
  Team team = {int(blockIdx.x - helpers), 0, 1};
  if (blockIdx.x < helpers && !(team = find_team(shared, count, args.job, helpers)).size) return;

  if (!args.job.wanted.load(team.row, 1)) return;
  args.job.prefetch(team.row);
  const Row row(args.job, team.row);
  const auto find_helpers = [&] {
    if (!HELPED || team.rank || !wants_help(row.end)) return;
    if (const Team found = find_team(shared, count, args.job, helpers); found.size) team = found;
  };
  // ptxas puts the other branch first, where its code arrives soonest.
  if (row.end > 8 * THREADS) {
    if (row.end <= LONGEST_HELD) return rank_short_row<LONGEST_HELD / THREADS>(row, shared);
    if (KNOWN_LENGTHS) find_helpers(), wait_for_scores();
    const Sampler::Batch samples(row);
    if (!KNOWN_LENGTHS) find_helpers();
    if (HELPED && team.rank) prepare_post(args.posts[blockIdx.x]);
    Sieve sieve{shared, row, count};
    const int share = HELPED ? team.share(row.end) : row.end;
    sieve.at = team.rank * share, sieve.stop = min(sieve.at + share, row.end);
    sieve.sift_slice(samples, args.depth);
    if (HELPED && team.rank) return post_list(sieve, args.posts[blockIdx.x]);
    if (HELPED && team.size > 1) collect_lists(sieve, args.posts + team.first_helper, team.size - 1);
    sieve.finish(row.end, [] {});
  } else {
    rank_short_row<8 * THREADS / SHORT_BLOCK, SHORT_BLOCK>(row, shared);
  }
}
