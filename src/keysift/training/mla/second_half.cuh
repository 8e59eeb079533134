// The second half of MLA's backward, for one slice of the dimensions and one part of a row's tiles. One warpgroup
// gathers the tiles and sums the queries' gradient. With SCATTERS, two more take turns to add a tile's gradient to its
// tokens'.
#pragma once
#include "device/bulk.cuh"
#include "training/mla/pairs.cuh"

namespace second_half {

constexpr int STAGES = 2;  // one for each scatterer
constexpr int LATENT_SLABS = SLICE_LATENT_DIM / 64, ROPE_PIECES = SLICE_ROPE_DIM / 8, STEP_BYTES = 16 * TILE_ROW_BYTES;
constexpr int PASS_DIM = SLICE_LATENT_DIM / 2;  // that a scatterer sums at once, beside the rope
enum Named { HEADS_LOADED = 1 };

using Slice = u8[LATENT_SLABS + 1][SLAB_BYTES];  // the rope fills half of the last

// The queries' gradient on its way from one part's launch to the next, as the threads hold it.
using Carried = float4[SLICE_DIM / 8][WARPGROUP];

struct Cut {
  u32 slice, part;
  Carried* carried;
};

// What a warp adds to 8 tokens in one pass. The padding gives the four tokens of one store different banks.
struct alignas(16) Terms {
  static constexpr int DIM = PASS_DIM + SLICE_ROPE_DIM, PADDING = 8;
  int words[8 * DIM + 3 * PADDING];

  DEVICE int* of(int token) { return words + token % 4 * (2 * DIM + PADDING) + token / 4 * DIM; }
};

// A tile's tokens are in the order of `pair_column`.
struct Shared {
  Slice latents[STAGES], q;
  u8 d_mix[LATENT_SLABS][SLAB_BYTES];
  PairTile pairs[STAGES];
  Terms terms[STAGES * WARPS];
  u32 tokens[STAGES][TILE];
  float scales[STAGES][TILE];  // 0 for a token that is not there
  Barrier loaded[STAGES], released[STAGES];
  int scratch[THREADS / 32];
};
static_assert(sizeof(Shared) <= 227 << 10);

DEVICE void copy_latents(const Latents& latents, Slice& to, int slice, Place own) {
  const u32 piece = threadIdx.x % 8;
#pragma unroll
  for (int pass = 0; pass < Follower::PASSES; pass++) {
    const Place place = Follower::place_in(pass, own);
    const int at = swizzled(pair_column(Follower::first_token() + 4 * pass + threadIdx.x % 32 / 8), piece);
    const u8* latent = latents.k.at(place, 0) + 2 * slice * SLICE_LATENT_DIM + 16 * piece;
#pragma unroll
    for (int i = 0; i < LATENT_SLABS; i++) copy_async(to[i] + at, latent + i * TILE_ROW_BYTES, place.present());
    const u8* rope = latents.rope.at(place, 0) + 2 * slice * SLICE_ROPE_DIM + 16 * piece;
    if (piece < ROPE_PIECES) copy_async(to[LATENT_SLABS] + at, rope, place.present());
  }
}

// A thread's share of the queries' gradient, for some dimensions from FIRST of the slice on.
template <int FIRST, int DIM>
struct QuerySums {
  float values[DIM / 2];

  DEVICE QuerySums(const Cut& cut) {
#pragma unroll
    for (int i = 0; i < DIM / 2; i += 4) {
      const float4 x = cut.part ? __ldcs(carried(cut, i)) : float4{};
      values[i] = x.x, values[i + 1] = x.y, values[i + 2] = x.z, values[i + 3] = x.w;
    }
  }
  DEVICE static float4* carried(const Cut& cut, int i) { return &(*cut.carried)[FIRST / 8 + i / 4][threadIdx.x]; }

  DEVICE void add(Descriptor slopes, Slice& latents) {
    const Descriptor keys = describe(latents[FIRST / 64], SLAB_BYTES);
#pragma unroll
    for (int step = 0; step < TILE / 16; step++)
      wgmma<TYPE, true>(values, slopes + 32 * step, keys + STEP_BYTES * step);
  }

