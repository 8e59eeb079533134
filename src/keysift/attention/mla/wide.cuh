// What mla_wide.cu and mla_persistent.cu do with a tile. One warpgroup holds 64 queries in registers, and turns the
// tile into weights. Two more each sum half of the dimensions. See docs/kernels/mla.md.
#pragma once
#include "attention/mla/gather.cuh"
#include "attention/mla/invariant.cuh"
#include "attention/mla/patches.cuh"
#include "device/afresh.cuh"
#include "device/fragments.cuh"
#include "device/ring.cuh"

constexpr int HEADS = WIDE, STAGES = 3;
constexpr int QUERY_STAGE = STAGES - 1;  // a block of one row passes the queries through it, before its first tile
constexpr int THREADS = 3 * WARPGROUP, SUMMING_WARPS = 8;
constexpr int SCORER_REGISTERS = 184, SUMMER_REGISTERS = 160;

// Of 16 dimensions. Registers have room for the queries of all but the first.
constexpr int LATENT_STEPS = LATENT_DIM / 16;

// The sums of a tile start only when all of the next tile's products are under way. They then fill the tensor cores
// during that tile's softmax, and do not delay it. With codes to widen, the summing warps have no time to wait.
constexpr bool HOLDS = !QUANTISED;

// The most that a thread's weights of one query and tile may add up to, before its peak is raised. float16 holds it.
constexpr float MOST_WEIGHT = 1 << 14;

enum Named { SCORERS = 1, TOTALS_READY };

// A block's tiles are numbered by `step`, and lie in stage `step % STAGES`.
template <int STAGES>
struct RingOf {
  Stage stages[STAGES];  // a tile's weights replace its rope slab
  u8 query_rope[ROPE ? SLAB_BYTES : 1024];
  u8 query_first_step[2][HEADS][16];
  float2 decays[STAGES][HEADS / 2];
  alignas(8) u8 present[STAGES][SUMMING_WARPS];
  Barrier loaded[STAGES], weighed[STAGES], released[STAGES];

  DEVICE void init(int stage) {
    loaded[stage].init(SUMMING_WARPS * (QUANTISED ? 1 : 33));
    weighed[stage].init(WARPGROUP / 32);
    released[stage].init(SUMMING_WARPS);
  }

  // A summing warp has started its copies. Codes are not loaded until they are widened.
  DEVICE void publish(int stage, u32 bits) {
    if (threadIdx.x % 32 == 0) present[stage][threadIdx.x / 32] = bits;
    if (!QUANTISED) loaded[stage].arrive_after_copies(), loaded[stage].arrive_as_warp();
  }
};
using Ring = RingOf<STAGES>;

template <int STAGES>
struct Scorer {
  RingOf<STAGES>& ring;
  // Where this lane points ldmatrix and stmatrix for the first 16 columns. Later steps flip the bits of 32 * step.
  const int matrix_row = swizzled(threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
  u32 queries[LATENT_DIM / 4];
  Weights<2> rounded;  // with INVARIANT, from `weigh` to `store_weights`
  u64 present;         // a bit for each token of the tile, from `multiply` to `hide_absent`
  RingStep<STAGES> step;
  u32 last_stage = 0;
  bool next_is_loaded = false;

  DEVICE explicit Scorer(RingOf<STAGES>& ring, u32 first_step = 0)
      : ring(ring), step(RingStep<STAGES>::at(first_step)) {}

  DEVICE void advance() { last_stage = step.stage, step = step.next(); }

  // The queries' latent parts pass through a stage. This ends with the warpgroup's barrier.
  DEVICE void take_queries(int stage, bool has_tail = MIXED) {
#pragma unroll
    for (int i = 0; i < LATENT_STEPS; i++) {
      // The pieces are shuffled here, since in the copy each would become a request of its own.
      const u32 low = true_piece(2 * i, has_tail), high = true_piece(2 * i + 1, has_tail);
      const int row = high - low == 1 ? matrix_row : matrix_row ^ threadIdx.x % 32 / 16 * 48;
      load_matrices(queries + 4 * i, ring.stages[stage][low / 8] + (row ^ low % 8 * 16));
    }
    store_matrices(ring.query_first_step[threadIdx.x % 32 / 16][matrix_row / TILE_ROW_BYTES], queries);
    fence_async_proxy();
    sync_named(SCORERS, WARPGROUP);
  }

  // The same for queries that the warpgroup is itself copying into the last stage.
  DEVICE void await_queries(bool has_tail = MIXED) {
    wait_copies<0>();
    sync_named(SCORERS, WARPGROUP);
    take_queries(STAGES - 1, has_tail);
  }

  // With `holds_last`, the sums of the tile before are still to be let go. If it CONTINUES, it adds to `dots`,
  // which have the rope's part.
  template <bool CONTINUES = false>
  DEVICE void multiply(float (&dots)[TILE / 2], bool holds_last) {
    const u32 stage = step.stage, last = last_stage;
    const bool holds = holds_last && threadIdx.x % 32 == 0;
    if (!next_is_loaded) {
      if (holds) ring.weighed[last].arrive();
      __syncwarp();
      ring.loaded[stage].wait(step.parity);
      fence_async_proxy();
    }
    const Descriptor keys = describe(ring.stages[stage]), query_rope = describe(ring.query_rope);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4 * ROPE && !CONTINUES; i++)
      wgmma<TYPE>(dots, query_rope + 32 * i, keys + (ROPE_SLAB * SLAB_BYTES + 32 * i), i);
    wgmma<TYPE>(dots, describe_halves(ring.query_first_step, HEADS), keys, ROPE || CONTINUES);
#pragma unroll
    for (int i = 1; i < LATENT_STEPS; i++) wgmma<TYPE>(dots, queries + 4 * i, keys + (i / 4 * SLAB_BYTES + i % 4 * 32));
    if (holds && next_is_loaded) ring.weighed[last].arrive();
    wgmma_commit();
    present = *reinterpret_cast<const u64*>(ring.present[stage]);
    wgmma_wait<0>();
    pin(dots);
  }

