// Combines the partial results of runs that several shares took: see segments.cuh. Each share that continues a run
// finishes an equal piece of it, so every block has about as much to read, however the runs were cut.
#include "attention/continued.cuh"
#include "attention/merge.cuh"
#include "device/warp.cuh"

constexpr int THREADS = 128;

struct Args {
  Partials partials;  // of [2 * shares, run_rows, H] softmaxes
  const Continued* continued;
  i64 run_rows;
  Result result;
};

// One share's piece of a run: its vectors `begin` to `end`.
struct Piece {
  const Args& args;
  u32 row, first_share, parts, begin, end;

  // Of `BATCH` parts that lie `step` apart.
  template <int BATCH>
  DEVICE Sum sum(u32 number, u32 first_part = 0, u32 step = 1) const {
    const u32 slot = u32(args.run_rows) * u32(args.result.heads), at = min(number, end - 1);
    const u32 softmax = 2 * first_share * slot + at / VECTORS_PER_HEAD;
    Part loaded[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const u32 part = first_part + i * step, own_slot = max(2 * min(part, parts - 1), 1u);
      loaded[i] = args.partials.load(softmax + own_slot * slot, at % VECTORS_PER_HEAD, part < parts);
    }
    return Sum::of(loaded);
  }

  DEVICE void store(u32 number, const Sum& sum) const {
    const u32 heads = args.result.heads, softmax = number / VECTORS_PER_HEAD;
    const u32 row_in_run = args.run_rows > 1 ? softmax / heads : 0;
    if (number < end) sum.store(args.result, row + row_in_run, softmax - row_in_run * heads, number % VECTORS_PER_HEAD);
  }
};

// The usual case. A thread has the loads of two vectors in flight.
DEVICE void merge_two(const Piece& piece) {
  const u32 step = gridDim.x * THREADS;
#pragma unroll 1
  for (u32 first = blockIdx.x * THREADS + threadIdx.x; first < piece.end; first += 2 * step) {
    const Sum low = piece.sum<2>(first), high = piece.sum<2>(first + step);
    piece.store(first, low), piece.store(first + step, high);
  }
}

// Adjacent lanes share each vector.
DEVICE void merge_many(const Piece& piece) {
  constexpr int BATCH = 4;
  const u32 lane_bits = min(32 - __clz((piece.parts - 1) / BATCH), 5), lanes = 1 << lane_bits;
  const u32 lane = threadIdx.x & lanes - 1, step = THREADS >> lane_bits;
#pragma unroll 1
  for (u32 first = piece.begin + blockIdx.x * step; first < piece.end; first += gridDim.x * step) {
    const u32 number = first + (threadIdx.x >> lane_bits);
    Sum sum;
#pragma unroll 1
    for (u32 round = 0; round < piece.parts; round += BATCH * lanes) {
      const Sum more = piece.sum<BATCH>(number, round + lane, lanes);
      sum = round ? sum.plus(more) : more;
    }
#pragma unroll 1
    for (u32 distance = 1; distance < lanes; distance *= 2) {
      Sum other;
      const auto across = [=](float x) { return __shfl_xor_sync(ALL_LANES, x, distance); };
      other.peak = across(sum.peak), other.total = across(sum.total);
#pragma unroll
      for (int dim = 0; dim < DIMS; dim++) other.values[dim] = across(sum.values[dim]);
      sum = sum.plus(other);
    }
    if (lane == 0) piece.store(number, sum);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void merge_shares(const __grid_constant__ Args args) {
  // The kernel ahead wrote this before it let this one start.
  const uint4 words = __ldcg(reinterpret_cast<const uint4*>(args.continued + blockIdx.y));
  const Continued run{words.x, words.y, words.z, words.w};
  // The first share continues no run, but stays so that this kernel never ends before that one.
  if (blockIdx.y && !run.rows) return;
  const u32 vectors = run.rows * u32(args.result.heads) * VECTORS_PER_HEAD;
  const u32 each = ceil_div(vectors, 2 * max(run.shares, 1u)) * 2, begin = run.earlier * each;
  const Piece piece{args, run.row, blockIdx.y - run.earlier - 1, run.shares + 1, begin, min(begin + each, vectors)};
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if (run.shares == 1) merge_two(piece);
  else if (run.shares) merge_many(piece);
}
