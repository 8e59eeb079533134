// Zeroes the scan's scratch. Unlike a memset, it lets the scan start, and fetch its first tiles, meanwhile.
#include "device/warp.cuh"

struct Args {
  u64* words;
  i64 count;
};

extern "C" __global__ void clear(const Args args) {
  let_next_kernel_start();
  wait_for_earlier_kernel();
  const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at < args.count) args.words[at] = 0;
}
