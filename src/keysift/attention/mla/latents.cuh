// Gathers tiles of MLA latents into shared memory, for the MLA kernels. forms.py has these macros:
//   ROPE:       keys have 64 more dimensions than values.
//   QUANTISED:  a latent is 512 e4m3 codes and four float32 scales, unless it is also
//   MIXED:      448 codes, seven e8m0 scales, and 64 values of 16 bits that come from `rope`.
#pragma once
#include "attention/mla/sources.cuh"
#include "attention/softmax.cuh"

constexpr int LATENT_DIM = 512;

// A vector is cut into slabs of 64 values, each of which is one wgmma tile. The last holds any rope dimensions.
constexpr int ROPE_SLAB = 8, SLABS = 9;
constexpr int SLAB_BYTES = TILE * TILE_ROW_BYTES;
using Stage = u8[SLABS][SLAB_BYTES];

// A lane widens 16 codes into the same piece of two slabs, which shuffles a latent's pieces of 8 values. Queries are
// shuffled to match, and results put back in order.
constexpr int GROUPS = MIXED ? 3 : 4;  // of 128 codes. The last two slabs of a MIXED latent stay in order.
constexpr u32 SHUFFLED = QUANTISED ? 16 * GROUPS : 0;
DEVICE constexpr u32 held_piece(u32 piece) {
  return SHUFFLED == 64 || piece < SHUFFLED ? piece / 16 * 16 + piece % 2 * 8 + piece % 16 / 2 : piece;
}
DEVICE constexpr u32 true_piece(u32 held) {
  return SHUFFLED == 64 || held < SHUFFLED ? held / 16 * 16 + held % 8 * 2 + held / 8 % 2 : held;
}

// The part that one of WARPS warps plays in filling stages. Eight lanes copy each token, 128 bytes at a time.
template <int WARPS>
struct Gather {
  static constexpr int TOKENS = TILE / WARPS;  // of each tile, for this warp
  static constexpr int PASSES = TOKENS / 4;

  // A lane follows one token of each tile through two dependent loads, a tile apart, so that it waits for neither.
  Integers<(INDEX_BYTES | EXTRA_INDEX_BYTES) & 8>::Type position = -1;
  Integers<(LOCATOR_BYTES | EXTRA_LOCATOR_BYTES) & 8>::Type page = -1;
  int slot = 0;

  DEVICE static int first_token() { return threadIdx.x / 32 % WARPS * TOKENS; }

  // Of the lane's token, if that gets attention. It follows `load_page`, which follows `load_position`.
  DEVICE Place place(const Latents& latents, const Columns& columns, int tile) const {
    Place found;
    latents.with_source(columns, tile, [&](const auto& source, const Span&, int) {
      found = {page >= 0 && page < int(source.rows.store_size) ? int(page) : -1, slot};
    });
    return found;
  }

  DEVICE void load_page(const Latents& latents, const Columns& columns, int tile) {
    latents.with_source(columns, tile, [&](const auto& source, const Span& span, int) {
      const auto& rows = source.rows;
      const bool wanted = span.range.holds(position);
      page = -1;
      if (source.PAGE == 0) {
        if (const i64 token = span.offset + int(position); wanted && u64(token) < u64(rows.store_size)) page = token;
      } else {
        slot = u32(position) % source.DIVISOR;
        if (wanted) page = rows.table_row(span.range.sequence)[u32(position) / source.DIVISOR];
      }
    });
  }

  // With one source, the tiles may be `reversed`.
  DEVICE void load_position(const Latents& latents, u32 row, const Columns& columns, int tile, bool reversed = false) {
    latents.with_source(columns, tile, [&](const auto& source, const Span& span, int number) {
      const u32 first = (reversed ? span.tiles() - 1 - number : number) * TILE;
      const u32 column = first + first_token() + threadIdx.x % TOKENS;
      position = -1;
      if (column < span.count) position = source.position(row, span.first + column);
    });
  }

  // All three for every STEP-th tile of one row. Call it for each in order, from two steps before the first.
  template <int STEP = 1>
  DEVICE Place look_up(const Latents& latents, u32 row, const Columns& columns, int tile, bool reversed = false) {
    const Place found = place(latents, columns, tile);
    load_page(latents, columns, tile + STEP), load_position(latents, row, columns, tile + 2 * STEP, reversed);
    return found;
  }

