// Top-k of many long rows, which are sifted: by a block each, and with the macro HELPED by helpers too.
#include "device/afresh.cuh"
#include "ranking/helpers.cuh"

constexpr int LONGEST_HELD = 16384;  // in registers, with no sifting

struct Args {
  i64 depth, helpers;
  i64 early_rows;  // later ones start only once other blocks have left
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
  // Helpers that nobody needs take the late rows themselves, if they are enough.
  const u32 rows = gridDim.x - helpers, early = args.early_rows;
  const u32 late = rows - early <= helpers && rows <= THREADS ? rows - early : 0;
  if (HELPED && (blockIdx.x < late || gridDim.x - blockIdx.x <= late) && !any_wants_help(args.job, rows)) {
    if (blockIdx.x >= late) return;
    team.row = rows - 1 - blockIdx.x;
  } else if (blockIdx.x < helpers && !(team = find_team(shared, count, args.job, helpers, early)).size) {
    return;
  }

  if (!args.job.wanted.load(team.row, 1)) return;
  args.job.prefetch(team.row);
  const Row row(args.job, team.row);
  Opening<false> opening(args.job, team.row);
  if (keeps_whole(row)) return;
  const auto find_helpers = [&] {
    if (!HELPED || blockIdx.x < helpers || !wants_help(row.end)) return;
    if (const Team found = find_team(shared, count, args.job, helpers, early); found.size) team = found;
  };
  // ptxas puts the other branch first, where its code arrives soonest.
  if (!opening.holds(row)) {
    if (row.end <= LONGEST_HELD) return rank_short_row<LONGEST_HELD / THREADS>(row, shared);
    if (KNOWN_LENGTHS) find_helpers(), wait_for_scores();
    const Sampler::Batch samples(row);
    if (!KNOWN_LENGTHS) find_helpers();
    if (HELPED && team.size == STOOD_IN_FOR) return;
    if (HELPED && team.rank) prepare_post(args.posts[blockIdx.x]);
    Sieve sieve{shared, row, count};
    const int share = HELPED ? team.share(row.end) : row.end;
    sieve.at = team.rank * share, sieve.stop = min(sieve.at + share, row.end);
    sieve.sift_slice(samples, args.depth);
    if (HELPED && team.rank) {
      post_list(sieve, args.posts[blockIdx.x]);
      if (RELEASES_EARLY) release_if_spent(row, args.posts[blockIdx.x], team.rank * share, sieve.stop);
      return;
    }
    const int others = HELPED ? team.size - 1 : 0;
    const bool is_spent = others && collect_lists(sieve, args.posts + team.first_helper, others);
    sieve.finish(is_spent ? sieve.stop : row.end, [] {});
  } else {
    opening.rank(row, shared);
  }
}
