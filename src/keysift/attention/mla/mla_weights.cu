// The first of the two passes of passes.cuh: the weights of 64 heads, for some of one row's tiles.
#include "attention/mla/passes.cuh"

constexpr int LOADERS = 2;  // warpgroups
constexpr int LOADERS_TURN = SCORERS + 1;  // a named barrier

// Stages of the ring, through the last of which the queries pass. Codes on their way to registers need L1, and so a
// third would leave too little of it.
constexpr int SLOTS = QUANTISED ? 2 : 3, LAST_SLOT = SLOTS - 1;

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Handover handover;
  i64 heads;
};

struct Shared : RingOf<SLOTS> {
  int scratch[THREADS / 32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The row's tile that is a block's `own`th. Parts take them round-robin from the last, so that L2 still holds the first
// ones when the second pass starts on those.
DEVICE int tile_in_row(const Columns& columns, int own) { return columns.tiles() - 1 - blockIdx.x - own * gridDim.x; }

// Two warpgroups take tiles in turn, so that one widens while the other waits for memory.
DEVICE void load(const Latents& latents, Shared& shared, const Columns& columns, int tiles, int first_tile) {
  using Lanes = Gather<WARPGROUP / 32>;
  Lanes gather;
#pragma unroll 1
  for (int tile = first_tile - 2 * LOADERS; tile < tiles; tile += LOADERS) {
    const int in_row = tile_in_row(columns, tile);
    const Place place = gather.look_up(latents, blockIdx.z, columns, in_row, -LOADERS * gridDim.x);
    if (tile < 0) continue;
    const Lanes::Copies copies = Lanes::aim(latents, columns, in_row, place);
    const FirstTiles order{LOADERS_TURN, tile, tiles};
    Lanes::Held held[Lanes::PASSES];
    order.before_asking();
#pragma unroll
    for (int pass = 0; QUANTISED && pass < Lanes::PASSES; pass++) held[pass].load(copies.tokens[pass]);
    if (QUANTISED) order.after_asking();
    const u32 stage = tile % SLOTS, present = Lanes::present(place);
    if (tile >= LAST_SLOT) shared.weighed[stage].wait((tile - LAST_SLOT) / SLOTS % 2);
    if (lane_id() == 0) reinterpret_cast<u16*>(shared.present[stage])[warp_id() % 4] = present;
    if constexpr (QUANTISED) {
#pragma unroll
      for (int pass = 0; pass < Lanes::PASSES; pass++) held[pass].store(shared.stages[stage], pass);
    } else {
      copies.start(shared.stages[stage]), order.after_asking();
      commit_copies();
      wait_copies<0>();
    }
    shared.loaded[stage].arrive_as_warp();
  }
}

DEVICE void score(const Args& args, Shared& shared, const Columns& columns, int tiles) {
  Scorer scorer(shared);
  scorer.await_queries();
  shared.weighed[LAST_SLOT].arrive_as_warp();
  for (int tile = 0; tile < tiles; tile++) {
    float dots[TILE / 2];
    scorer.multiply(dots, false);
    apply_softcap(dots, args.scaling.inner);
    scorer.hide_absent(dots);
    shared.weighed[scorer.step.stage].arrive_as_warp(), scorer.advance();
    Handover::Tile& to = args.handover[tile_in_row(columns, tile)];
    OwnWeights weights;
    weights.weigh(dots, args.scaling.outer), weights.put(to.words, to.alone);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_weights(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const u32 row = blockIdx.z;
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  const bool scores = role == LOADERS;
  if (threadIdx.x < SLOTS)
    shared.loaded[threadIdx.x].init(WARPGROUP / 32), shared.weighed[threadIdx.x].init(WARPGROUP / 32);
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Columns columns = args.latents.columns({row, 0, TO_THE_END}, shared.scratch, [&] {
    if (scores) request_queries(args.q, args.heads, shared);
  });
  const u32 own_tiles = (columns.tiles() + gridDim.x - 1 - blockIdx.x) / gridDim.x;
  const int tiles = __shfl_sync(ALL_LANES, args.latents.has_long_window(row) ? 0 : own_tiles, 0);
  if (scores) {
    grow_registers<200>();
    score(args, shared, columns, tiles);
  } else {
    shrink_registers<152>();
    load(args.latents, shared, columns, tiles, role);
  }
}
