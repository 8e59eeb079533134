// Combines the parts of split rows. A thread sums one chunk of parts for four dimensions, with all its loads in flight
// at once, and then the chunks are summed in order. An empty part or chunk changes no bits, so the result does not
// depend on how many of them trail a row.
#include "attention/merge.cuh"
#include "device/cache_hints.cuh"
#include "device/warp.cuh"

constexpr int THREADS = 128;
constexpr int VECTORS = THREADS / CHUNKS;  // of four dimensions, in one block

struct Args {
  const void* outs;   // [parts, T, H, dim]
  const float* lses;  // [parts, T, H]
  i64 parts, softmaxes;
  Result result;
};

extern "C" __global__ __launch_bounds__(THREADS) void merge(const Args args) {
  auto& chunks = shared_memory<Sum[VECTORS][CHUNKS]>();
  constexpr Sum NOTHING{{0, 0, 0, 0}, NO_PEAK, 0};
  const int chunk = threadIdx.x / VECTORS, local = threadIdx.x % VECTORS;
  // Plans bound the partial results, so 32 bits can number them.
  const u32 vectors = u32(args.softmaxes) * VECTORS_PER_HEAD, vector = blockIdx.x * VECTORS + local;
  const u32 softmax = vector / VECTORS_PER_HEAD, row = softmax / u32(args.result.heads);
  const int dim = vector % VECTORS_PER_HEAD * 4, head = softmax - row * u32(args.result.heads);
  if (args.result.sink && threadIdx.x == 0) prefetch_line(args.result.sink.at(head));
  wait_for_earlier_kernel();
  let_next_kernel_start();

  Sum sum = NOTHING;
  for (int round = 0; round < int(args.parts); round += CHUNKS * CHUNK) {
    Sum terms[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      const int part = round + chunk * CHUNK + i;
      terms[i] = {{0, 0, 0, 0}, minus_infinity(), 1};
      if (part < int(args.parts) && vector < vectors)
        terms[i] = {load_part(args.outs, part * vectors + vector), args.lses[part * u32(args.softmaxes) + softmax], 1};
    }
#pragma unroll
    for (Sum& term : terms) term = as_term(term);
    Sum mine = NOTHING;
    absorb(mine, terms);

    if constexpr (CHUNKS == 1) {
      absorb(sum, {mine});
    } else {
      if (round) __syncthreads();
      chunks[local][chunk] = mine;
      __syncthreads();
      if (chunk == 0) absorb(sum, chunks[local]);
    }
  }
  if (chunk || vector >= vectors) return;
  args.result.store(row, head, dim, sum.values, args.result.factor(head, sum.peak, sum.total));
  if (dim == 0) args.result.store_lse(row, head, sum.peak, sum.total);
}
