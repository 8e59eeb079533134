// Gathers tiles of MLA latents into shared memory, for mla_wide.cu and mla_narrow.cu. mla.py packs these structs.
// With the macro QUANTISED, a latent is 512 e4m3 codes and four float32 scales.
#pragma once
#include "attention/softmax.cuh"
#include "device/paging.cuh"

#if TRACE
#define STAMP(i) if (blockIdx.x == TRACE && threadIdx.x % 128 == 0) reinterpret_cast<u32*>(args.result.lse)[threadIdx.x / 128 * 512 + (i)] = clock()
#else
#define STAMP(i)
#endif

constexpr int TILE = 64;  // tokens
constexpr int LATENT_DIM = 512;

// A vector is cut into slabs of 64 values, each of which is one wgmma tile. The last holds the rope dimensions.
constexpr int ROPE_SLAB = 8, SLABS = 9;
constexpr int SLAB_BYTES = TILE * TILE_ROW_BYTES;
using Stage = u8[SLABS][SLAB_BYTES];

// The columns of one row's indices that a block attends to. Without indices, columns are positions.
struct Share {
  Range range;
  int first, count;
  i64 offset;  // of the sequence, in a packed store
};

struct Latents {
  Rows rows;
  Ints indices;
  i64 index_stride, width, parts;
  Strided k, scale, rope;
  i64 slot_bits;  // a place is kept as page << slot_bits | slot

  // Called by a whole block, and ends with its barrier. Trailing padding is left out, as short rows have much of it.
  template <int WARPS>
  DEVICE Share share(i64 row, int part, int (&scratch)[WARPS]) const {
    const Range range = rows.range(row);
    const u32 length = indices ? width : range.end - range.start;
    const u32 most = ceil_div(ceil_div(length, u32(TILE)), u32(parts)) * TILE, first = min(part * most, length);
    int count = min(most, length - first);
    const i64 offset = rows.offsets && range.end ? rows.offsets[range.sequence] : 0;
    if (!indices) {
      __syncthreads();
      return {range, int(range.start + first), count, offset};
    }
    int used = 0;
#pragma unroll 8
    for (u32 column = threadIdx.x; column < count; column += 32 * WARPS)
      if (indices[row * index_stride + first + column] >= 0) used = column + 1;
    used = __reduce_max_sync(ALL_LANES, used);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = used;
    __syncthreads();
#pragma unroll
    for (int other : scratch) used = max(used, other);
    return {range, int(first), range.end ? used : 0, offset};
  }
};

// An element of `Ints` on its way from memory. Nothing waits for it until it is read.
struct Pending {
  int low, high;

  DEVICE void load(const Ints& from, i64 at) {
    const int* words = static_cast<const int*>(from.data) + (at << from.wide);
    low = words[0];
    high = 0;
    if (from.wide) high = words[1];
  }
  DEVICE bool within(int start, u32 length) const { return !high && u32(low - start) < length; }
};

// The part that one of WARPS warps plays in filling stages. Eight lanes copy each token, 128 bytes at a time.
template <int WARPS>
struct Gather {
  static constexpr int TOKENS = TILE / WARPS;  // of each tile, for this warp

  // A lane follows one token of each tile through two dependent loads, a tile apart, so that it waits for neither.
  Pending position{-1, 0}, page{-1, 0};
  int slot = 0;

  DEVICE static int first_token() { return threadIdx.x / 32 % WARPS * TOKENS; }

  // Call it for each tile in order, from -2. It gives the place of the lane's token, or -1 if that gets no attention.
  DEVICE int look_up(const Latents& latents, i64 row, const Share& share, int tile) {
    const Rows& rows = latents.rows;
    const Range range = share.range;
    const int place = page.within(0, rows.store_size) ? page.low << latents.slot_bits | slot : -1;

    page = {-1, 0};
    if (position.within(range.start, range.end - range.start)) {
      if (rows.page_size) {
        const int column = rows.page_column(position.low);
        slot = position.low - column * int(rows.page_size);
        page.load(rows.page_table, range.sequence * rows.table_stride + column);
      } else {
        const i64 token = share.offset + position.low;
        page = {int(token), int(token >> 32)};
      }
    }

    const u32 column = u32(tile + 2) * TILE + first_token() + threadIdx.x % TOKENS;
    position = {column < share.count ? int(share.first + column) : -1, 0};
    if (latents.indices && column < share.count) position.load(latents.indices, row * latents.index_stride + position.low);
    return place;
  }

  // A bit for each of this warp's tokens.
  DEVICE static u32 present(int place) { return __ballot_sync(ALL_LANES, place >= 0) & (1u << TOKENS) - 1; }

  // The addresses from which this lane copies one token.
  struct Source {
    const u8 *latent, *scale, *rope;
    int token;
    bool present;
  };

