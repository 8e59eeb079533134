// The first half of MLA's backward: the probabilities, their logits' gradients, and bounds on the latents' gradient.
// The scorer holds the queries in registers, and the mixer the gradient of their mix of values.
#pragma once
#include "training/mla/held.cuh"
#include "training/mla/pairs.cuh"

namespace first_half {

enum Role { GATHERER, SCORER, MIXER };
constexpr int ALL_BOUNDED = 3;  // a named barrier, after those of the roles

// Once the gatherer has room for a tile, the mixer has finished the one this many before it.
constexpr int LAG = STAGES + 1;

struct Shared : Stages {
  uint4 weights[4][WARPGROUP];       // from each thread of the scorer to its twin in the mixer
  u32 bounds[LAG][WARPS][TILE / 2];  // pairs of bfloat16
  float2 query_sizes[HEADS / 2];
  Barrier weighed[WARPS], taken[WARPS];
  int scratch[THREADS / 32];
};
static_assert(sizeof(Shared) <= 227 << 10);

// A thread has four parts of a tile, each with 8 tokens of its head `part % 2`. This is the first of a word's two.
DEVICE constexpr int accumulator(int part, int word) { return part / 2 * 16 + 4 * word + part % 2 * 2; }

DEVICE void store_part(u8* slab, int part, uint4 words) {
  const int row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 + part % 2 * 8;
  __stcs(reinterpret_cast<uint4*>(slab + swizzled(row, part / 2 * 4 + threadIdx.x % 4)), words);
}

DEVICE void score(const Backward& job, Shared& shared, const Work& work, PairTile* pairs) {
  const int thread = threadIdx.x % WARPGROUP;
  const float2 lse = work.load_numbers(job.lse, job.heads, -minus_infinity());
  const Held<SLABS> queries(shared, SCORER);
  if (const float2 sizes = queries.sizes(); thread % 4 == 0) shared.query_sizes[thread / 4] = sizes;
  const float factor = float(job.scale) * LOG2_E, offsets[] = {-LOG2_E * lse.x, -LOG2_E * lse.y};
  for (int tile = 0; tile < work.tiles; tile++) {
    float dots[TILE / 2];
    queries.multiply(dots, shared, tile);
    const u64 present = *reinterpret_cast<const u64*>(shared.present[tile % STAGES]);
    shared.released[tile % STAGES].arrive_as_warp();
#pragma unroll
    for (int i = 0; i < TILE / 2; i++) dots[i] = fast_exp2(fmaf(dots[i], factor, offsets[row_of(i)]));
    if (present != ~0ull) {
#pragma unroll
      for (int i = 0; i < TILE / 2; i++)
        if (!(present >> thread % 4 * 2 >> column_of(i) & 1)) dots[i] = 0;
    }
    uint4 parts[4];
    shared.taken[thread / 32].wait(1 - tile % 2);
#pragma unroll
    for (int part = 0; part < 4; part++) {
      const auto word = [&](int i) { return pack_operand(dots[accumulator(part, i)], dots[accumulator(part, i) + 1]); };
      shared.weights[part][thread] = parts[part] = {word(0), word(1), word(2), word(3)};
    }
    shared.weighed[thread / 32].arrive_as_warp();
#pragma unroll
    for (int part = 0; SCATTERS && part < 4; part++) store_part(pairs[tile].weights, part, parts[part]);
  }
}

DEVICE void mix(const Backward& job, Shared& shared, const Work& work, PairTile* pairs) {
  const int thread = threadIdx.x % WARPGROUP;
  const float2 lse = work.load_numbers(job.lse, job.heads, 0), delta = work.load_numbers(job.delta, job.heads, 0);
  const bool is_empty[] = {lse.x == minus_infinity(), lse.y == minus_infinity()};  // and then it may hold anything
  Held<ROPE_SLAB> d_mix(shared, MIXER);
#pragma unroll
  for (int i = 0; i < 16 * ROPE_SLAB; i++) d_mix.words[i] = is_empty[i % 2] ? 0 : d_mix.words[i];
  pin(d_mix.words);
  const float2 mix_sizes = d_mix.sizes();
  const float scale = job.scale, offsets[] = {is_empty[0] ? 0 : -scale * delta.x, is_empty[1] ? 0 : -scale * delta.y};
  for (int tile = 0; tile < work.tiles; tile++) {
    float dots[TILE / 2], bounds[TILE / 4] = {};
    d_mix.multiply(dots, shared, tile);
    shared.released[tile % STAGES].arrive_as_warp();
    shared.weighed[thread / 32].wait(tile % 2);
    const float2 query_sizes = shared.query_sizes[thread / 4];
    uint4 parts[4];
#pragma unroll
    for (int part = 0; part < 4; part++) parts[part] = shared.weights[part][thread];
    shared.taken[thread / 32].arrive_as_warp();
#pragma unroll
    for (int part = 0; part < 4; part++) {
      const float query_size = part % 2 ? query_sizes.y : query_sizes.x;
      const float mix_size = part % 2 ? mix_sizes.y : mix_sizes.x;
      const auto slope = [&](int i, float weight) {
        const float found = weight * fmaf(dots[i], scale, offsets[part % 2]);
        float& bound = bounds[i / 4 * 2 + i % 2];
        bound = fmaf(fabsf(found), query_size, fmaf(weight, mix_size, bound));
        return found;
      };
      const auto word = [&](int i, u32 pair) {
        const float2 weights = unpack_operand(pair);
        return pack_operand(slope(accumulator(part, i), weights.x), slope(accumulator(part, i) + 1, weights.y));
      };
      const uint4 x = parts[part];
      store_part(pairs[tile].slopes, part, {word(0, x.x), word(1, x.y), word(2, x.z), word(3, x.w)});
    }
    if (!SCATTERS) continue;
    const float2 sums = sum_over_heads(bounds);
    shared.bounds[tile % LAG][thread / 32][thread % 32] = pack_bf16(sums.x, sums.y);
  }
  if (SCATTERS) arrive_named(ALL_BOUNDED, 2 * WARPGROUP);
}

DEVICE void prefetch_for(const Backward& job, const Work& next) {
  if (next.row >= job.latents.rows.count) return;
  job.latents.prefetch_lookups(next.row);
  prefetch_heads<SLABS>(job.q, next.row, next.first_head, job.heads);
  prefetch_heads<ROPE_SLAB>(job.d_mix, next.row, next.first_head, job.heads);
}

// It also adds up the mixer's bounds, and hands them to their tokens. `next` is for a block that is about to start.
DEVICE void gather(const Backward& job, Shared& shared, const Work& work, const Work& next) {
  Follower follower(job.latents, work);
  const int own = follower.first_token() + threadIdx.x % 16;
  int tokens[LAG] = {-1, -1, -1, -1};
  for (int tile = 0; tile < work.tiles + SCATTERS * LAG; tile++) {
    const Place place = follower.next();
    if (tile < work.tiles) shared.wait_for_room(tile);
    if (tile == work.tiles - 1) prefetch_for(job, next);
    if (tile == work.tiles) sync_named(ALL_BOUNDED, 2 * WARPGROUP);
    float bound = 0;
#pragma unroll
    for (const auto& of_warp : shared.bounds[tile % LAG]) bound += unpack_bf16(of_warp[own / 2] >> own % 2 * 16).x;
    if (tile < work.tiles) shared.fill(job.latents, work, tile, place);
    if (SCATTERS && threadIdx.x % 32 < 16 && tokens[0] >= 0) job.fixed.add_bound(tokens[0], bound);
#pragma unroll
    for (int i = 1; i < LAG; i++) tokens[i - 1] = tokens[i];
    tokens[LAG - 1] = place.present() ? token_at(place) : -1;
  }
}

DEVICE void run(const Backward& job, Work work, const Work& next, PairTile* pairs, int role) {
  Shared& shared = shared_memory<Shared>();
  shared.init(2);
  if (threadIdx.x < WARPS) shared.weighed[threadIdx.x].init(1), shared.taken[threadIdx.x].init(1);
  wait_for_earlier_kernel();
  let_next_kernel_start();
  work.find_columns(job.latents, shared.scratch, [&] {
    if (role == SCORER) work.copy_heads<SLABS>(job.q, job.heads, 0, shared.stages[SCORER]);
    if (role == MIXER) work.copy_heads<ROPE_SLAB>(job.d_mix, job.heads, 0, shared.stages[MIXER]);
    commit_copies();
  });
  if (role == GATHERER) {
    shrink_registers<56>();
    gather(job, shared, work, next);
  } else {
    grow_registers<224>();
    role == SCORER ? score(job, shared, work, pairs) : mix(job, shared, work, pairs);
  }
}

}  // namespace first_half
