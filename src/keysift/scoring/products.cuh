// The scores that a warpgroup makes of a tile's queries and the ring's keys, 64 at a time, with wgmma.
#pragma once
#include "device/afresh.cuh"
#include "device/wgmma.cuh"
#include "scoring/queries.cuh"

struct Products {
  Descriptor ring, q;
  float dots[1 + DOUBLES][WIDTH / 2];
  float weights[WIDTH / 4];

  DEVICE Products(const Ring& ring, const QueryTile& tile) : ring(describe(ring.keys)), q(describe(tile.q)) {}

  DEVICE void take_weights(const QueryTile& tile) {
    if constexpr (BALANCED && SETS > 1) q = describe(afresh(tile).q);
#pragma unroll
    for (int i = 0; i < N / 4; i++)
      weights[i] = WEIGHTS == NO_WEIGHTS ? 1.f : tile.weights[threadIdx.x % 4 * (N / 4) + i];
#pragma unroll
    for (int i = N / 4; i < WIDTH / 4; i++) weights[i] = tile.weights[N + threadIdx.x % 4 * 2 + i % 2];
  }

  DEVICE void start(u32 slot, int first_key, int to = 0) {
    const Descriptor keys = ring + (slot * STAGE_KEYS * KEY_BYTES + first_key * TILE_ROW_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEY_BYTES / 32; step++) {
      const int rows_before = step / 4 * TILE_ROW_BYTES, within = step % 4 * 32;
      wgmma<OPERAND>(dots[to], keys + (rows_before * STAGE_KEYS + within), q + (rows_before * N + within), step > 0);
    }
    wgmma_commit();
  }

  DEVICE void add_heads(Sums& sums, int from = 0) {
    from < DOUBLES ? wgmma_wait<1>() : wgmma_wait<0>();
    pin(dots[from]);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) sums[i][0] = sum(dots[from], i, 0), sums[i][1] = sum(dots[from], i, 1);
  }

  DEVICE float sum(const float (&dots)[WIDTH / 2], int index, int key) const {
    float quarters[QUARTERS_PER_THREAD];
#pragma unroll
    for (int head = 0; head < QUARTER; head++) {
#pragma unroll
      for (int part = 0; part < QUARTERS_PER_THREAD; part++) {
        const int held = index * HEADS + part * QUARTER + head;
        add_head(quarters[part], dots[held / 2 * 4 + key * 2 + held % 2], weights[held], head == 0);
      }
    }
#pragma unroll
    for (int i = N / 4; i < WIDTH / 4; i++)
      quarters[i % 2] = fmaf(dots[N / 2 + key * 2 + i % 2], weights[i], quarters[i % 2]);
    return add_quarters(quarters);
  }
};

constexpr int STAGE_STEP = TEAMS / STAGE_TEAMS, HALVES = 2 / STAGE_TEAMS;

// Stages count on from pass to pass, and this one's first is `first_stage`. IN_TURNS, the sets act as teams.
template <bool IN_TURNS, class Writer>
DEVICE void score_pass(Ring& ring, Products& products, Writer writer, Pass pass, u32 first_stage, int team) {
  // With several sets the tensor cores are the limit. A half's scores are then finished and written while the next
  // half's products run, so that only the sums over heads lie between one product and the next.
  constexpr bool OVERLAPS = SETS > 1 && !IN_TURNS;
  const u32 begin = first_stage + (team / STAGE_TEAMS - first_stage) % STAGE_STEP, stop = first_stage + pass.stages();
  const auto first_key = [=](int half) { return 64 * (half + team % STAGE_TEAMS); };
  Sums sums;
  const auto write = [&](u32 stage, int half, int parity = 0) {
    const int slot = stage % STAGES, key = first_key(half) + own_key();
    const int column = pass.column(stage - first_stage) + key;
    const bool plain = ring.plain[slot];
    Scores scores;
    finish(scores, sums, &ring.scales[slot][key]);
    writer.write(scores, column, plain, &ring.entries[slot][key], half + parity);
    if (half == HALVES - 1) ring.empty[slot].arrive_as_warp();
  };

  const auto wait = [&](u32 stage) { ring.ready[stage % STAGES].wait(stage / STAGES % 2); };
  const auto score_stage = [&](u32 stage, int parity) {
    if (!OVERLAPS) wait(stage);
    if constexpr (BOX == 0) fence_async_proxy();
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      if (!DOUBLES || half == 0) products.start(stage % STAGES, first_key(half));
      if (DOUBLES && half == 0) products.start(stage % STAGES, first_key(1), 1);
      if (OVERLAPS && half && stage + 1 < stop) wait(stage + 1);
      if (OVERLAPS && (half || stage > begin)) write(stage - 1 + half, 1 - half);
      products.add_heads(sums, DOUBLES * half);
      if (!OVERLAPS) write(stage, half, parity);
    }
  };
  if (OVERLAPS && begin < stop) wait(begin);
  for (u32 stage = begin; stage < stop; stage += STAGE_STEP) {
    if (IN_TURNS && stage % SETS != team) ring.skip(stage);
    else score_stage(stage, 0);
    // A list's writer needs two halves in hand to hide its atomics. A team gets them from two stages.
    if constexpr (LIST_CAPACITY && HALVES == 1) {
      if ((stage += STAGE_STEP) >= stop) break;
      score_stage(stage, 1);
    }
  }
  if (OVERLAPS && begin < stop) write(stop - 1, 1);
  writer.flush(0), writer.flush(1);
}
