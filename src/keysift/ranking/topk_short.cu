// Top-k of rows that fit in one block's registers.
#include "device/afresh.cuh"
#include "ranking/select.cuh"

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
  shared.histogram.reset();
  if (!KNOWN_LENGTHS) wait_for_earlier_kernel();

  const Row row(args.job, blockIdx.x);
  const Opening opening(args.job, blockIdx.x);
  rank_short_row<ITEMS>(row, shared, &opening);
}
