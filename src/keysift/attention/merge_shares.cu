// Combines the partial results of runs that several shares took: see segments.cuh. Each share that continues a run
// finishes an equal piece of it, so every block has about as much to read, however the runs were cut.
#include "attention/merge.cuh"
#include "device/lanes.cuh"

constexpr int THREADS = 128;

struct Args {
  const void* outs;   // [2 * shares, run_rows, H, dim]
  const float* lses;  // [2 * shares, run_rows, H]
  const uint2* continued;
  i64 run_rows;
  Result result;
};

// One share's piece of a run: vectors `begin` to `end`, of four dimensions each.
struct Piece {
  const Args& args;
  u32 row, first_share, parts, begin, end;

  DEVICE Sum load(u32 part, u32 vector) const {
    if (part >= parts || vector >= end) return {{0, 0, 0, 0}, minus_infinity(), 0};
    const u32 first = (2 * (first_share + part) + (part == 0)) * u32(args.run_rows) * u32(args.result.heads);
    const float4 values = load_part<true>(args.outs, first * VECTORS_PER_HEAD + vector);
    return {values, args.lses[first + vector / VECTORS_PER_HEAD], 0};
  }

  DEVICE void store(u32 vector, const Sum& sum) const {
    if (vector >= end) return;
    const u32 heads = args.result.heads, softmax = vector / VECTORS_PER_HEAD, dim = vector % VECTORS_PER_HEAD * 4;
    const u32 target = row + softmax / heads, head = softmax % heads;
    args.result.store(target, head, dim, sum.values, args.result.factor(head, sum.peak, sum.total));
    if (dim == 0) args.result.store_lse(target, head, sum.peak, sum.total);
  }
};

// The usual case. A thread has the loads of four vectors in flight.
DEVICE void merge_two(const Piece& piece) {
  constexpr int BATCH = 4;
  const u32 step = gridDim.x * BATCH * THREADS;
  for (u32 first = blockIdx.x * BATCH * THREADS + threadIdx.x; first < piece.end; first += step) {
    Sum terms[BATCH][2];
#pragma unroll
    for (int i = 0; i < 2 * BATCH; i++) terms[i / 2][i % 2] = piece.load(i % 2, first + i / 2 * THREADS);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      Sum sum{{0, 0, 0, 0}, NO_PEAK, 0};
      absorb(sum, {as_term(terms[i][0]), as_term(terms[i][1])});
      piece.store(first + i * THREADS, sum);
    }
  }
}

// Adjacent lanes share each vector, and a lane has the loads of eight parts in flight.
DEVICE void merge_many(const Piece& piece) {
  constexpr int BATCH = 8;
  const u32 lane_bits = min(32 - __clz((piece.parts - 1) / BATCH), 4), lanes = 1 << lane_bits;
  const u32 lane = threadIdx.x & lanes - 1, step = THREADS >> lane_bits;
  for (u32 first = piece.begin + blockIdx.x * step; first < piece.end; first += gridDim.x * step) {
    const u32 vector = first + (threadIdx.x >> lane_bits);
    Sum sum{{0, 0, 0, 0}, NO_PEAK, 0};
    for (u32 round = 0; round < piece.parts; round += BATCH * lanes) {
      Sum terms[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) terms[i] = piece.load(round + i * lanes + lane, vector);
#pragma unroll
      for (Sum& term : terms) term = as_term(term);
      absorb(sum, terms);
    }
    for (u32 distance = 1; distance < lanes; distance *= 2) {
      const auto other = [=](float x) { return __shfl_xor_sync(ALL_LANES, x, distance); };
      const float4 x = sum.values;
      absorb(sum, {Sum{{other(x.x), other(x.y), other(x.z), other(x.w)}, other(sum.peak), other(sum.total)}});
    }
    if (lane == 0) piece.store(vector, sum);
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

  const u32 vectors = own.y * u32(args.result.heads) * VECTORS_PER_HEAD, each = ceil_div(vectors, 8 * continuing) * 8;
  const u32 begin = before * each;
  const Piece piece{args, own.x, blockIdx.y - before - 1, continuing + 1, begin, min(begin + each, vectors)};
  if (continuing == 1) merge_two(piece);
  else merge_many(piece);
}
