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
  asm("" : "+l"(list), "+l"(tokens));  // or each item's addresses are worked out from the tensors'
  const Range range = args.rows.range(blockIdx.x / GROUPS);
  int blocks[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 place = (first + i * THREADS) / BLOCK_SIZE;
    blocks[i] = place < length ? list[place] : -1;
  }

  const int tail = max(range.start, range.end - range.end % BLOCK_SIZE);
  const bool has_tail = PAGE_SIZE == 0 || args.rows.locate(range.sequence, tail, tail < range.end).present();
  const u32 tail_size = has_tail ? range.end - tail : 0;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 at = first + i * THREADS, place = at / BLOCK_SIZE, within = at % BLOCK_SIZE;
    if (at >= width) break;
    // The tail takes the place of the first block that is missing from the list.
    if (blocks[i] >= 0) tokens[at] = blocks[i] * BLOCK_SIZE + within;
    else tokens[at] = within < tail_size && (place == 0 || list[place - 1] >= 0) ? tail + within : -1;
  }
}
