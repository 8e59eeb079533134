// MLA for HEADS heads of one row, with HEADS 8, 16 or 32. Tokens, and then dimensions, are wgmma's 64 rows and heads
// are its columns, so nothing is padded. One warpgroup attends, and each of the STAGES has another that fills it.
// RESIDENT blocks alternate on a multiprocessor. See docs/kernels/mla.md.
#include "attention/mla/gather.cuh"
#include "attention/mla/invariant.cuh"
#include "attention/mla/narrow.cuh"

static_assert(ATTENDERS == 1);
constexpr int THREADS = (1 + STAGES) * WARPGROUP;
constexpr int LATENT_STEPS = LATENT_DIM / 16, ROPE_STEPS = ROPE_DIM / 16, STEPS = LATENT_STEPS + ROPE_STEPS;

// Loaders need many registers for codes and few otherwise, and attenders need them for many heads.
constexpr int REGISTERS = 512 / (1 + STAGES) / RESIDENT / 8 * 8;
constexpr bool HAS_MANY_SUMS = HEADS << ADDS_PARTS == 32;
constexpr int LOADER_REGISTERS = RESIDENT > 2               ? 40
                                 : HAS_MANY_SUMS            ? (STAGES == 1 ? 56 : 144)
                                 : QUANTISED && STAGES == 1 ? 136
                                                            : REGISTERS;
constexpr int ATTENDER_REGISTERS = REGISTERS + STAGES * (REGISTERS - LOADER_REGISTERS);

template <int COUNT>
DEVICE void keep_registers() {
  if constexpr (COUNT < REGISTERS) shrink_registers<COUNT>();
  if constexpr (COUNT > REGISTERS) grow_registers<COUNT>();
}

// With INVARIANT the rope's steps go first, as in wide.cuh.
DEVICE constexpr int step_at(int i) {
  return INVARIANT ? (i + LATENT_STEPS) % STEPS : i;
}

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Segments segments;
};

struct Shared {
  union {
    Stage stages[STAGES];  // a tile's weights replace its rope slab
    StagedSums sums;
  };
  u8 queries[SLABS][HEAD_SLAB_BYTES];
  Exchange exchange;
  u32 present[STAGES][WARPS];
  int scratch[THREADS / 32];
  float4 tile_totals[INVARIANT ? HEADS : 1][4];  // by warp
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum Named { LOADERS_TURN = ALL_ATTENDERS + 1, LOADED, RELEASED = LOADED + STAGES };  // the last two by stage

struct Attender : Sums {
  DEVICE void add(Shared& shared, int stage, const Scaling& scaling, bool is_first) {
    const u32 present = shared.present[stage][threadIdx.x / 32];  // a bit for each of this warp's tokens
    const Descriptor keys = describe(shared.stages[stage]), queries = describe(shared.queries);
    float dots[HEADS / 2];
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
      const int step = step_at(i);
      wgmma<TYPE>(dots, keys + (step / 4 * SLAB_BYTES + step % 4 * 32),
                  queries + (step / 4 * HEAD_SLAB_BYTES + step % 4 * 32), i);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(dots);

    apply_softcap(dots, scaling.inner);
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++) {
      const bool seen = present >> (threadIdx.x % 32 / 4 + 8 * row_of(i)) & 1;
      dots[i] = !seen ? minus_infinity() : INVARIANT ? dots[i] : __fmul_rn(dots[i], scaling.outer);
    }
    Joining joinings[OWN];
    u32 words[OWN];
    // Both ways to weigh start with a barrier, after which no warp reads the rope slab.
    if constexpr (INVARIANT) weigh_alone(words, shared, dots, scaling.outer, joinings);
    else weigh(shared.exchange, dots, {0, 0}, is_first);
#pragma unroll
    for (int i = 0; !INVARIANT && i < OWN; i++) words[i] = pack_operand(dots[2 * i], dots[2 * i + 1]);
    put_weights(shared.stages[stage][ROPE_SLAB], words);
    fence_async_proxy();
    sync_named(ALL_ATTENDERS, WARPGROUP);
#pragma unroll
    for (int own = 0; INVARIANT && own < OWN; own++)
      total[own] = joinings[own].total(total[own], add_four(shared.tile_totals[head_of(own)][threadIdx.x % 32 / 8]));

