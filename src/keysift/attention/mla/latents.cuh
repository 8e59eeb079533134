// How the MLA kernels lay latents and queries out in shared memory. forms.py has these macros:
//   LATENT_DIM: 512 or, for mla_narrow.cu in 16 bits, 128 or 256. For mla_chain.cu, a block's half of 512.
//   ROPE_DIM:   the 0, 32 or 64 dimensions that keys have beyond values. Only mla_narrow.cu takes 32.
//   QUANTISED:  a latent is 512 e4m3 codes and four float32 scales, unless it is also
//   MIXED:      448 codes, seven e8m0 scales, and 64 values of 16 bits that come from `rope`.
#pragma once
#include "attention/mla/sources.cuh"
#include "attention/softmax.cuh"

constexpr bool ROPE = ROPE_DIM > 0;
constexpr int WIDE = 64;  // the queries of a block in which they are wgmma's rows, as in plan.py

// A vector is cut into slabs of 64 values, each of which is one wgmma tile. The last holds any rope dimensions.
constexpr int ROPE_SLAB = LATENT_DIM / 64, SLABS = ROPE_SLAB + 1;
constexpr int SLAB_BYTES = TILE * TILE_ROW_BYTES;
using Stage = u8[SLABS][SLAB_BYTES];

// A lane widens 16 codes into the same piece of two slabs, which shuffles a latent's pieces of 8 values. Queries are
// shuffled to match, and results put back in order. The last two slabs of a MIXED latent, its *tail*, stay in order.
// `has_tail` is false for the first half of one.
constexpr int GROUPS = LATENT_DIM / 128 - MIXED;  // of 128 codes
DEVICE constexpr bool is_shuffled(u32 piece, bool has_tail) { return QUANTISED && (!has_tail || piece < 16 * GROUPS); }
DEVICE constexpr u32 held_piece(u32 piece) {
  return is_shuffled(piece, MIXED) ? piece / 16 * 16 + piece % 2 * 8 + piece % 16 / 2 : piece;
}
DEVICE constexpr u32 true_piece(u32 held, bool has_tail = MIXED) {
  return is_shuffled(held, has_tail) ? held / 16 * 16 + held % 8 * 2 + held / 8 % 2 : held;
}

// Whether this lane, as one of eight, has a piece of a vector's last 16-bit values.
DEVICE bool has_rope_piece() { return MIXED || threadIdx.x % 8 < ROPE_DIM / 8; }

// A run's queries are the heads of its first row, and then those of the next. They are few enough to divide as floats.
struct Query {
  u32 row_in_run, head;

  DEVICE Query(u32 number, u32 heads)
      : row_in_run(RUN_ROWS > 1 ? __fdividef(number + .5f, heads) : 0), head(number - row_in_run * heads) {}
};

// A warpgroup asks L2 for the first COUNT slabs of the vectors of 64 heads.
template <int COUNT>
DEVICE void prefetch_heads(const Floats& x, u32 row, u32 first_head, u32 heads) {
  const u16* own = static_cast<u16*>(x.data) + x.offset(row, min(first_head + threadIdx.x % WARPGROUP / 2, heads - 1));
#pragma unroll
  for (int slab = 0; slab < COUNT; slab += 2) prefetch_line(own + 64 * min(slab + int(threadIdx.x % 2), COUNT - 1));
}

// A warpgroup starts copying COUNT queries of the run at `row`, with zeros for those past its `queries`. If it
// SPREADS them, they take the first 8 of every 16 places.
template <int COUNT, bool SHUFFLES = true, int FIRST_OF_ROPE = LATENT_DIM, bool SPREADS = false>
DEVICE void copy_queries(const Floats& q, i64 row, int first, int queries, int heads, u8* latent_slabs, u8* rope_slab) {
  const u32 piece = threadIdx.x % 8;
#pragma unroll
  for (int pass = 0; pass < COUNT; pass += WARPGROUP / 8) {
    const int local = pass + threadIdx.x % WARPGROUP / 8;
    if (local >= COUNT) break;
    const int number = first + (SPREADS ? local - pass / 2 : local);
    const bool present = number < queries && !(SPREADS && local & 8);
    const Query query(present ? number : 0, heads);
    const u16* from = static_cast<u16*>(q.data) + q.offset(row + query.row_in_run, query.head) + 8 * piece;
#pragma unroll
    for (int i = 0; i < ROPE_SLAB; i++) {
      const u32 held = SHUFFLES ? held_piece(8 * i + piece) : 8 * i + piece;
      copy_async(latent_slabs + held / 8 * COUNT * TILE_ROW_BYTES + swizzled(local, held % 8), from + 64 * i, present);
    }
    if (ROPE && has_rope_piece()) copy_async(rope_slab + swizzled(local, piece), from + FIRST_OF_ROPE, present);
  }
}
