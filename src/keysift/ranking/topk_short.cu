// Top-k of rows that fit in one block's registers.
#include "ranking/radix.cuh"

struct Args {
  Job job;
};

struct Shared {
  Selector selector;
  u16 order[ITEMS * THREADS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) topk_short(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  let_next_kernel_start();
  shared.selector.reset();
  wait_for_earlier_kernel();

  ShortRow<ITEMS> short_row(args.job, blockIdx.x);
  // With few rows, fetching the instructions past the shortcut costs more than it saves.
  short_row.rank<(RESIDENT > 1)>(Row(args.job, blockIdx.x), shared.selector, shared.order);
}