  DEVICE void store(const Backward& job, const Work& work, const Cut& cut, int first_dim) {
    if (cut.part + 1 < job.latents.parts) {
#pragma unroll
      for (int i = 0; i < DIM / 2; i += 4)
        __stcs(carried(cut, i), float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
      return;
    }
    const Result result{job.d_q};
    store_sums<0>(result, values, work.row, work.head(), first_dim, 1, work.head() < job.heads);
    store_sums<1>(result, values, work.row, work.head() + 8, first_dim, 1, work.head() + 8 < job.heads);
  }
};

DEVICE void sum_queries(const Backward& job, Shared& shared, const Work& work, const PairTile* pairs, const Cut& cut) {
  Follower follower(job.latents, work);
  const auto request = [&](int tile) {
    if (tile >= work.tiles) return;
    const int stage = tile % STAGES;
    const Place place = follower.next();
    const PairTile& own = pairs[work.reversed ? work.tiles - 1 - tile : tile];
    Barrier& loaded = shared.loaded[stage];
    shared.released[stage].wait(1 - tile / STAGES % 2);
    if (threadIdx.x == 0) {
      loaded.arrive_expecting((1 + SCATTERS) * SLAB_BYTES);
      if (SCATTERS) copy_bulk_once(shared.pairs + stage, &own, sizeof(PairTile), loaded);
      else copy_bulk_once(shared.pairs[stage].slopes, own.slopes, SLAB_BYTES, loaded);
    }
    copy_latents(job.latents, shared.latents[stage], cut.slice, place);
    if (SCATTERS && threadIdx.x % 32 < 16) {
      const int column = pair_column(follower.first_token() + threadIdx.x % 32);
      const u32 token = shared.tokens[stage][column] = place.present() ? token_at(place) : 0;
      copy_async<4>(&shared.scales[stage][column], job.fixed.scales + token, place.present());
    }
    loaded.arrive_after_copies(), loaded.arrive_as_warp();
  };
#pragma unroll 1
  for (int tile = 0; tile < STAGES; tile++) request(tile);

  QuerySums<0, SLICE_LATENT_DIM> latent(cut);
  QuerySums<SLICE_LATENT_DIM, SLICE_ROPE_DIM> rope(cut);
  for (int tile = 0; tile < work.tiles; tile++) {
    const int stage = tile % STAGES;
    shared.loaded[stage].wait(tile / STAGES % 2);
    fence_async_proxy();
    const Descriptor slopes = describe(shared.pairs[stage].slopes);
    pin(latent.values), pin(rope.values);
    wgmma_fence();
    latent.add(slopes, shared.latents[stage]), rope.add(slopes, shared.latents[stage]);
    wgmma_commit();
    wgmma_wait<0>();
    pin(latent.values), pin(rope.values);
    shared.released[stage].arrive_as_warp();
    request(tile + STAGES);
  }
  latent.store(job, work, cut, cut.slice * SLICE_LATENT_DIM);
  rope.store(job, work, cut, LATENT_DIM + cut.slice * SLICE_ROPE_DIM);
}

template <int COUNT>
DEVICE void round_terms(int2* to, const float (&sums)[COUNT], int half, float factor) {
#pragma unroll
  for (int i = 2 * half; i < COUNT; i += 4)
    to[column_of(i) / 2] = {__float2int_rn(sums[i] * factor), __float2int_rn(sums[i + 1] * factor)};
}

// A warp has 16 tokens of each tile. The terms of 8 at a time go through shared memory, and a lane adds each token's.
// The LAST pass over a tile has the rope too.
template <bool LAST>
DEVICE void scatter_pass(Shared& shared, int stage, int* target, float scale) {
  constexpr int SLAB = LAST * PASS_DIM / 64;
  const Descriptor slopes = describe(shared.pairs[stage].slopes), q = describe(shared.q[SLAB], SLAB_BYTES);
  const Descriptor weights = describe(shared.pairs[stage].weights), d_mix = describe(shared.d_mix[SLAB], SLAB_BYTES);
  const Descriptor q_rope = describe(shared.q[LATENT_SLABS], SLAB_BYTES);
  float sums[PASS_DIM / 2], rope_sums[SLICE_ROPE_DIM / 2];
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < HEADS / 16; step++) {
    wgmma<TYPE, true, true>(sums, slopes + STEP_BYTES * step, q + STEP_BYTES * step, step);
    wgmma<TYPE, true, true>(sums, weights + STEP_BYTES * step, d_mix + STEP_BYTES * step);
    if (LAST) wgmma<TYPE, true, true>(rope_sums, slopes + STEP_BYTES * step, q_rope + STEP_BYTES * step, step);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
  if (LAST) pin(rope_sums), shared.released[stage].arrive_as_warp();

  const int lane = threadIdx.x % 32;
  Terms& terms = shared.terms[threadIdx.x / 32 - WARPS];
  int2* const own = reinterpret_cast<int2*>(terms.of(lane / 4)) + lane % 4;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const float factor = __shfl_sync(ALL_LANES, scale, 8 * half + lane / 4);
    wait_bulk_reads<0>();
    __syncwarp();
    round_terms(own, sums, half, factor);
    if (LAST) round_terms(own + PASS_DIM / 2, rope_sums, half, factor);
    fence_async_proxy();
    __syncwarp();
    if (lane / 8 == half && scale > 0)
      add_bulk(target + LAST * PASS_DIM, terms.of(lane % 8), 4 * (LAST ? Terms::DIM : PASS_DIM));
    __syncwarp();
    commit_bulk();
  }
}

DEVICE void scatter(const Backward& job, Shared& shared, const Work& work, int slice, int stage) {
  const int column = Follower::first_token() + threadIdx.x % 16;
  wait_copies<0>();
  fence_async_proxy();
  sync_named(HEADS_LOADED, STAGES * WARPGROUP);
  for (int tile = stage; tile < work.tiles; tile += STAGES) {
    shared.loaded[stage].wait(tile / STAGES % 2);
    int* const target = job.fixed.slice_of(shared.tokens[stage][column], slice);
    const float scale = shared.scales[stage][column];
    scatter_pass<false>(shared, stage, target, scale);
    scatter_pass<true>(shared, stage, target, scale);
  }
  wait_bulk_reads<0>();
}

DEVICE void run(const Backward& job, Work work, const PairTile* pairs, const Cut& cut, int role) {
  Shared& shared = shared_memory<Shared>();
  if (const int stage = threadIdx.x; stage < STAGES)
    shared.loaded[stage].init(WARPS * 33 + 1), shared.released[stage].init((1 + SCATTERS) * WARPS);
  fence_async_proxy();
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const auto copy_heads = [&] {
    const int first_dim = cut.slice * SLICE_LATENT_DIM, first_rope_dim = LATENT_DIM + cut.slice * SLICE_ROPE_DIM;
    if (!SCATTERS) return;
    if (role == 1) work.copy_heads<LATENT_SLABS>(job.q, job.heads, first_dim, shared.q);
    if (role == 1) work.copy_heads<1>(job.q, job.heads, first_rope_dim, shared.q + LATENT_SLABS, ROPE_PIECES);
    if (role == 2) work.copy_heads<LATENT_SLABS>(job.d_mix, job.heads, first_dim, shared.d_mix);
    commit_copies();
  };
  work.find_columns(job.latents, shared.scratch, copy_heads, cut.part);
  if (role == 0) {
    const Span& span = work.columns.own();
    grow_registers<216>();
    sum_queries(job, shared, work, pairs + (span.first - (SPARSE ? 0 : span.range.start)) / TILE, cut);
  } else {
    shrink_registers<144>();
    if (SCATTERS) scatter(job, shared, work, cut.slice, role - 1);
  }
}

}  // namespace second_half
