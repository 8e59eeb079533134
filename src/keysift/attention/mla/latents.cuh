// Gathers tiles of MLA latents into shared memory, for mla_wide.cu and mla_narrow.cu. tuned.py packs these structs.
// With the macro QUANTISED, a latent is 512 e4m3 codes and four float32 scales.
#pragma once
#include "attention/segments.cuh"
#include "attention/softmax.cuh"

constexpr int TILE = 64;  // tokens
constexpr int LATENT_DIM = 512;

// A vector is cut into slabs of 64 values, each of which is one wgmma tile. The last holds the rope dimensions.
constexpr int ROPE_SLAB = 8, SLABS = 9;
constexpr int SLAB_BYTES = TILE * TILE_ROW_BYTES;
using Stage = u8[SLABS][SLAB_BYTES];

// A lane widens 16 codes into the same piece of two slabs, which shuffles a latent's pieces of 8 values. Queries are
// shuffled to match, and results put back in order.
DEVICE constexpr u32 held_piece(u32 piece) {
  return QUANTISED ? piece / 16 * 16 + piece % 2 * 8 + piece % 16 / 2 : piece;
}
DEVICE constexpr u32 true_piece(u32 held) { return QUANTISED ? held / 16 * 16 + held % 8 * 2 + held / 8 % 2 : held; }

// The columns of one row's indices that a block attends to. Without indices, columns are positions.
struct Columns {
  Range range;
  int first, count;
  i64 offset;  // of the sequence, in a packed store
};

struct Latents {
  Rows rows;
  const Position* indices;
  i64 index_stride, width, parts;
  i64 part_columns;  // of the indices, in whole tiles; 1 with no indices
  Strided k, scale, rope;

  // Without BALANCED. Parts that merge in a cluster have one `target`.
  DEVICE Segment part_of(u32 row, u32 part, u32 target) const {
    return {row, part * u32(part_columns), (part + 1) * u32(part_columns), target * u32(rows.count) + row};
  }

  // Called by a whole block, and ends with its barrier. Trailing padding is left out, as short rows have much of it.
  // `meanwhile` runs once the loads are on their way.
  template <int WARPS, class Work>
  DEVICE Columns columns(const Segment& segment, int (&scratch)[WARPS], Work meanwhile) const {
    constexpr int THREADS = 32 * WARPS, BATCH = ceil_div(2048, THREADS);
    const Position* list = indices + segment.row * index_stride;
    const u32 stop = min(segment.stop, u32(width));
    u32 first = segment.first, column = first + threadIdx.x;
    Position positions[BATCH];
    const auto load = [&] {
#pragma unroll
      for (int i = 0; i < BATCH; i++) positions[i] = list[min(column + i * THREADS, stop - 1)];
    };
    if constexpr (SPARSE) load();
    const Range range = Run::at(rows, segment.row).range;
    const i64 offset = PAGE_SIZE ? 0 : rows.first_entry(range.sequence);
    meanwhile();
    if constexpr (!SPARSE) {
      // A fixed part is one column wide, as only here is the row's length known.
      const u32 length = range.end - range.start, each = ceil_div(ceil_div(length, u32(TILE)), u32(parts)) * TILE;
      const u32 most = BALANCED ? segment.stop - first : each;
      first = min(BALANCED ? first : first * each, length);
      __syncthreads();
      return {range, int(range.start + first), int(min(most, length - first)), offset};
    }
    int used = 0;
    for (; column < stop; load()) {
#pragma unroll
      for (int i = 0; i < BATCH; i++, column += THREADS)
        if (column < stop && positions[i] >= 0) used = column + 1 - first;
      if (column >= stop) break;
    }
    used = __reduce_max_sync(ALL_LANES, used);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = used;
    __syncthreads();
#pragma unroll
    for (int other : scratch) used = max(used, other);
    return {range, int(first), range.end ? used : 0, offset};
  }
};

// The part that one of WARPS warps plays in filling stages. Eight lanes copy each token, 128 bytes at a time.
template <int WARPS>
struct Gather {
  static constexpr int TOKENS = TILE / WARPS;  // of each tile, for this warp
  static constexpr int PASSES = TOKENS / 4, GROUPS = 4;

  // A lane follows one token of each tile through two dependent loads, a tile apart, so that it waits for neither.
  Position position = -1;
  Integers<LOCATOR_BYTES>::Type page = -1;
  int slot = 0;

  DEVICE static int first_token() { return threadIdx.x / 32 % WARPS * TOKENS; }

  // Call it for each tile in order, from -2. It gives the place of the lane's token, if that gets attention.
  DEVICE Place look_up(const Latents& latents, u32 row, const Columns& columns, int tile) {
    const Rows& rows = latents.rows;
    const Place place{page >= 0 && page < int(rows.store_size) ? int(page) : -1, slot};
    const bool wanted = columns.range.holds(position);
    page = -1;
    if constexpr (PAGE_SIZE == 0) {
      if (const i64 token = columns.offset + int(position); wanted && u64(token) < u64(rows.store_size)) page = token;
    } else {
      slot = u32(position) % PAGE_DIVISOR;
      if (wanted) page = rows.table_row(columns.range.sequence)[u32(position) / PAGE_DIVISOR];
    }
    const u32 column = u32(tile + 2) * TILE + first_token() + threadIdx.x % TOKENS;
    position = -1;
    const u32 at = columns.first + column;
    if (column < columns.count) position = SPARSE ? (latents.indices + row * latents.index_stride)[at] : at;
    return place;
  }

