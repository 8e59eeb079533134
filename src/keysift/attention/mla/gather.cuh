// Gathers tiles of latents into shared memory, and widens them if they are codes.
#pragma once
#include "attention/copier.cuh"
#include "attention/mla/latents.cuh"

// Two warpgroups that load tiles in turn ask for the first two in order. In a race, both would come late.
struct FirstTiles {
  int barrier, tile, tiles;

  DEVICE void before_asking() const {
    if (tile == 1) sync_named(barrier, 2 * WARPGROUP);
  }
  DEVICE void after_asking() const {
    if (tile == 0 && tiles > 1) arrive_named(barrier, 2 * WARPGROUP);
  }
};

// The part that one of WARPS warps plays in filling stages. Eight lanes copy each token, 128 bytes at a time.
template <int WARPS, bool TAIL = MIXED>
struct Gather {
  static constexpr int GROUPS = LATENT_DIM / 128 - TAIL;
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
        // The position must be done with before the next is loaded, or ptxas loads that elsewhere and waits to move it.
        asm("" : "+r"(slot));
        if (wanted) page = rows.table_row(span.range.sequence)[(u32(position) - slot) / source.DIVISOR];
      }
    });
  }

  DEVICE void load_position(const Latents& latents, u32 row, const Columns& columns, int tile) {
    latents.with_source(columns, tile, [&](const auto& source, const Span& span, int number) {
      const u32 column = u32(number) * TILE + first_token() + threadIdx.x % TOKENS;
      position = -1;
      if (column < span.count) position = source.position(row, span.first + column);
    });
  }

  // All three for every `step`th tile of one row. Call it for each in order, from two steps before the first. `step`
  // may be negative.
  DEVICE Place look_up(const Latents& latents, u32 row, const Columns& columns, int tile, int step = 1) {
    const Place found = place(latents, columns, tile);
    load_page(latents, columns, tile + step);
    __syncwarp();  // see load_page
    load_position(latents, row, columns, tile + 2 * step);
    return found;
  }

  // A bit for each of this warp's tokens.
  DEVICE static u32 present(Place place) { return __ballot_sync(ALL_LANES, place.present()) & (1u << TOKENS) - 1; }

  // Where, in each slab, this lane's piece of the `pass`th four of the warp's tokens lies.
  DEVICE static u32 own_piece(int pass) {
    const u32 first = swizzled(first_token() + threadIdx.x % 32 / 8, threadIdx.x % 8);
    return (first ^ pass % 2 * swizzled(4, 0)) + pass / 2 * swizzled(8, 0);
  }

  // The same in a slab of shared memory. The XOR comes last, or ptxas would spend a register on each slab's address,
  // and each copy would wait for an earlier one to give that up.
  DEVICE static u8* own_piece(u8* slab, int pass) {
    const u32 flipped = shared_address(slab) + (own_piece(pass % 2) ^ 16);
    return static_cast<u8*>(__cvta_shared_to_generic(flipped ^ 16)) + pass / 2 * swizzled(8, 0);
  }

  // A token's row of the slab that a MIXED latent leaves free.
  DEVICE static u8* spare_row(Stage& stage, int pass) {
    return stage[ROPE_SLAB] + own_piece(pass) / TILE_ROW_BYTES * TILE_ROW_BYTES;
  }

  // From the lane that follows the token of which this one has a piece in that pass.
  template <class T>
  DEVICE static T of_token(int pass, T own) {
    return __shfl_sync(ALL_LANES, own, 4 * pass + threadIdx.x % 32 / 8);
  }

  DEVICE static Place place_in(int pass, Place own) {
    return {of_token(pass, own.page), PAGE_SIZE > 1 || EXTRA_PAGE_SIZE > 1 ? of_token(pass, own.slot) : 0};
  }

  // Where a lane's pieces of a tile come from. Finding that takes longer than starting the copies, and needs no stage.
  struct Copies {
    struct Token {
      const u8 *latent, *scale, *rope;
      bool present;
    } tokens[PASSES];

    // A token that is not present becomes zeros, as its weight of 0 would not cancel a NaN. Codes go to the odd slabs,
    // and the scales to the first lane's piece of slab 0. A MIXED latent's last 64 codes and its scales go side by side
    // to its spare row, which takes fewer requests than a piece for each lane.
    template <bool WITH_ROPE = true>
    DEVICE void start(Stage& stage, Copier copier = {}) const {
      const u32 within = threadIdx.x % 8 * 16;
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const auto [latent, scale, rope, present] = tokens[pass];
        u8* to = own_piece(stage[0], pass);
#pragma unroll
        for (int i = 0; i < (QUANTISED ? GROUPS : ROPE_SLAB); i++)
          copier(to + (QUANTISED ? 2 * i + 1 : i) * SLAB_BYTES, latent + 128 * i, present);
        if constexpr (MIXED) {
          u8* rest = spare_row(stage, pass) + within;
          if (TAIL && within < 64) copy_async(rest, latent + 128 * GROUPS, present);
          if (within == 64) copy_async<LATENT_DIM / 64>(rest, scale, present);
        } else if constexpr (QUANTISED) {
          if (within == 0) copy_async<4 * GROUPS>(to, scale, present);
        }
        if (WITH_ROPE && has_rope_piece()) copier(to + (ROPE_SLAB - MIXED) * SLAB_BYTES, rope, present);
      }
    }
  };

  DEVICE static Copies aim(const Latents& latents, const Columns& columns, int tile, Place own) {
    const u32 within = threadIdx.x % 8 * 16;
    Place places[PASSES];
    Copies copies;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) places[pass] = place_in(pass, own);
    latents.with_source(columns, tile, [&](const auto& source, const Span&, int) {
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const Place place = places[pass];
        const u8* latent = source.at(source.k, place) + within;
        const auto beside = [&](const Strided& store) { return latent + (store.base - source.k.base); };
        copies.tokens[pass] = {latent, SCALE_IS_JOINED ? beside(source.scale) - within : source.at(source.scale, place),
                               ROPE_IS_JOINED ? beside(source.rope) : source.at(source.rope, place) + within,
                               place.present()};
      }
    });
    return copies;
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
      if (group + 1 < GROUPS + TAIL) next = codes(group + 1);
      piece(stage, 2 * group, pass) = widen(x.x, x.y, scale(group));
      piece(stage, 2 * group + 1, pass) = widen(x.z, x.w, scale(group));
    }
    if constexpr (TAIL) piece(stage, 2 * GROUPS, pass) = widen(next.x, next.y, scale(GROUPS % 4));
  }

  // Once a thread's copies have landed, it widens its own codes in place.
  DEVICE static void dequantise(Stage& stage) {
    __syncwarp();  // other lanes have copied the scales
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const auto rest = [&](u32 at) {
        const uint2 bytes = reinterpret_cast<const uint2*>(spare_row(stage, pass))[at];
        return uint4{bytes.x, bytes.y, 0, 0};
      };
      const u32 first_piece = own_piece(pass) ^ threadIdx.x % 8 * 16;
      const uint4 scales = MIXED ? rest(8) : *reinterpret_cast<uint4*>(stage[0] + first_piece);
      widen_into(stage, pass, scales, [&](int group) {
        const uint4 codes = group < GROUPS ? piece(stage, 2 * group + 1, pass) : rest(threadIdx.x % 8);
        // Values take the place of the scales. And ptxas would put this load just before its use, and wait for it.
        __syncwarp();
        return codes;
      });
    }
  }

  // For warps with registers to spare, codes skip the stage. This is one pass of them, on its way from memory.
  struct Held {
    uint4 codes[4], scales, rope;

    // ptxas would move read-only loads past the wait for the stage.
    template <int BYTES = 16>
    DEVICE static uint4 read(const u8* from, bool present = true) {
      if constexpr (BYTES == 16) return present ? __ldca(reinterpret_cast<const uint4*>(from)) : uint4{};
      const uint2 half = present ? __ldca(reinterpret_cast<const uint2*>(from)) : uint2{};
      return {half.x, half.y, 0, 0};
    }

    DEVICE void load(const Copies::Token& token) {
      const auto [latent, scale, rope_values, present] = token;
      scales = read<MIXED ? 8 : 16>(scale, present);
#pragma unroll
      for (int i = 0; i < GROUPS; i++) codes[i] = read(latent + 128 * i, present);
      if (MIXED) codes[3] = read<8>(latent + 128 * GROUPS - threadIdx.x % 8 * 8, present);
      if (ROPE || MIXED) rope = read(rope_values, present);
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
