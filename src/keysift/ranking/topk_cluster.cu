// Top-k of rows that fit in the registers of a cluster. Each block holds a slice, and writes the winners in it.
#include "device/afresh.cuh"
#include "ranking/cluster.cuh"

constexpr int LONGEST_ALONE = 8192;

struct Args {
  Job job;
  i64 share;          // of a row that a block takes, in units of 2^-32, rounded up
  const int* wanted;  // as in topk_long.cu
};

struct Shared {
  Selector selector;
  Mailbox mailbox;
  u16 order[ITEMS * THREADS];
};
static_assert(LONGEST_ALONE <= ITEMS * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) topk_cluster(const __grid_constant__ Args args) {
  Shared& shared = afresh(shared_memory<Shared>());
  Cluster cluster{shared.mailbox};
  let_next_kernel_start();
  shared.selector.reset();
  wait_for_earlier_kernel();

  if (args.wanted && !args.wanted[blockIdx.y]) return;
  ShortRow<LONGEST_ALONE / THREADS> short_row(args.job, blockIdx.y, !cluster.rank);
  const Row row(args.job, blockIdx.y);
  if (row.end <= LONGEST_ALONE) {
    if (cluster.rank) return;
    return short_row.rank(row, shared.selector, shared.order);
  }
  const int share = __umulhi(row.end - 1, u32(args.share)) + 128 & ~127;
  const int first = cluster.rank * share, stop = min(first + share, row.end);
  Tile<ITEMS> tile;
  const bool busy = tile.warp_slot() < stop - first;
  if (busy) row.load(tile, first, stop);
  __syncthreads();
  cluster.open();
  if (busy) turn_into_keys(tile, row.candidates<ITEMS>(first, stop), args.job.absent);
  cluster_wait();

  Counter count{shared.selector.totals};
  const int found = shared.selector.select(tile, stop - first, args.job.k, shared.order, count, {}, cluster).count;
  const int before = cluster.before(), last = cluster.rank + 1 == cluster.size ? args.job.k : before + found;
  row.write(before, before + found, last, [&](int at) { return first + shared.order[at - before]; });
  if constexpr (DISCARD) {
    if (VALUES) cluster_sync();  // writing them reads the row
    row.discard(cluster.rank, cluster.size);
  }
}
