// Combines the parts of split rows. A thread sums one chunk of parts for one vector, and then the chunks are summed in
// order. An empty part or chunk changes no bits, so the result does not depend on how many of them trail a row.
// With the macro IN_ORDER, one thread adds all parts, as in_order.cuh has it.
#include "attention/merge.cuh"
#include "device/warp.cuh"

constexpr int THREADS = 128;
constexpr int VECTORS = THREADS / CHUNKS;  // in one block

struct Args {
  Partials partials;  // of [parts, T, H] softmaxes
  i64 parts, softmaxes;
  Result result;
};

// With no least number of blocks, ptxas saves registers by waiting for some loads before it starts the others.
extern "C" __global__ __launch_bounds__(THREADS, 4) void merge(const Args args) {
  auto& chunks = shared_memory<Sum[VECTORS][CHUNKS]>();
  const u32 chunk = threadIdx.x / VECTORS, local = threadIdx.x % VECTORS, parts = args.parts;
  const u32 softmaxes = args.softmaxes, number = blockIdx.x * VECTORS + local, vector = number % VECTORS_PER_HEAD;
  const u32 softmax = min(number / VECTORS_PER_HEAD, softmaxes - 1);
  const u32 row = softmax / u32(args.result.heads), head = softmax - row * u32(args.result.heads);
  if (args.result.sink && threadIdx.x == 0) prefetch_line(args.result.sink.at(head));
  wait_for_earlier_kernel();
  let_next_kernel_start();

  Sum sum;
  u32 round = 0;
#pragma unroll 1
  do {
    Part loaded[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      const u32 part = round + chunk * CHUNK + i;
      loaded[i] = args.partials.load(min(part, parts - 1) * softmaxes + softmax, vector, part < parts);
    }
    if constexpr (IN_ORDER) {
#pragma unroll
      for (int i = 0; i < CHUNK; i++)
        if (round + i < parts) sum.add_in_order(loaded[i]);
      continue;
    }
    Sum more = Sum::of(loaded);
    if constexpr (CHUNKS > 1) {
      if (round) __syncthreads();
      chunks[local][chunk] = more;
      __syncthreads();
      if (chunk == 0) more = Sum::of(chunks[local]);
    }
    sum = round ? sum.plus(more) : more;
  } while ((CHUNKS > 1 || IN_ORDER) && (round += CHUNKS * CHUNK) < parts);
  if (chunk == 0 && number / VECTORS_PER_HEAD < softmaxes) sum.store(args.result, row, head, vector);

  // The lanes that have read a line take its parts in turn.
  static_assert(VECTORS % LINE_VECTORS == 0);
  __syncwarp();
  if (number / VECTORS_PER_HEAD >= softmaxes) return;
#pragma unroll 1
  for (u32 part = chunk * CHUNK + local % LINE_VECTORS; part < parts; part += CHUNKS * LINE_VECTORS)
    args.partials.discard(part * softmaxes + softmax, vector);
}
