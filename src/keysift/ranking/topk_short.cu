// Top-k of rows that fit in one block's registers.
#include "device/afresh.cuh"
#include "ranking/short_row.cuh"

struct Args {
  Job job;
};

struct Shared {
  Histogram histogram;
  alignas(8) u16 order[ITEMS * THREADS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) topk_short(const __grid_constant__ Args args) {
  if (args.job.packing.leaves_idle()) return;
  Shared& shared = afresh(shared_memory<Shared>());
  let_next_kernel_start();
  reset_at_start(shared.histogram);
  if (!KNOWN_LENGTHS) wait_for_earlier_kernel();

  const Row row(args.job, blockIdx.x);
  Opening<ASKS_EARLY> opening(args.job, blockIdx.x);
  if (keeps_whole(row)) return;
  // ptxas puts the other branch first, where its code arrives soonest.
  if (!opening.holds(row)) rank_short_row<ITEMS>(row, shared);
  else opening.rank(row, shared);
}
