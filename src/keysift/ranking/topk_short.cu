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
  Counter count{shared.selector.totals};
  let_next_kernel_start();
  shared.selector.reset();
  __syncthreads();
  wait_for_earlier_kernel();

  const Row row(args.job, blockIdx.x);
  Tile<ITEMS> tile;
  if (tile.warp_slot() < row.end) {
    row.load(tile, 0, row.end);
    turn_into_keys(tile, row.candidates<ITEMS>(0, row.end), args.job.absent);
  }
  const Winners winners = shared.selector.select(tile, row.end, args.job.k, shared.order, count);
  row.write(winners.count, [&](int at) { return shared.order[at]; });
  row.release();
}
