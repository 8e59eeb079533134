// Top-k of rows that fit in one block's registers.
#include "device/afresh.cuh"
#include "ranking/select.cuh"

struct Args {
  Job job;
};

struct Shared {
  Histogram histogram;
  u16 order[ITEMS * THREADS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) topk_short(const __grid_constant__ Args args) {
  Shared& shared = afresh(shared_memory<Shared>());
  let_next_kernel_start();
  shared.histogram.reset();
  wait_for_earlier_kernel();

  ShortRow<ITEMS> short_row(args.job, blockIdx.x);
  short_row.rank(Row(args.job, blockIdx.x), shared);
}
