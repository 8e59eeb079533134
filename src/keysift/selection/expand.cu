// The tokens of a row's chosen blocks, then the visible tokens after its last complete block, then -1.
#include "device/rows.cuh"
#include "device/warp.cuh"

struct Args {
  Rows rows;
  const int* blocks;  // [T, G, length], padded with -1
  i64 length;
  int* out;  // [T, G, (length + 1) * BLOCK_SIZE - 1]
};

extern "C" __global__ __launch_bounds__(THREADS) void expand(const __grid_constant__ Args args) {
  let_next_kernel_start();
  wait_for_earlier_kernel();

  const u32 length = args.length, width = (length + 1) * BLOCK_SIZE - 1;
  const u32 first = blockIdx.y * THREADS * ITEMS + threadIdx.x;
  const int* list = args.blocks + blockIdx.x * args.length;
  int* tokens = args.out + blockIdx.x * i64(width);
  const Range range = args.rows.range(blockIdx.x / GROUPS);
  int blocks[ITEMS], before[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 place = (first + i * THREADS) / BLOCK_SIZE;
    blocks[i] = place < length ? list[place] : -1;
    before[i] = place > 0 && place <= length ? list[place - 1] : 0;
  }

  const int tail = max(range.start, range.end - range.end % BLOCK_SIZE);
  const bool has_tail = PAGE_SIZE == 0 || args.rows.locate(range.sequence, tail, tail < range.end).present();
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 at = first + i * THREADS;
    const int within = at % BLOCK_SIZE;
    // The tail takes the place of the first block that is missing from the list.
    const int of_tail = before[i] >= 0 && has_tail && tail + within < range.end ? tail + within : -1;
    if (at < width) tokens[at] = blocks[i] >= 0 ? blocks[i] * BLOCK_SIZE + within : of_tail;
  }
}
