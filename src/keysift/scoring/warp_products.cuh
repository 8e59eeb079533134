// The scores that a warpgroup makes of a tile's queries and the ring's keys, on a GPU with no wgmma.
//
// A warp holds 16 keys of each half of a stage in registers, and the queries pass by, eight at a time. With WIDENS, for
// tensor cores that take no e4m3, keys become float16 numbers that are 256 times too small.
#pragma once
#include "device/fragments.cuh"
#include "device/lanes.cuh"
#include "scoring/queries.cuh"

static_assert(BOX == 0 && !FOLDS && STAGES % TEAMS == 0 && !(WIDENS && PANELS > 1));

struct Products {
  static constexpr int STEPS = KEY_BYTES / 32 * (1 + WIDENS);
  static constexpr Operand TYPE = WIDENS ? Operand::f16 : OPERAND;

  const Ring& ring;
  const QueryTile& tile;
  u32 keys[2][STEPS][4];

  DEVICE Products(const Ring& ring, const QueryTile& tile) : ring(ring), tile(tile) {}

  DEVICE void take_weights(const QueryTile&) {}  // there are no registers left for them

  DEVICE void take_keys(u32 slot, int half) {
    const int key = 64 * half + warp_id() % 4 * 16 + lane_id() % 16;
#pragma unroll
    for (int step = 0; step < KEY_BYTES / 32; step++) {
      u32 words[4];
      const u8* row = &ring.keys[slot][step / 4][swizzled(key, step % 4 * 2 + lane_id() / 16)];
      load_matrices(WIDENS ? words : keys[half][step], row);
#pragma unroll
      for (int i = 0; WIDENS && i < 4; i++) {
        const uint2 pairs = e4m3_to_small_f16(words[i]);
        u32(&operand)[4] = keys[half][2 * step + i / 2];
        operand[i % 2] = pairs.x, operand[2 + i % 2] = pairs.y;
      }
    }
  }

  // The products of both halves' keys with some eights of queries. Four sums keep the tensor cores from waiting.
  static constexpr int EIGHTS = N > 8 ? 2 : 1;
  DEVICE void multiply(float (&dots)[EIGHTS][2][4], int first_query) const {
    const int matrix = lane_id() / 8;
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      const int panel = WIDENS ? matrix % 2 : step / 4, piece = WIDENS ? step + matrix / 2 : step % 4 * 2 + matrix;
      u32 words[EIGHTS][4];
#pragma unroll
      for (int at = 0; at < EIGHTS; at++)
        load_matrices(words[at], tile.q[panel] + swizzled(lane_id() % 8, piece), swizzled(first_query + 8 * at, 0));
#pragma unroll
      for (int i = 0; i < 4 * EIGHTS; i++) {
        const int half = i % 2, at = i / 2 % EIGHTS, next = i / 2 / EIGHTS;
        mma<TYPE>(dots[at][half], keys[half][step + next], words[at][2 * next], words[at][2 * next + 1]);
      }
    }
  }

  DEVICE void add_heads(Sums (&sums)[2]) const {
    constexpr int AT_ONCE = 2 * EIGHTS, SPAN = QUARTER > AT_ONCE ? QUARTER : AT_ONCE;  // of a thread's heads
    struct alignas(4 * AT_ONCE) Weights {
      float held[AT_ONCE];
    };
    float quarters[2][2][QUARTERS_PER_THREAD];  // for each half and key, of one row at a time
#pragma unroll
    for (int first = 0; first < N / 4; first += SPAN) {
      float running[SPAN / QUARTER][4];
#pragma unroll
      for (auto& four : running) four[0] = four[1] = four[2] = four[3] = -0.f;  // which adds to anything exactly
      // Unrolled, ptxas would run two sums at a time, and wait for each load.
#pragma unroll 1
      for (int next = first; next < first + SPAN; next += AT_ONCE) {
        const Weights weights = *reinterpret_cast<const Weights*>(tile.weights + lane_id() % 4 * (N / 4) + next);
        float dots[EIGHTS][2][4] = {};
        multiply(dots, 4 * next);
#pragma unroll
        for (int i = 0; i < 4 * AT_ONCE; i++) {
          const int at = i / 4, half = i / 2 % 2, key = i % 2;
          add_head(running[at / QUARTER][i % 4], dots[at / 2][half][2 * key + at % 2], weights.held[at]);
        }
      }
#pragma unroll
      for (int i = 0; i < SPAN / QUARTER * 4; i++) {
        const int half = i / 2 % 2, key = i % 2, held = first + i / 4 * QUARTER, part = held % HEADS / QUARTER;
        quarters[half][key][part] = running[i / 4][i % 4];
        if (part + 1 == QUARTERS_PER_THREAD) sums[half][held / HEADS][key] = add_quarters(quarters[half][key]);
      }
    }
  }
};

// Stages count on from pass to pass, and this one's first is `first_stage`. The teams take turns.
template <bool, class Writer>
DEVICE void score_pass(Ring& ring, Products& products, Writer writer, Pass pass, u32 first_stage, int team) {
  for (u32 stage = first_stage + (team - first_stage) % TEAMS; stage < first_stage + pass.stages(); stage += TEAMS) {
    const u32 slot = stage % STAGES;
    ring.ready[slot].wait(stage / STAGES % 2);
    products.take_keys(slot, 0), products.take_keys(slot, 1);
    // With all of the stage in registers, its slot is filled again during the products.
    const bool plain = ring.plain[slot];
    float scales[2][8 * KEYS_PER_THREAD];
    int entries[2][8 * KEYS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < 2 * KEYS_PER_THREAD; i++) {
      const int half = i % 2, at = i / 2 * 8, key = 64 * half + own_key() + at;
      scales[half][at] = ring.scales[slot][key], entries[half][at] = ring.entries[slot][key];
    }
    ring.empty[slot].arrive_as_warp();
    Sums sums[2];
    products.add_heads(sums);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Scores scores;
      finish(scores, sums[half], scales[half]);
      writer.write(scores, pass.column(stage - first_stage) + 64 * half + own_key(), plain, entries[half], half);
    }
  }
  writer.flush(0), writer.flush(1);
}