  // A bit for each of this warp's tokens.
  DEVICE static u32 present(Place place) { return __ballot_sync(ALL_LANES, place.present()) & (1u << TOKENS) - 1; }

  // Where, in each slab, this lane's piece of the `pass`th four of the warp's tokens lies.
  DEVICE static u32 own_piece(int pass) {
    const u32 first = swizzled(first_token() + threadIdx.x % 32 / 8, threadIdx.x % 8);
    return (first ^ pass % 2 * swizzled(4, 0)) + pass / 2 * swizzled(8, 0);
  }

  // The place of the token that this lane has a piece of in that pass.
  DEVICE static Place place_in(int pass, Place own) {
    const int lane = 4 * pass + threadIdx.x % 32 / 8;
    return {__shfl_sync(ALL_LANES, own.page, lane), PAGE_SIZE > 1 ? __shfl_sync(ALL_LANES, own.slot, lane) : 0};
  }

  // Starts the copies. A token that is not present becomes zeros, as its weight of 0 would not cancel a NaN.
  // Codes go to the odd slabs, and each lane's own copy of the scales to slab 0.
  DEVICE static void copy(const Latents& latents, Stage& stage, Place own) {
    const u32 within = threadIdx.x % 8 * 16;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const Place place = place_in(pass, own);
      const auto copy = [&](int slab, const u8* from) {
        copy_async(stage[slab] + own_piece(pass), from, place.present());
      };
      const u8* latent = latents.k.at(place, 0) + within;
#pragma unroll
      for (int i = 0; i < (QUANTISED ? GROUPS : ROPE_SLAB); i++) copy(QUANTISED ? 2 * i + 1 : i, latent + 128 * i);
      if (QUANTISED) copy(0, latents.scale.at(place, 0));
      copy(ROPE_SLAB, latents.rope.at(place, 0) + within);
    }
  }

  DEVICE static uint4& piece(Stage& stage, int slab, int pass) {
    return *reinterpret_cast<uint4*>(stage[slab] + own_piece(pass));
  }

  // `codes(group)` gives this lane's 16 codes of each group.
  template <class Codes>
  DEVICE static void widen_into(Stage& stage, int pass, uint4 scale_bits, Codes codes) {
    const u32 scales[] = {scale_bits.x, scale_bits.y, scale_bits.z, scale_bits.w};
    uint4 next = codes(0);
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      const uint4 x = next;
      if (group + 1 < GROUPS) next = codes(group + 1);
      piece(stage, 2 * group, pass) = widen(x.x, x.y, __uint_as_float(scales[group]));
      piece(stage, 2 * group + 1, pass) = widen(x.z, x.w, __uint_as_float(scales[group]));
    }
  }

  // Once a thread's copies have landed, it widens its own codes in place.
  DEVICE static void dequantise(Stage& stage) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      widen_into(stage, pass, piece(stage, 0, pass), [&](int group) { return piece(stage, 2 * group + 1, pass); });
  }

  // In place of copy and dequantise, for warps with registers to spare: one pass, on its way from memory.
  struct Held {
    uint4 codes[GROUPS], scales, rope;

    DEVICE void load(const Latents& latents, int pass, Place own) {
      const Place place = place_in(pass, own);
      const u32 within = threadIdx.x % 8 * 16;
      *this = {};
      if (!place.present()) return;
      scales = __ldg(reinterpret_cast<const uint4*>(latents.scale.at(place, 0)));
#pragma unroll
      for (int i = 0; i < GROUPS; i++)
        codes[i] = __ldg(reinterpret_cast<const uint4*>(latents.k.at(place, 0) + within) + 8 * i);
      rope = __ldg(reinterpret_cast<const uint4*>(latents.rope.at(place, 0) + within));
    }

    DEVICE void store(Stage& stage, int pass) const {
      widen_into(stage, pass, scales, [&](int group) { return codes[group]; });
      piece(stage, ROPE_SLAB, pass) = rope;
    }
  };

  // The product is taken in float32, so each value is rounded once.
  DEVICE static uint4 widen(u32 low_codes, u32 high_codes, float scale) {
    const auto scaled = [=](u32 pair) { return pack_operand(unpack_f16(pair).x * scale, unpack_f16(pair).y * scale); };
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

// A warpgroup starts copying COUNT queries of the run at `row`, with zeros for those past its `queries`.
template <int COUNT>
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
      const u32 held = held_piece(8 * i + piece);
      copy_async(latent_slabs + held / 8 * COUNT * TILE_ROW_BYTES + swizzled(local, held % 8), from + 64 * i, present);
    }
    copy_async(rope_slab + swizzled(local, piece), from + LATENT_DIM, present);
  }
}