  DEVICE static Source source(const Latents& latents, int place, int pass) {
    const int local = 4 * pass + threadIdx.x % 32 / 8, piece = threadIdx.x % 8;
    const int packed = __shfl_sync(ALL_LANES, place, local);
    const u32 bits = max(packed, 0);
    const Place at{bits >> latents.slot_bits, int(bits & (1u << latents.slot_bits) - 1)};
    return {latents.k.at(at, 0) + 16 * piece, latents.scale.at(at, 0), latents.rope.at(at, 0) + 16 * piece,
            first_token() + local, packed >= 0};
  }

  DEVICE static void copy_slabs(const Source& from, Stage& stage, int first, int stop) {
#pragma unroll
    for (int slab = first; slab < stop; slab++)
      if (ABLATE != 1)
      copy_async(stage[slab] + swizzled(from.token, threadIdx.x % 8), slab == ROPE_SLAB ? from.rope : from.latent + 128 * slab, from.present);
  }

  // Starts the copies. A token that is not present becomes zeros, as its weight of 0 would not cancel a NaN.
  DEVICE static void copy(const Latents& latents, Stage& stage, int place) {
    const int piece = threadIdx.x % 8;
#pragma unroll
    for (int pass = 0; pass < TOKENS / 4; pass++) {
      const Source from = source(latents, place, pass);
      if (QUANTISED && ABLATE != 1) {
#pragma unroll
        for (int group = 0; group < 4; group++)
          copy_async(codes(stage, from.token) + 128 * group + 16 * piece, from.latent + 128 * group, from.present);
        if (piece == 0) copy_async(scales(stage, from.token), from.scale, from.present);
      }
      copy_slabs(from, stage, QUANTISED ? ROPE_SLAB : 0, SLABS);
    }
  }

  // Four tokens' codes and scales land in the rows that those tokens will fill, so a warp dequantises them in place.
  DEVICE static u8* codes(Stage& stage, int token) { return stage[4 + token % 4] + token / 4 * 4 * TILE_ROW_BYTES; }
  DEVICE static uint4* scales(Stage& stage, int token) {
    return reinterpret_cast<uint4*>(stage[3] + swizzled(token, 0));
  }

  // Call it once this thread's copies have landed.
  DEVICE static void dequantise(Stage& stage) {
    if (ABLATE == 2) return;
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < TOKENS; pass += 4) {
      const int token = first_token() + pass + threadIdx.x % 32 / 8, piece = threadIdx.x % 8;
      const int odd = threadIdx.x / 8 % 2;  // neighbours take each pair of slabs in opposite orders, to use all banks
      const uint4 bits = *scales(stage, token);
      const u32 scale_bits[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int half = 0; half < 2; half++) {
        uint2 words[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
          words[i] = *reinterpret_cast<uint2*>(codes(stage, token) + 128 * (2 * half + i / 2) + 64 * (i % 2 ^ odd) + 8 * piece);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++)
          *reinterpret_cast<uint4*>(stage[4 * half + i / 2 * 2] + (i % 2 ^ odd) * SLAB_BYTES + swizzled(token, piece)) =
              widen(words[i].x, words[i].y, __uint_as_float(scale_bits[2 * half + i / 2]));
      }
    }
  }

  // The product is taken in float32, so each value is rounded once.
  DEVICE static uint4 widen(u32 low, u32 high, float scale) {
#if DEQ && defined(__CUDA_ARCH__)
    const float big = scale * 0x1p120f;
    const u32 hi = pack_bf16(big, big); const float rest = big - unpack_bf16(hi).x; const u32 lo = pack_bf16(rest, rest);
    const auto two = [=](u32 codes, u32 choice) {
      u32 x, y;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(x) : "r"(codes), "r"(choice));
      x = x * 16 & 0x87f087f0;
      if (DEQ == 1) { asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(y) : "r"(x), "r"(lo)); asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(y) : "r"(x), "r"(hi)); }
      else asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(y) : "r"(x), "r"(hi));
      return y;
    };
    return {two(low, 0x9180), two(low, 0xb3a2), two(high, 0x9180), two(high, 0xb3a2)};
#endif
    const auto pair = [=](u32 codes) {
      const float2 x = unpack_f16(e4m3_pair_to_f16(u16(codes)));
      return pack_operand(x.x * scale, x.y * scale);
    };
    return {pair(low), pair(low >> 16), pair(high), pair(high >> 16)};
  }
};

// A warpgroup starts copying the queries of COUNT heads, with zeros for those that do not exist. `slab(i)` is a tile.
template <int COUNT, class Slab>
DEVICE void copy_queries(const Floats& q, i64 row, int first_head, int heads, Slab slab) {
  const int piece = threadIdx.x % 8;
#pragma unroll
  for (int pass = 0; pass < COUNT; pass += WARPGROUP / 8) {
    const int local = pass + threadIdx.x % WARPGROUP / 8;
    if (local >= COUNT) break;
    const bool present = first_head + local < heads;
    const u16* from = static_cast<u16*>(q.data) + q.offset(row, present ? first_head + local : 0) + 8 * piece;
#pragma unroll
    for (int i = 0; i < SLABS; i++) copy_async(slab(i) + swizzled(local, piece), from + 64 * i, present);
  }
}
