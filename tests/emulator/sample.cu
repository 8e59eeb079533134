// Sums a cluster's thread numbers, with the mistake that `fault` chooses.
#include "device/warp.cuh"

struct Args {
  int* out;
  i64 fault;
};

enum Fault { NONE, NO_BARRIER, DEADLOCK, MISALIGNED, OUT_OF_BOUNDS, UNWRITTEN, NO_WAIT, RACE };

struct Shared {
  int sums[4], unwritten;
  u8 flags[4];  // warps that keep to their own bytes of a word do not race
};

extern "C" __global__ void sample(const Args args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32;
  if (args.fault != NO_WAIT) wait_for_earlier_kernel();
  if (args.fault == DEADLOCK && warp == 1) __syncthreads();
  if (args.fault == MISALIGNED) args.out[0] = reinterpret_cast<const uint4*>(args.out + 1)->x;
  shared.sums[warp + (args.fault == OUT_OF_BOUNDS)] = __reduce_add_sync(ALL_LANES, int(threadIdx.x));
  shared.flags[warp] = warp, __syncwarp();
  args.out[4 + warp] = shared.flags[warp], __syncwarp();
  shared.flags[warp] = 0;
  if (args.fault == RACE && threadIdx.x == 0) args.out[1] = shared.sums[1];
  if (args.fault != NO_BARRIER) cluster_sync();
  if (threadIdx.x < 4) atomicAdd(args.out, in_block(&shared, 1 - cluster_rank())->sums[threadIdx.x]);
  if (threadIdx.x == 0) args.out[2] = shared.sums[1];
  if (args.fault == UNWRITTEN) args.out[1] = shared.unwritten;
  cluster_sync();
}
