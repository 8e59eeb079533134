// MLA for HEADS heads of one row, with HEADS 8, 16 or 32. Tokens, and then dimensions, are wgmma's 64 rows and heads
// are its columns, so nothing is padded. One warpgroup attends, and each of the STAGES has another that fills it.
// RESIDENT blocks alternate on a multiprocessor. See docs/kernels/mla.md.
#include "attention/mla/gather.cuh"
#include "attention/mla/invariant.cuh"
#include "device/fragments.cuh"

constexpr int THREADS = (1 + STAGES) * WARPGROUP, WARPS = WARPGROUP / 32;  // of one role
constexpr int HEAD_SLAB_BYTES = HEADS * TILE_ROW_BYTES;
static_assert(!BALANCED);
constexpr int OWN = HEADS / 4;  // the heads of which a thread has a share
constexpr int LATENT_STEPS = LATENT_DIM / 16, ROPE_STEPS = ROPE_DIM / 16, STEPS = LATENT_STEPS + ROPE_STEPS;

// Loaders need many registers for codes and few otherwise, and attenders need them for many heads.
constexpr int REGISTERS = 512 / (1 + STAGES) / RESIDENT / 8 * 8;
constexpr int LOADER_REGISTERS = RESIDENT > 2               ? 40
                                 : HEADS == 32              ? (STAGES == 1 ? 56 : 144)
                                 : QUANTISED && STAGES == 1 ? 136
                                                            : REGISTERS;
constexpr int ATTENDER_REGISTERS = REGISTERS + STAGES * (REGISTERS - LOADER_REGISTERS);

template <int COUNT>
DEVICE void keep_registers() {
  if constexpr (COUNT < REGISTERS) shrink_registers<COUNT>();
  if constexpr (COUNT > REGISTERS) grow_registers<COUNT>();
}

// With INVARIANT, steps go in the order of wide.cuh: the rope's, the latent's last, and then its others.
DEVICE constexpr int step_at(int i) {
  return !INVARIANT ? i : i < ROPE_STEPS ? LATENT_STEPS + i : (i - ROPE_STEPS + LATENT_STEPS - 1) % LATENT_STEPS;
}

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Segments segments;
};

struct Shared {
  union {
    Stage stages[STAGES];               // a tile's weights replace its rope slab
    float sums[HEADS][LATENT_DIM + 4];  // padded against bank conflicts
  };
  u8 queries[SLABS][HEAD_SLAB_BYTES];
  float by_warp[HEADS][WARPS], factors[HEADS];
  u32 present[STAGES][WARPS];
  int scratch[THREADS / 32];
  float4 tile_totals[INVARIANT ? HEADS : 1][4];  // by warp
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum Named { ATTENDERS = 1, LOADED, RELEASED = LOADED + STAGES };  // the last two by stage

// Which of the thread's heads an accumulator belongs to, and that head's number in the block.
DEVICE constexpr int own_of(int i) { return i / 4 * 2 + i % 2; }
DEVICE int head_of(int own) { return own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2; }
DEVICE int first_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// Reduces each of the thread's values over the block's threads that share its head.
template <class Combine>
DEVICE void reduce_by_head(float (&values)[OWN], Shared& shared, Combine combine) {
#pragma unroll
  for (int own = 0; own < OWN; own++) {
#pragma unroll
    for (int step = 4; step < 32; step *= 2)
      values[own] = combine(values[own], __shfl_xor_sync(ALL_LANES, values[own], step));
    if (threadIdx.x % 32 < 4) shared.by_warp[head_of(own)][threadIdx.x / 32] = values[own];
  }
  sync_named(ATTENDERS, WARPGROUP);
#pragma unroll
  for (int own = 0; own < OWN; own++) {
    const float4 x = *reinterpret_cast<float4*>(shared.by_warp[head_of(own)]);
    values[own] = combine(combine(x.x, x.y), combine(x.z, x.w));
  }
}

DEVICE void find_tops(float (&tops)[OWN], Shared& shared) {
  reduce_by_head(tops, shared, [](float a, float b) { return fmaxf(a, b); });
}

// Transposed, with heads as rows. Eight heads have two matrices, which are stored twice.
DEVICE void put_weights(Stage& stage, const u32 (&words)[OWN]) {
#pragma unroll
  for (int first = 0; first < OWN; first += 4) {
    const u32 four[] = {words[first], words[first + 1], words[(first + 2) % OWN], words[(first + 3) % OWN]};
    const int matrix = (first + threadIdx.x % 32 / 8) % OWN, head = matrix / 2 * 8 + threadIdx.x % 8;
    store_matrices<true>(stage[ROPE_SLAB] + swizzled(head, threadIdx.x / 32 * 2 + matrix % 2), four);
  }
}

struct Sums {
  float values[ROPE_SLAB][HEADS / 2] = {};
  float peak[OWN], total[OWN] = {};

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
    float tops[OWN];
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++) {
      const bool seen = present >> (threadIdx.x % 32 / 4 + 8 * row_of(i)) & 1;
      dots[i] = !seen ? minus_infinity() : INVARIANT ? dots[i] : __fmul_rn(dots[i], scaling.outer);
      tops[own_of(i)] = row_of(i) ? fmaxf(tops[own_of(i)], dots[i]) : dots[i];
    }
    Joining joinings[OWN];
    u32 words[OWN];  // word i has accumulators 2i and 2i + 1
    if constexpr (INVARIANT) weigh_alone(words, shared, dots, tops, scaling.outer, joinings);
    else weigh(words, shared, dots, tops, is_first);
    put_weights(shared.stages[stage], words);
    fence_async_proxy();
    sync_named(ATTENDERS, WARPGROUP);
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