  // A bit for each of this warp's tokens.
  DEVICE static u32 present(Place place) { return __ballot_sync(ALL_LANES, place.present()) & (1u << TOKENS) - 1; }

  // Where, in each slab, this lane's piece of the `pass`th four of the warp's tokens lies.
  DEVICE static u32 own_piece(int pass) {
    const u32 first = swizzled(first_token() + threadIdx.x % 32 / 8, threadIdx.x % 8);
    return (first ^ pass % 2 * swizzled(4, 0)) + pass / 2 * swizzled(8, 0);
  }

  // A token's row of the slab that a MIXED latent leaves free.
  DEVICE static u8* spare_row(Stage& stage, int pass) {
    return stage[ROPE_SLAB] + own_piece(pass) / TILE_ROW_BYTES * TILE_ROW_BYTES;
  }

  // The place of the token that this lane has a piece of in that pass.
  DEVICE static Place place_in(int pass, Place own) {
    const int lane = 4 * pass + threadIdx.x % 32 / 8;
    return {__shfl_sync(ALL_LANES, own.page, lane),
            PAGE_SIZE > 1 || EXTRA_PAGE_SIZE > 1 ? __shfl_sync(ALL_LANES, own.slot, lane) : 0};
  }

  // Starts the copies. A token that is not present becomes zeros, as its weight of 0 would not cancel a NaN.
  // Codes go to the odd slabs, and each lane's own copy of the scales to slab 0. A MIXED latent's last 64 codes and
  // its scales go side by side to its spare row, which takes fewer requests than a piece for each lane.
  DEVICE static void copy(const Latents& latents, const Columns& columns, int tile, Stage& stage, Place own) {
    const u32 within = threadIdx.x % 8 * 16;
    latents.with_source(columns, tile, [&](const auto& source, const Span&, int) {
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const Place place = place_in(pass, own);
        const auto to = [&](int slab) { return stage[slab] + own_piece(pass); };
        const u8* latent = source.at(source.k, place) + within;
#pragma unroll
        for (int i = 0; i < (QUANTISED ? GROUPS : ROPE_SLAB); i++)
          copy_async(to(QUANTISED ? 2 * i + 1 : i), latent + 128 * i, place.present());
        if constexpr (MIXED) {
          u8* rest = spare_row(stage, pass) + within;
          if (within < 64) copy_async(rest, latent + 128 * GROUPS, place.present());
          if (within == 64) copy_async<8>(rest, source.at(source.scale, place), place.present());
        } else if constexpr (QUANTISED) {
          copy_async(to(0), source.at(source.scale, place), place.present());
        }
        if (ROPE || MIXED) copy_async(to(ROPE_SLAB - MIXED), source.at(source.rope, place) + within, place.present());
      }
    });
  }

  DEVICE static uint4& piece(Stage& stage, int slab, int pass) {
    return *reinterpret_cast<uint4*>(stage[slab] + own_piece(pass));
  }

  // `codes(group)` gives this lane's 16 codes of each group, and then its last 8 of a MIXED latent.
  template <class Codes>
  DEVICE static void widen_into(Stage& stage, int pass, uint4 scale_bits, Codes codes) {
    const u32 scales[] = {scale_bits.x, scale_bits.y, scale_bits.z, scale_bits.w};
    const auto scale = [&](int group) {
      if constexpr (!MIXED) return __uint_as_float(scales[group]);
      const u32 shift = group % 2 * 16 + (group < GROUPS ? threadIdx.x % 8 / 4 * 8 : 0);
      return unpack_e8m0(scales[group / 2] >> shift & 0xff);
    };
    uint4 next = codes(0);
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      const uint4 x = next;
      if (group + 1 < GROUPS + MIXED) next = codes(group + 1);
      piece(stage, 2 * group, pass) = widen(x.x, x.y, scale(group));
      piece(stage, 2 * group + 1, pass) = widen(x.z, x.w, scale(group));
    }
    if constexpr (MIXED) piece(stage, 2 * GROUPS, pass) = widen(next.x, next.y, scale(GROUPS % 4));
  }

  // Once a thread's copies have landed, it widens its own codes in place.
  DEVICE static void dequantise(Stage& stage) {
    if (MIXED) __syncwarp();  // other lanes have filled the spare rows
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const auto rest = [&](u32 at) {
        const uint2 bytes = reinterpret_cast<const uint2*>(spare_row(stage, pass))[at];
        return uint4{bytes.x, bytes.y, 0, 0};
      };
      widen_into(stage, pass, MIXED ? rest(8) : piece(stage, 0, pass),
                 [&](int group) { return group < GROUPS ? piece(stage, 2 * group + 1, pass) : rest(threadIdx.x % 8); });
    }
  }

  // In place of copy and dequantise, for warps with registers to spare: one pass, on its way from memory.
  struct Held {
    uint4 codes[4], scales, rope;

    template <int BYTES = 16>
    DEVICE static uint4 read(const u8* from) {
      if constexpr (BYTES == 16) return __ldg(reinterpret_cast<const uint4*>(from));
      const uint2 half = __ldg(reinterpret_cast<const uint2*>(from));
      return {half.x, half.y, 0, 0};
    }

    template <class Source>
    DEVICE void load(const Source& source, int pass, Place own) {
      const Place place = place_in(pass, own);
      const u32 within = threadIdx.x % 8 * 16;
      *this = {};
      if (!place.present()) return;
      scales = read<MIXED ? 8 : 16>(source.at(source.scale, place));
      const u8* latent = source.at(source.k, place) + within;
#pragma unroll
      for (int i = 0; i < GROUPS; i++) codes[i] = read(latent + 128 * i);
      if (MIXED) codes[3] = read<8>(latent + 128 * GROUPS - within / 2);
      if (ROPE || MIXED) rope = read(source.at(source.rope, place) + within);
    }

    DEVICE void store(Stage& stage, int pass) const {
      widen_into(stage, pass, scales, [&](int group) { return codes[group]; });
      if (ROPE || MIXED) piece(stage, ROPE_SLAB - MIXED, pass) = rope;
    }
  };

  // Each value is rounded once.
  DEVICE static uint4 widen(u32 low_codes, u32 high_codes, float scale) {
    const auto scaled = [=](u32 pair) {
      const float2 x = unpack_f16(pair);
      // bfloat16 holds both a code and a power of two, so their product is as exact for an instruction less.
      if (MIXED && TYPE == Operand::bf16) return multiply_bf16(pack_bf16(x.x, x.y), pack_bf16(scale, scale));
      return pack_operand(x.x * scale, x.y * scale);
    };
    const uint2 low = e4m3_to_f16(low_codes), high = e4m3_to_f16(high_codes);
    return {scaled(low.x), scaled(low.y), scaled(high.x), scaled(high.y)};
  }
};