  DEVICE void hide_absent(float (&dots)[TILE / 2]) const {
    if (present == ~0ull) return;
    const u64 mine = present >> threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < TILE / 2; i++)
      if (!(mine >> column_of(i) & 1)) dots[i] = minus_infinity();
  }

  // With draft rows, it gives whether any thread of the warpgroup has cast a `vote`. `store_weights` must follow.
  DEVICE bool weigh(Softmax& softmax, float (&dots)[TILE / 2], float outer, bool vote = false) {
    hide_absent(dots);
    if constexpr (INVARIANT) rounded.weigh(dots, outer);
    store_decay(INVARIANT ? rounded.join(softmax) : softmax.weigh(dots, outer));
    // Past either barrier, all four warps have read the stage.
    if (RUN_ROWS > 1) return any_named(SCORERS, WARPGROUP, vote);
    if (ROPE) sync_named(SCORERS, WARPGROUP);
    return false;
  }

  DEVICE void store_decay(float2 decay) const {
    if (threadIdx.x % 4 == 0) ring.decays[step.stage][own_pair()] = decay;
  }

  // `weight(i)` is for the thread's dot product `i`.
  template <class Weight>
  DEVICE void store_weights(Weight weight) const {
#pragma unroll
    for (int quarter = 0; quarter < TILE / 16; quarter++) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float even = weight(8 * quarter + 2 * i);
        words[i] = pack_operand(even, weight(8 * quarter + 2 * i + 1));
      }
      u8* row = ring.stages[step.stage][ROPE_SLAB] + (matrix_row ^ quarter * 32);
      store_matrices(row, INVARIANT ? rounded.words + 4 * quarter : words);
    }
  }

  // In the place of `weigh` and `store_weights`, for whole rows. Peaks seldom move after a first tile, so they are
  // looked for only if the weights turn out too large.
  DEVICE void weigh_under_old_peaks(Softmax& softmax, float (&dots)[TILE / 2], float outer, bool is_first) const {
    hide_absent(dots);
    if (ROPE) sync_named(SCORERS, WARPGROUP);
    float totals[2];
    const auto write = [&] {
      store_weights([&](int i) {
        const float weight = fast_exp2(fmaf(dots[i], outer, -softmax.peak[row_of(i)]));
        totals[row_of(i)] = column_of(i) ? totals[row_of(i)] + weight : weight;
        return weight;
      });
      return __any_sync(ALL_LANES, fmaxf(totals[0], totals[1]) > MOST_WEIGHT);
    };
    float2 decay = {1, 1};
    if (is_first || write()) decay = softmax.raise_peaks(dots, outer), write();
    softmax.total[0] += totals[0], softmax.total[1] += totals[1];
    store_decay(decay);
  }

  // Its fence serves the next tile, if that has come.
  DEVICE void advance_and_fence() {
    advance();
    const bool has_come = ring.loaded[step.stage].has_passed(step.parity);
    fence_async_proxy();
    next_is_loaded = __all_sync(ALL_LANES, has_come);
  }

  DEVICE void hand_over(bool is_last) {
    advance_and_fence();
    if (!HOLDS || is_last) ring.weighed[last_stage].arrive_as_warp();
    else __syncwarp();
  }
};

DEVICE void start_sums(Sums& sums, Ring& ring, int step, int half) {
  const int stage = step % STAGES;
  ring.weighed[stage].wait(step / STAGES % 2);
  rescale(sums, ring.decays[stage][own_pair()]);
  const Descriptor weights = describe(ring.stages[stage][ROPE_SLAB]);
  const Descriptor values = describe(ring.stages[stage][4 * half], SLAB_BYTES);
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < TILE / 16; i++) wgmma<TYPE, true>(sums, weights + 32 * i, values + 16 * TILE_ROW_BYTES * i);
  wgmma_commit();
  __syncwarp();  // keeps the loads that follow from delaying the products
}

DEVICE void end_sums(Sums& sums, Ring& ring, int step) {
  wgmma_wait<0>();
  pin(sums);
  ring.released[step % STAGES].arrive_as_warp();
}
