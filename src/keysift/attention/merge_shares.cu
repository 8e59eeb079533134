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

  // That holds vector `number` of a part.
  DEVICE u32 softmax_of(u32 part, u32 number) const {
    const u32 slot = u32(args.run_rows) * u32(args.result.heads);
    return (2 * first_share + max(2 * part, 1u)) * slot + number / VECTORS_PER_HEAD;
  }

  // Of `COUNT` parts that lie `step` apart.
  template <int COUNT>
  DEVICE Sum sum(u32 number, u32 first_part = 0, u32 step = 1) const {
    const u32 at = min(number, end - 1);
    Part loaded[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const u32 part = first_part + i * step;
      loaded[i] = args.partials.load(softmax_of(min(part, parts - 1), at), at % VECTORS_PER_HEAD, part < parts);
    }
    return Sum::of(loaded);
  }

  // The eight lanes that have read a line of every `step`th part take those in turn.
  DEVICE void discard(u32 number, u32 first_part = 0, u32 step = 1) const {
    const u32 own = first_part + threadIdx.x % LINE_VECTORS * step;
    __syncwarp();
#pragma unroll 1
    for (u32 part = own; number < end && part < parts; part += LINE_VECTORS * step)
      args.partials.discard(softmax_of(part, number), number % VECTORS_PER_HEAD);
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
  for (u32 base = blockIdx.x * THREADS; base < piece.end; base += 2 * step) {
    const u32 first = base + threadIdx.x;
    const Sum low = piece.sum<2>(first), high = piece.sum<2>(first + step);
    piece.store(first, low), piece.store(first + step, high);
    piece.discard(first), piece.discard(first + step);
  }
}

// Up to 16 teams share each vector's parts. A team's lanes read whole lines, or each would make its own request.
DEVICE void merge_many(const Piece& piece) {
  constexpr int BATCH = 5;
  auto& sums = shared_memory<Sum[THREADS]>();
  const u32 team_bits = min(32 - __clz((piece.parts - 1) / BATCH), 4), teams = 1 << team_bits;
  const u32 step = THREADS >> team_bits, team = (threadIdx.x << team_bits) / THREADS;
#pragma unroll 1
  for (u32 first = piece.begin + blockIdx.x * step; first < piece.end; first += gridDim.x * step) {
    const u32 number = first + (threadIdx.x & step - 1);
    Sum sum;
#pragma unroll 1
    for (u32 round = 0; round < piece.parts; round += BATCH * teams) {
      const Sum more = piece.sum<BATCH>(number, round + team, teams);
      sum = round ? sum.plus(more) : more;
    }
    piece.discard(number, team, teams);
    // Each turn leaves a quarter of the teams.
#pragma unroll 1
    for (u32 holders = THREADS; holders > step; holders = max(holders / 4, step)) {
      const u32 left = max(holders / 4, step);
      if (threadIdx.x < holders) sums[threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.x < left) {
        Sum four[4] = {sum};
#pragma unroll
        for (u32 i = 1; i < 4; i++)
          if (i * left < holders) four[i] = sums[threadIdx.x + i * left];
        sum = Sum::of(four);
      }
      __syncthreads();
    }
    if (team == 0) piece.store(number, sum);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void merge_shares(const __grid_constant__ Args args) {
  // The kernel ahead wrote this before it let this one start.
  const uint4 words = __ldcg(reinterpret_cast<const uint4*>(args.continued + blockIdx.y));
  const Continued run{words.x, words.y, words.z, words.w};
  // The first share continues no run, but stays so that this kernel never ends before that one.
  if (blockIdx.y && !run.rows) return;
  const u32 vectors = run.rows * u32(args.result.heads) * VECTORS_PER_HEAD;
  const u32 each = ceil_div(vectors, LINE_VECTORS * max(run.shares, 1u)) * LINE_VECTORS, begin = run.earlier * each;
  const Piece piece{args, run.row, blockIdx.y - run.earlier - 1, run.shares + 1, begin, min(begin + each, vectors)};
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if (run.shares == 1) merge_two(piece);
  else if (run.shares) merge_many(piece);
}
