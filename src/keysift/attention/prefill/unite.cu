// Unites the lists of one stretch of rows, for prefill.cu. An index's rank in a bitmap of all of them is its place in
// the union. The macro INDEX_BLOCK is the positions that an index names, and a thread loads BATCH indices at once.
#include "attention/positions.cuh"
#include "attention/prefill/unions.cuh"
#include "device/counter.cuh"
#include "device/stretches.cuh"

struct Args {
  Runs runs;
  const Position* indices;
  i64 row_stride, list_stride, width;
  i64 words;     // of the bitmap
  double worth;  // the most that the union may have, as a share of the indices in all lists
  Unions unions;
};

struct Word {
  u32 bits, before;  // the latter counts the bits of earlier words
};

// Then come the bitmap's words, and the rows of each index in the union.
struct alignas(16) Shared {
  int2 ranges[32];  // in indices
  BlockCounter<THREADS / 32>::Shared totals;
};

// Calls `visit` with each row's number and each of its indices that names a position which it sees.
template <class Visit>
DEVICE void for_each_index(const Args& args, const Shared& shared, const Run& run, u32 list, Visit visit) {
  const Position* lists = args.indices + run.first_row * args.row_stride + list * args.list_stride;
  const u32 width = args.width, count = run.rows * width;
  for (u32 first = threadIdx.x; first < count; first += BATCH * THREADS) {
    Position found[BATCH];
    u32 rows[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const u32 at = min(first + i * THREADS, count - 1);
      rows[i] = at / width, found[i] = lists[rows[i] * args.row_stride + (at - rows[i] * width)];
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int2 range = shared.ranges[rows[i]];
      if (first + i * THREADS < count && found[i] >= range.x && found[i] < range.y) visit(rows[i], u32(found[i]));
    }
  }
}

// It gives the union's size, or -1.
DEVICE int unite_lists(const Args& args, Shared& shared, const Run& run, u32 list) {
  Word* bitmap = reinterpret_cast<Word*>(&shared + 1);
  u32* members = reinterpret_cast<u32*>(bitmap + args.words);
  const auto indices_to = [](int end) { return int(ceil_div(u32(end), u32(INDEX_BLOCK))); };
  const u32 words = ceil_div(indices_to(run.end), 32);
  if (threadIdx.x < run.rows) {
    const Range range = args.runs.rows.range(run.first_row + threadIdx.x);
    shared.ranges[threadIdx.x] = {range.start / INDEX_BLOCK, indices_to(range.end)};
  }
  for (u32 at = threadIdx.x; at < words; at += THREADS) bitmap[at].bits = 0;
  __syncthreads();
  u32 listed = 0;
  for_each_index(args, shared, run, list, [&](u32, u32 index) {
    atomicOr(&bitmap[index / 32].bits, 1u << index % 32);
    listed++;
  });
  BlockCounter<THREADS / 32> counter{shared.totals};
  listed = counter(listed).in_block;

  const u32 each = ceil_div(words, u32(THREADS)), first = threadIdx.x * each, stop = min(first + each, words);
  u32 own = 0;
  for (u32 at = first; at < stop; at++) own += __popc(bitmap[at].bits);
  const Counts counts = counter(own);
  const u32 count = counts.in_block;
  u32 before = counts.before(own);
  // A short last stretch counts as a full one, since the whole call would wait for the decode kernel to take it alone.
  if (count > args.unions.capacity || count > float(args.worth) * listed * u32(args.runs.stretch) / run.rows) return -1;
  for (u32 at = first; at < stop; at++) bitmap[at].before = before, before += __popc(bitmap[at].bits);
  for (u32 at = threadIdx.x; at < count; at += THREADS) members[at] = 0;
  __syncthreads();

  Chosen* chosen = args.unions.chosen + blockIdx.x * args.unions.capacity;
  for_each_index(args, shared, run, list, [&](u32 row, u32 index) {
    const Word word = bitmap[index / 32];
    const u32 rank = word.before + __popc(word.bits & (1u << index % 32) - 1);
    if (!atomicOr(&members[rank], 1u << row)) chosen[rank].index = index;
  });
  __syncthreads();
  for (u32 at = threadIdx.x; at < count; at += THREADS) chosen[at].rows = members[at];
  return count;
}

extern "C" __global__ __launch_bounds__(THREADS) void unite(const __grid_constant__ Args args) {
  const u32 lists = args.unions.lists, stretch = blockIdx.x / lists, list = blockIdx.x % lists;
  const u32 first_row = stretch * u32(args.runs.stretch), heads = u32(args.runs.kv_heads) / lists;
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Run run = args.runs.measure<1>(first_row, 0, 0);
  const bool is_whole = run.rows == min(args.runs.stretch, args.runs.rows.count - first_row);
  const int count = is_whole ? unite_lists(args, shared_memory<Shared>(), run, list) : -1;
  if (threadIdx.x == 0) args.unions.counts[blockIdx.x] = count;
  for (u32 head = threadIdx.x; head < heads; head += THREADS) args.unions.done[blockIdx.x * heads + head] = count >= 0;
}
