// MLA's backward. Its first half is bound by the tensor cores and its second by L2's additions. So a launch may do
// the first for one piece of the rows beside the second for the piece before. See docs/kernels/backward.md.
#include "training/mla/first_half.cuh"
#include "training/mla/second_half.cuh"

// A unit is 64 heads of one row.
struct Piece {
  i64 first_row, units;
  PairTile* pairs;  // [units, tiles]
};

struct Args {
  Backward job;
  Piece ahead, behind;
  i64 tiles, slice_by_slice;
  i64 wave;                       // the blocks that run at once
  i64 part;                       // of each row behind
  second_half::Carried* carried;  // [units, SLICES]
};

// Blocks come in rounds of one for the first half and SLICES for the second, for as long as both have work.
struct Task {
  bool is_first_half;
  u32 unit, slice;

  DEVICE Task(const Args& args) {
    const u32 ahead = args.ahead.units, behind = args.behind.units, rounds = min(ahead, behind);
    const u32 round = min(blockIdx.x / (1 + SLICES), rounds), turn = blockIdx.x - round * (1 + SLICES);
    is_first_half = round < rounds ? turn == 0 : ahead > behind;
    const u32 number = round * SLICES + turn - (round < rounds);
    slice = args.slice_by_slice ? number / max(behind, 1u) : number % SLICES;
    unit = is_first_half ? round + turn : args.slice_by_slice ? number - slice * behind : number / SLICES;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_backward(const __grid_constant__ Args args) {
  const Task task(args);
  const auto work_of = [&](const Piece& piece, u32 unit) {
    const u32 in_row = ceil_div(u32(args.job.heads), u32(HEADS));
    return Work{u32(piece.first_row) + unit / in_row, unit % in_row * HEADS};
  };
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (task.is_first_half) {
    const Work next = args.behind.units ? Work{~0u} : work_of(args.ahead, task.unit + args.wave);
    first_half::run(args.job, work_of(args.ahead, task.unit), next, args.ahead.pairs + task.unit * args.tiles, role);
  } else {
    const second_half::Cut cut{task.slice, u32(args.part), args.carried + (task.unit * SLICES + task.slice)};
    Work work = work_of(args.behind, task.unit);
    // A wave begins with the tokens that the last one left in L2.
    work.reversed = args.slice_by_slice && blockIdx.x / u32(args.wave) % 2;
    second_half::run(args.job, work, args.behind.pairs + task.unit * args.tiles, cut, role);
  }
}
