// The attention that each of a row's tokens gets from all its heads, which an indexer learns from. One warpgroup
// gathers, and each of SCORERS more holds 64 heads. See docs/kernels/backward.md.
#include "training/mla/held.cuh"

constexpr int THREADS = (1 + SCORERS) * WARPGROUP;

struct Args {
  Latents latents;
  Floats q;
  i64 heads;
  const float* lse;
  double scale;
  float* out;
  i64 out_stride;
};

struct Shared : Stages {
  float2 masses[STAGES][SCORERS * WARPS][TILE / 2];
  int scratch[THREADS / 32];
};
static_assert(sizeof(Shared) <= 227 << 10);

DEVICE void score(const Args& args, Shared& shared, const Work& work, int role) {
  const float2 lse = work.load_numbers(args.lse, args.heads, -minus_infinity());
  const Held<SLABS> queries(shared, role);
  const float factor = float(args.scale) * LOG2_E, offsets[] = {-LOG2_E * lse.x, -LOG2_E * lse.y};
  for (int tile = 0; tile < work.tiles; tile++) {
    float dots[TILE / 2], columns[TILE / 4] = {};
    queries.multiply(dots, shared, tile);
#pragma unroll
    for (int i = 0; i < TILE / 2; i++)
      columns[i / 4 * 2 + i % 2] += fast_exp2(fmaf(dots[i], factor, offsets[row_of(i)]));
    shared.masses[tile % STAGES][threadIdx.x / 32 - WARPS][threadIdx.x % 32] = sum_over_heads(columns);
    shared.released[tile % STAGES].arrive_as_warp();
  }
}

// Before it fills a stage, it adds up the warps' masses for the tile that was there.
DEVICE void gather(const Args& args, Shared& shared, const Work& work) {
  Follower follower(args.latents, work);
  float* const out = args.out + work.row * args.out_stride + work.columns.own().first;
  const int own = follower.first_token() + threadIdx.x % 16;
  const int width = SPARSE ? args.latents.width : work.columns.own().count;
  for (int column = work.tiles * TILE + threadIdx.x; column < width; column += WARPGROUP)
    out[column] = minus_infinity();
  for (int tile = 0; tile < work.tiles + STAGES; tile++) {
    const int stage = tile % STAGES, column = (tile - STAGES) * TILE + own;
    const Place place = follower.next();
    shared.wait_for_room(tile);
    if (column >= 0 && column < width && threadIdx.x % 32 < 16) {
      float mass = 0;
#pragma unroll
      for (const auto& of_warp : shared.masses[stage]) mass += (&of_warp[0].x)[own];
      out[column] = shared.present[stage][own / 16] >> own % 16 & 1 ? mass : minus_infinity();
    }
    __syncwarp();
    if (tile < work.tiles) shared.fill(args.latents, work, tile, place);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_mass(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  shared.init(SCORERS);
  wait_for_earlier_kernel();
  let_next_kernel_start();
  Work work{gridDim.x - 1 - blockIdx.x, role == 2 ? HEADS : 0u};  // a causal batch's longest rows go first
  work.find_columns(args.latents, shared.scratch, [&] {
    if (role) work.copy_heads<SLABS>(args.q, args.heads, 0, shared.stages[role]);
    commit_copies();
  });
  if (role == 0) {
    if (SCORERS == 2) shrink_registers<56>();
    gather(args, shared, work);
  } else {
    if (SCORERS == 2) grow_registers<224>();
    score(args, shared, work, role);
  }
}