    const Descriptor weights = describe(shared.stages[stage][ROPE_SLAB]);
#pragma unroll
    for (auto& slab : values) pin(slab);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < TILE / 16; step++)
#pragma unroll
      for (int slab = 0; slab < ROPE_SLAB; slab++)
        wgmma<TYPE, false, true>(values[slab], keys + (slab * SLAB_BYTES + 16 * TILE_ROW_BYTES * step),
                                 weights + 32 * step);
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (auto& slab : values) pin(slab);
  }

  // As invariant.cuh has it. A thread's tokens differ in r, and lanes 4 apart in e.
  DEVICE void weigh_alone(u32 (&words)[OWN], Shared& shared, const float (&dots)[HEADS / 2], float outer,
                          Joining (&joinings)[OWN]) {
    float tops[OWN];
    own_tops(tops, dots), find_tops(tops, shared.exchange);
    u32 by_head[OWN];
    bool decays = false;
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      const int i = own / 2 * 4 + own % 2;
      const float alone = tile_peak(tops[own], outer);
      const float low = weight_in_tile(dots[i], outer, alone), high = weight_in_tile(dots[i + 2], outer, alone);
      joinings[own] = {peak[own], alone}, decays |= joinings[own].decay != 1;
      by_head[own] = joinings[own].lifted(pack_operand(low, high));
      const float two = __fadd_rn(low, high), four = __fadd_rn(two, __shfl_xor_sync(ALL_LANES, two, 4));
      float* by_warp = &shared.tile_totals[head_of(own)][threadIdx.x % 32 / 8].x;
      if (threadIdx.x % 8 < 4) by_warp[threadIdx.x / 32] = four;
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) words[i] = __byte_perm(by_head[i & ~1], by_head[i | 1], i % 2 ? 0x7632 : 0x5410);
    if (__any_sync(ALL_LANES, decays)) shrink([&](int own) { return joinings[own].decay; });
  }

  DEVICE void finish(Shared& shared, const Result& result, const Task& task) {
    sync_named(ALL_ATTENDERS, WARPGROUP);  // all have read the last tile
    if constexpr (!INVARIANT && !ADDS_PARTS) gather(shared.exchange);
#pragma unroll
    for (int i = 0; INVARIANT && i < 2 * OWN; i++) total[i / 2] += __shfl_xor_sync(ALL_LANES, total[i / 2], 8 << i % 2);
    write(shared.exchange, shared.sums, result, task, [](float* dims, int slab, float x, float y) {
      const auto dim = [=](int r) { return 8 * true_piece(8 * slab + first_row() / 8 + r) + first_row() % 8; };
      dims[dim(0)] = x, dims[dim(1)] = y;
    });
  }
};

// Codes are loaded a tile ahead, into registers. Values of 16 bits would not fit there. The attenders fence, because
// that waits for all of a thread's loads.
DEVICE void load(const Latents& latents, Shared& shared, u32 row, const Columns& columns, int tiles, int stage) {
  Gather<WARPS> gather;
  Gather<WARPS>::Held held[gather.PASSES];
#pragma unroll 1
  for (int ahead = 2; ahead; ahead--) gather.look_up(latents, row, columns, stage - ahead * STAGES, STAGES);
  for (int tile = stage; tile < tiles; tile += STAGES) {
    const Place place = gather.look_up(latents, row, columns, tile, STAGES);
    const auto copies = gather.aim(latents, columns, tile, place);
    const FirstTiles order{LOADERS_TURN, STAGES > 1 ? tile : -1, tiles};
    order.before_asking();
#pragma unroll
    for (int pass = 0; QUANTISED && pass < gather.PASSES; pass++) held[pass].load(copies.tokens[pass]);
    if (QUANTISED) order.after_asking();
    const u32 present = gather.present(place);
    if (tile >= STAGES) sync_named(RELEASED + stage, 2 * WARPGROUP);
    if (threadIdx.x % 32 == 0) shared.present[stage][threadIdx.x / 32 % WARPS] = present;
    if constexpr (QUANTISED) {
#pragma unroll
      for (int pass = 0; pass < gather.PASSES; pass++) held[pass].store(shared.stages[stage], pass);
    } else {
      copies.start(shared.stages[stage]), order.after_asking();
      commit_copies();
      wait_copies<0>();
    }
    arrive_named(LOADED + stage, 2 * WARPGROUP);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void mla_narrow(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const Task task(args.latents, args.segments.whole.heads);
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  const bool loads = role > 0;
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Columns columns = args.latents.columns(task.segment, shared.scratch, [&] {
    if (loads) return;
    copy_queries<HEADS>(args.q, task.row, task.first_head, task.heads, task.heads, shared.queries[0],
                        shared.queries[ROPE_SLAB]);
    commit_copies();
  });
  const int tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  if (loads) {
    keep_registers<LOADER_REGISTERS>();
    return load(args.latents, shared, task.row, columns, tiles, (role - 1) % STAGES);
  }

  keep_registers<ATTENDER_REGISTERS>();
  Attender sums, earlier_parts;
  wait_copies<0>();
  for (int tile = 0; tile < tiles; tile++) {
    const int stage = u32(tile) % STAGES;
    sync_named(LOADED + stage, 2 * WARPGROUP);
    fence_async_proxy();
    sums.add(shared, stage, args.scaling, tile == 0);
    if (tile + STAGES < tiles) arrive_named(RELEASED + stage, 2 * WARPGROUP);
    if (ADDS_PARTS) sums.end_part(earlier_parts, shared.exchange, columns, tile, tiles);
  }
  (ADDS_PARTS ? earlier_parts : sums).finish(shared, args.segments.whole, task);
}
