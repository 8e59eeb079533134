// Combines the partial results of runs that several shares took: see segments.cuh. Each share that continues a run
// finishes an equal piece of it, so every block has about as much to read, however the runs were cut.
#include "attention/merge.cuh"
#include "device/lanes.cuh"

constexpr int THREADS = 128;

struct Args {
  const float4* outs;  // [2 * shares, run_rows, H, dim / 4]
  const float* lses;   // [2 * shares, run_rows, H]
  const uint2* continued;
  i64 run_rows;
  Result result;
};

// Vectors `begin` to `end` of the run at `row`, whose `parts` begin in `first_share`. `1 << lane_bits` adjacent lanes
// take each vector, and a lane has CHUNK loads in flight.
template <int CHUNK>
DEVICE void merge(const Args& args, u32 row, u32 first_share, u32 parts, u32 begin, u32 end, u32 lane_bits) {
  const u32 heads = args.result.heads, slot_softmaxes = u32(args.run_rows) * heads, lanes = 1 << lane_bits;
  const u32 lane = threadIdx.x & lanes - 1, step = THREADS >> lane_bits;
  for (u32 first = begin + blockIdx.x * step; first < end; first += gridDim.x * step) {
    const u32 own = first + (threadIdx.x >> lane_bits), vector = min(own, end - 1), softmax = vector / VECTORS_PER_HEAD;
    Sum sum{{0, 0, 0, 0}, NO_PEAK, 0};
    for (u32 round = 0; round < parts; round += CHUNK * lanes) {
      Sum terms[CHUNK];
#pragma unroll
      for (int i = 0; i < CHUNK; i++) {
        const u32 part = round + i * lanes + lane, slot = 2 * (first_share + part) + (part == 0);
        terms[i] = {{0, 0, 0, 0}, minus_infinity()};
        if (part >= parts) continue;
        terms[i].values = __ldcs(args.outs + slot * slot_softmaxes * VECTORS_PER_HEAD + vector);
        terms[i].peak = args.lses[slot * slot_softmaxes + softmax];
      }
#pragma unroll
      for (Sum& term : terms) term = as_term(term);
      absorb(sum, terms);
    }
    for (u32 distance = 1; distance < lanes; distance *= 2) {
      const auto other = [=](float x) { return __shfl_xor_sync(ALL_LANES, x, distance); };
      const float4 x = sum.values;
      absorb(sum, {Sum{{other(x.x), other(x.y), other(x.z), other(x.w)}, other(sum.peak), other(sum.total)}});
    }
    if (lane || own >= end) continue;
    const u32 target = row + softmax / heads, head = softmax % heads, dim = vector % VECTORS_PER_HEAD * 4;
    args.result.store(target, head, dim, sum.values, args.result.factor(head, sum.peak, sum.total));
    if (dim == 0) args.result.store_lse(target, head, sum.peak, sum.total);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void merge_shares(const __grid_constant__ Args args) {
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const uint2 own = args.continued[blockIdx.y];
  u32 before = 0, continuing = 0;
#pragma unroll 3
  for (u32 share = lane_id(); share < gridDim.y; share += 32) {
    const uint2 other = args.continued[share];
    if (other.y && other.x == own.x) continuing++, before += share < blockIdx.y;
  }
  if (own.y == 0) return;
  before = __reduce_add_sync(ALL_LANES, before), continuing = __reduce_add_sync(ALL_LANES, continuing);

  const u32 vectors = own.y * u32(args.result.heads) * VECTORS_PER_HEAD, piece = ceil_div(vectors, 8 * continuing) * 8;
  const u32 begin = before * piece, end = min(begin + piece, vectors), first_share = blockIdx.y - before - 1;
  if (continuing == 1) merge<2>(args, own.x, first_share, 2, begin, end, 0);
  else merge<8>(args, own.x, first_share, continuing + 1, begin, end, min(32 - __clz(continuing / 8), 4));
}
