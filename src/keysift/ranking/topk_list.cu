// Top-k of a list of scores and their columns, in no order, which a scoring kernel has sifted from a row.
#include "ranking/select.cuh"

constexpr int CAPACITY = THREADS * ITEMS;
constexpr u32 NO_COLUMN = ~0u;

struct Args {
  const uint2* lists;
  const int *sizes, *starts, *lengths;
  int* indices;
  float* values;
  i64 rows, k;
  int* retry_ends;  // 0 for a row that is done, and the row's end if its list may lack a winner
  Packing packing;
};

struct Shared {
  // Until the list is in order, these hold a bitmap of its columns, and how many precede each word of that.
  alignas(16) u32 columns[CAPACITY], scores[CAPACITY];
  Histogram histogram;
  u16 order[CAPACITY / 4];
};

// Numbers the block's `columns`, which are distinct and lie in `[start, end)`, in ascending order.
DEVICE void number(const u32 (&columns)[ITEMS], u32 (&numbers)[ITEMS], u32 start, u32 end, Shared& shared,
                   Counter& count) {
  constexpr u32 WINDOW = 32 * CAPACITY;
  u32 *const bitmap = shared.columns, *const before = shared.scores, numbered = 0;
  for (u32 first = start; first < end; first += WINDOW) {
    const u32 words = ceil_div(min(end - first, WINDOW), 32u), own = 4 * threadIdx.x;
    for (u32 word = 0; word < words; word += 4 * THREADS) *reinterpret_cast<uint4*>(bitmap + word + own) = {};
    __syncthreads();
#pragma unroll
    for (u32 column : columns)
      if (const u32 at = column - first; at < WINDOW) atomicOr(bitmap + at / 32, 1u << at % 32);
    __syncthreads();
    for (u32 word = 0; word < words; word += 4 * THREADS) {
      const uint4 bits = *reinterpret_cast<uint4*>(bitmap + word + own);
      const u32 one = __popc(bits.x), two = one + __popc(bits.y), three = two + __popc(bits.z),
                four = three + __popc(bits.w);
      const Counts counts = count(four);
      const u32 base = numbered + counts.before(four);
      *reinterpret_cast<uint4*>(before + word + own) = {base, base + one, base + two, base + three};
      numbered += counts.in_block;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (const u32 at = columns[i] - first; at < WINDOW)
        numbers[i] = before[at / 32] + __popc(bitmap[at / 32] & (1u << at % 32) - 1);
    __syncthreads();
  }
}

struct List {
  int size, start, length;

  DEVICE List(const Args& args, i64 row)
      : size(args.sizes[row * 32]), start(args.starts ? args.starts[row] : 0), length(args.lengths[row]) {}
};

DEVICE void rank(const Args& args, Shared& shared, i64 row) {
  const auto [size, start, length] = List(args, row);
  Counter count{shared.histogram.totals};
  shared.histogram.reset();
  const uint2* own = args.lists + row * CAPACITY + threadIdx.x;
  const int left = size - threadIdx.x, k = args.k;
  u32 columns[ITEMS], numbers[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) columns[i] = i * THREADS < left ? own[i * THREADS].y : NO_COLUMN;
  number(columns, numbers, start, start + length, shared, count);
  u32 scores[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++)
    if (i * THREADS < left) shared.columns[numbers[i]] = columns[i], scores[i] = own[i * THREADS].x;
#pragma unroll
  for (int i = 0; i < ITEMS; i++)
    if (i * THREADS < left) shared.scores[numbers[i]] = scores[i];
  __syncthreads();

  Held<ITEMS> held;
  held.load(shared.scores, size);
  Winners winners = select<true>(shared.histogram, held, k, shared.order, count);
  if (winners.gave_up()) winners = select<false>(shared.histogram, held, k, shared.order, count);
  const int found = winners.count;
  for (int at = threadIdx.x; at < k; at += THREADS) {
    args.indices[row * k + at] = at < found ? int(shared.columns[shared.order[at]]) : -1;
    if (args.values)
      args.values[row * k + at] = __uint_as_float(at < found ? shared.scores[shared.order[at]] : 0xff800000);
  }
}

// A block takes up to 32 rows, so that a launch with no lists to rank soon ends.
extern "C" __global__ void __launch_bounds__(THREADS, 2) topk_list(const __grid_constant__ Args args) {
  if (args.packing.leaves_idle()) return;
  let_next_kernel_start();
  wait_for_earlier_kernel();
  const u32 row = lane_id() * gridDim.x + blockIdx.x;
  bool holds_winners = false;
  if (row < args.rows) {
    const auto [size, start, length] = List(args, row);
    holds_winners = size <= CAPACITY && size >= min(int(args.k), length);
    if (warp_id() == 0) args.retry_ends[row] = holds_winners ? 0 : start + length;
  }
#pragma unroll 1
  for (u32 ranked = __ballot_sync(ALL_LANES, holds_winners); ranked; ranked &= ranked - 1) {
    rank(args, shared_memory<Shared>(), (__ffs(ranked) - 1) * gridDim.x + blockIdx.x);
    __syncthreads();
  }
}