// A run's queries are the heads of its first row, and then those of the next.
struct Query {
  u32 row_in_run, head;

  DEVICE Query(u32 number, u32 heads)
      : row_in_run(RUN_ROWS > 1 ? number / heads : 0), head(number - row_in_run * heads) {}
};

// A warpgroup asks L2 for the first COUNT slabs of the vectors of 64 heads.
template <int COUNT>
DEVICE void prefetch_heads(const Floats& x, u32 row, u32 first_head, u32 heads) {
  const u16* own = static_cast<u16*>(x.data) + x.offset(row, min(first_head + threadIdx.x % WARPGROUP / 2, heads - 1));
#pragma unroll
  for (int slab = 0; slab < COUNT; slab += 2) prefetch_line(own + 64 * min(slab + int(threadIdx.x % 2), COUNT - 1));
}

// A warpgroup starts copying COUNT queries of the run at `row`, with zeros for those past its `queries`.
template <int COUNT, bool SHUFFLES = true>
DEVICE void copy_queries(const Floats& q, i64 row, int first, int queries, int heads, u8* latent_slabs, u8* rope_slab) {
  const u32 piece = threadIdx.x % 8;
#pragma unroll
  for (int pass = 0; pass < COUNT; pass += WARPGROUP / 8) {
    const int local = pass + threadIdx.x % WARPGROUP / 8;
    if (local >= COUNT) break;
    const bool present = first + local < queries;
    const Query query(present ? first + local : 0, heads);
    const u16* from = static_cast<u16*>(q.data) + q.offset(row + query.row_in_run, query.head) + 8 * piece;
#pragma unroll
    for (int i = 0; i < ROPE_SLAB; i++) {
      const u32 held = SHUFFLES ? held_piece(8 * i + piece) : 8 * i + piece;
      copy_async(latent_slabs + held / 8 * COUNT * TILE_ROW_BYTES + swizzled(local, held % 8), from + 64 * i, present);
    }
    if (ROPE) copy_async(rope_slab + swizzled(local, piece), from + LATENT_DIM, present);
  }
}
