// Lays the rows of a matrix of scores end to end, each in whole chunks of columns, and says whether they fit.
// One block does it all.
#include "device/counter.cuh"
#include "device/rows.cuh"

constexpr u32 THREADS = 1024, CHUNK = 256;

struct Args {
  Rows rows;
  i64 groups, columns;  // key heads, and the room of each
  i64 most_chunks;      // of all rows, for them to count as fitting
  int *fits, *origins;
};

DEVICE u32 chunks_of(const Range& range) { return ceil_div<u32>(range.end, CHUNK) - range.start / CHUNK; }

extern "C" __global__ __launch_bounds__(THREADS) void pack_rows(const __grid_constant__ Args args) {
  using Counter = BlockCounter<THREADS / 32>;
  const u32 count = args.rows.count, each = ceil_div(count, THREADS), groups = args.groups, most = args.most_chunks;
  const u32 first = threadIdx.x * each, stop = min(first + each, count);
  wait_for_earlier_kernel();
  let_next_kernel_start();

  u32 own = 0;
#pragma unroll 4
  for (u32 row = first; row < stop; row++) own = min(own + chunks_of(args.rows.range(row)), most + 1);
  const Counts counts = Counter{shared_memory<Counter::Shared>()}(own);
  if (threadIdx.x == 0) *args.fits = counts.in_block <= most;
  if (counts.in_block > most) return;
  for (u32 row = first, chunk = counts.before(own); row < stop; row++) {
    const Range range = args.rows.range(row);
    const int origin = range.end ? int(chunk - range.start / CHUNK) * int(CHUNK) : 0;
    for (u32 group = 0; group < groups; group++) args.origins[row * groups + group] = origin + group * args.columns;
    chunk += chunks_of(range);
  }
}