  // Both ways to weigh start with a barrier, after which no warp reads the rope slab.
  DEVICE void weigh(u32 (&words)[OWN], Shared& shared, float (&logits)[HEADS / 2], float (&tops)[OWN], bool is_first) {
    bool passes = false;
#pragma unroll
    for (int own = 0; own < OWN; own++) passes |= tops[own] > peak[own] + PEAK_SLACK;
    if (is_first || any_named(ATTENDERS, WARPGROUP, passes)) {
      float decays[OWN];
      find_tops(tops, shared);
#pragma unroll
      for (int own = 0; own < OWN; own++) total[own] *= decays[own] = raise_peak(peak[own], tops[own]);
      shrink([&](int own) { return decays[own]; });
    }
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++) total[own_of(i)] += logits[i] = fast_exp2(logits[i] - peak[own_of(i)]);
#pragma unroll
    for (int i = 0; i < OWN; i++) words[i] = pack_operand(logits[2 * i], logits[2 * i + 1]);
  }

  // As invariant.cuh has it. A thread's tokens differ in r, and lanes 4 apart in e.
  DEVICE void weigh_alone(u32 (&words)[OWN], Shared& shared, const float (&dots)[HEADS / 2], float (&tops)[OWN],
                          float outer, Joining (&joinings)[OWN]) {
    find_tops(tops, shared);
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

  template <class Decay>
  DEVICE void shrink(Decay decay) {
#pragma unroll
    for (auto& slab : values)
#pragma unroll
      for (int i = 0; i < HEADS / 2; i++) slab[i] *= decay(own_of(i));
  }

  // The sums go through shared memory, which puts a head's dimensions side by side.
  DEVICE void write(Shared& shared, Result result, i64 row, int first_head) {
    result.out.format = OUT_FORMAT;  // so that the stores need no branch
    if (!GATE) result.gate = {};
    if constexpr (!INVARIANT) reduce_by_head(total, shared, [](float a, float b) { return a + b; });
#pragma unroll
    for (int i = 0; INVARIANT && i < 2 * OWN; i++) total[i / 2] += __shfl_xor_sync(ALL_LANES, total[i / 2], 8 << i % 2);
    // One thread finishes each head. Indexing the arrays would put them in local memory.
    const int own = threadIdx.x / 4, head = first_head + head_of(own);
    float own_peak = peak[0], own_total = total[0];
#pragma unroll
    for (int i = 1; i < OWN; i++) own_peak = i == own ? peak[i] : own_peak, own_total = i == own ? total[i] : own_total;
    if (own < OWN && head < result.heads) {
      shared.factors[head_of(own)] = result.factor(head, own_peak, own_total);
      result.store_lse(row, head, own_peak, own_total);
    }
#pragma unroll
    for (int slab = 0; slab < ROPE_SLAB; slab++)
#pragma unroll
      for (int i = 0; i < HEADS / 2; i++)
        shared.sums[head_of(own_of(i))][8 * true_piece(8 * slab + first_row() / 8 + row_of(i)) + first_row() % 8] =
            values[slab][i];
    sync_named(ATTENDERS, WARPGROUP);
    constexpr u32 VECTORS = LATENT_DIM / 4, STEP = WARPGROUP / VECTORS, BATCH = 8 / STEP;
    const u32 heads = min(HEADS, int(result.heads) - first_head), vector = threadIdx.x % VECTORS;
#pragma unroll 1
    for (u32 first = threadIdx.x % WARPGROUP / VECTORS; first < heads; first += BATCH * STEP) {
      float4 sums[BATCH];
      float factors[BATCH];
#pragma unroll
      for (u32 i = 0, head = first; i < BATCH; i++, head += STEP)
        sums[i] = reinterpret_cast<float4*>(shared.sums[head])[vector], factors[i] = shared.factors[head];
#pragma unroll
      for (u32 i = 0, head = first; i < BATCH; i++, head += STEP)
        if (head < heads) result.store(row, first_head + head, 4 * vector, sums[i], factors[i]);
    }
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
#pragma unroll
    for (int pass = 0; QUANTISED && pass < gather.PASSES; pass++) held[pass].load(copies.tokens[pass]);
    const u32 present = gather.present(place);
    if (tile >= STAGES) sync_named(RELEASED + stage, 2 * WARPGROUP);
    if (threadIdx.x % 32 == 0) shared.present[stage][threadIdx.x / 32 % WARPS] = present;
    if constexpr (QUANTISED) {
#pragma unroll
      for (int pass = 0; pass < gather.PASSES; pass++) held[pass].store(shared.stages[stage], pass);
    } else {
      copies.start(shared.stages[stage]);
      commit_copies();
      wait_copies<0>();
    }
    arrive_named(LOADED + stage, 2 * WARPGROUP);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void mla_narrow(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const u32 heads = args.segments.whole.heads, head_blocks = ceil_div(heads, u32(HEADS)), parts = args.latents.parts;
  const u32 row = blockIdx.x / head_blocks / parts, part = blockIdx.x / head_blocks % parts;
  const int first_head = blockIdx.x % head_blocks * HEADS;
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  const bool loads = role > 0;
  const Segment segment = args.latents.part_of(row, part, part);
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Columns columns = args.latents.columns(segment, shared.scratch, [&] {
    if (loads) return;
    copy_queries<HEADS>(args.q, row, first_head, heads, heads, shared.queries[0], shared.queries[ROPE_SLAB]);
    commit_copies();
  });
  const int tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  if (loads) {
    keep_registers<LOADER_REGISTERS>();
    return load(args.latents, shared, row, columns, tiles, (role - 1) % STAGES);
  }

  keep_registers<ATTENDER_REGISTERS>();
  Sums sums;
#pragma unroll
  for (float& peak : sums.peak) peak = NO_PEAK;
  wait_copies<0>();
  for (int tile = 0; tile < tiles; tile++) {
    const int stage = u32(tile) % STAGES;
    sync_named(LOADED + stage, 2 * WARPGROUP);
    fence_async_proxy();
    sums.add(shared, stage, args.scaling, tile == 0);
    if (tile + STAGES < tiles) arrive_named(RELEASED + stage, 2 * WARPGROUP);
  }
  sync_named(ATTENDERS, WARPGROUP);  // all have read the last tile
  sums.write(shared, args.segments.whole, segment.target, first_head);
}
