// Products of tiles of latents with heads that stay in registers. Warpgroup 0 gathers, and 1 and 2 may hold heads.
#pragma once
#include "device/fragments.cuh"
#include "training/mla/work.cuh"

constexpr int STAGES = 3;

// Before their first tiles, stages 1 and 2 bring those warpgroups their heads.
struct Stages {
  Stage stages[STAGES];
  alignas(8) u16 present[STAGES][WARPS];
  Barrier loaded[STAGES], released[STAGES];

  DEVICE void init(int holders) {
    if (threadIdx.x < STAGES) loaded[threadIdx.x].init(WARPS * 33), released[threadIdx.x].init(holders * WARPS);
  }
  DEVICE void wait_for_room(int tile) {
    if (tile) released[tile % STAGES].wait((tile - 1) / STAGES % 2);
  }
  DEVICE void fill(const Latents& latents, const Work& work, int tile, Place place) {
    const int stage = tile % STAGES;
    Follower::aim(latents, work.columns, tile, place).start(stages[stage]);
    const u32 bits = Follower::present(place);
    if (threadIdx.x % 32 == 0) present[stage][threadIdx.x / 32] = bits;
    loaded[stage].arrive_after_copies(), loaded[stage].arrive_as_warp();
  }
};

// The vectors of a warpgroup's heads, as wgmma's left operand.
template <int COUNT>
struct Held {
  u32 words[16 * COUNT];

  DEVICE Held(Stages& shared, int role) {
    const int matrix_row = swizzled(threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
    wait_copies<0>();
    sync_named(role, WARPGROUP);
#pragma unroll
    for (int step = 0; step < 4 * COUNT; step++)
      load_matrices(words + 4 * step, shared.stages[role][step / 4] + (matrix_row ^ step % 4 * 32));
    shared.released[1].arrive_as_warp(), shared.released[2].arrive_as_warp();
  }

  // The largest magnitude in each of this thread's two vectors. Compared as integers, NaN is the largest of all.
  DEVICE float2 sizes() const {
    u32 most[2] = {};
#pragma unroll
    for (int i = 0; i < 16 * COUNT; i++) most[i % 2] = max(most[i % 2], max(words[i] << 1, words[i] << 17));
#pragma unroll
    for (int i = 0; i < 4; i++) most[i % 2] = max(most[i % 2], __shfl_xor_sync(ALL_LANES, most[i % 2], 1 + i / 2));
    return unpack_operand(most[0] >> 17 | most[1] >> 17 << 16);
  }

  DEVICE void multiply(float (&dots)[TILE / 2], Stages& shared, int tile) const {
    shared.loaded[tile % STAGES].wait(tile / STAGES % 2);
    fence_async_proxy();
    const Descriptor latents = describe(shared.stages[tile % STAGES]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * COUNT; step++)
      wgmma<TYPE>(dots, words + 4 * step, latents + (step / 4 * SLAB_BYTES + step % 4 * 32), step);
    wgmma_commit();
    wgmma_wait<0>();
    pin(dots);
  }
};

// From a thread's 16 columns to the warp's sums of columns 2 * lane and 2 * lane + 1.
DEVICE float2 sum_over_heads(float (&columns)[TILE / 4]) {
#pragma unroll
  for (int kept = TILE / 8; kept >= 2; kept /= 2) {
    const bool upper = threadIdx.x & 2 * kept;
#pragma unroll
    for (int i = 0; i < TILE / 8; i++) {
      if (i >= kept) continue;
      const float mine = upper ? columns[i + kept] : columns[i], theirs = upper ? columns[i] : columns[i + kept];
      columns[i] = mine + __shfl_xor_sync(ALL_LANES, theirs, 2 * kept);
    }
  }
  return {columns[0], columns[1]};
}
