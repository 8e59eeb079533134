// How a block of prefill.cu goes through the union of its stretch, which is one run. The macro INDEX_BLOCK is the
// positions that an entry names, or 0 in dense attention, and STRETCH is the most rows.
#pragma once
#include "attention/prefill/kv_ring.cuh"
#include "attention/prefill/unions.cuh"

constexpr bool LISTED = INDEX_BLOCK > 0;
constexpr u32 BLOCK = LISTED ? INDEX_BLOCK : 1;
static_assert(!WING || BLOCK < TILE);

// For each row, a `TokenMask` of what is hidden from it.
struct alignas(16) RowMasks {
  static constexpr int QUADS = ceil_div(STRETCH, 4);

  uint4 words[LOADING_WARPS][QUADS | 1];  // an odd number keeps the warps' words in different banks

  // `rows` see the loading lane's token.
  DEVICE void set_for_warp(u32 rows) {
    const auto of = [&](int row) { return row < STRETCH ? __ballot_sync(ALL_LANES, !(rows & 1u << row)) : 0; };
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
      const uint4 four = {of(4 * i), of(4 * i + 1), of(4 * i + 2), of(4 * i + 3)};
      if (lane_id() == 0) words[warp_id() % LOADING_WARPS][i] = four;
    }
  }
  DEVICE u32 own(u32 row) const { return reinterpret_cast<const u32*>(words[threadIdx.x % 4])[row]; }
};

struct Listed {
  Chosen chosen;
  u32 in_block;

  DEVICE int position() const { return chosen.index * BLOCK + in_block; }
};

struct Listing {
  Run run;
  const Chosen* entries;
  int winged_tiles;
  int middle_end;  // in tokens. The second wings follow it.

  // The last stretches come first, since causal rows grow.
  static DEVICE Listing of_block(const Runs& runs, const Unions& unions) {
    const u32 heads = runs.kv_heads, parts = runs.parts, number = (gridDim.x - 1 - blockIdx.x) / heads;
    const u32 stretch = number / parts, kv_head = blockIdx.x % heads;
    const u32 list = stretch * u32(unions.lists) + (unions.lists > 1 ? kv_head : 0);
    const Size size = unions.sizes[list];
    Run run = runs.measure<TILE>(stretch * u32(runs.stretch), kv_head, number - stretch * parts);
    const int winged_tiles = WING ? __shfl_sync(ALL_LANES, size.winged_tiles, 0) : 0;
    const int middle_end = __shfl_sync(ALL_LANES, size.entries, 0) * BLOCK - winged_tiles * WING;
    run.take_part(0, ceil_div(u32(middle_end), u32(TILE)), parts);
    return {run, unions.chosen + list * unions.capacity, winged_tiles, middle_end};
  }

  DEVICE bool is_left() const { return middle_end < 0; }
};

// A loading lane's way through the union. Winged tiles take their wings from its two ends.
struct Walk {
  const Chosen* entries;
  int winged_tiles;
  u32 slot, end, first_winged, winged_step;

  DEVICE explicit Walk(const Listing& listing)
      : entries(listing.entries), winged_tiles(listing.winged_tiles), slot(Loader::own_slot()) {
    const u32 in_middle = slot - WING + winged_tiles * WING, in_second = slot - TILE + listing.middle_end;
    end = slot < TILE ? listing.middle_end : 0;
    first_winged = slot < WING ? slot : slot < TILE ? in_middle : in_second;
    winged_step = slot >= WING && slot < TILE ? TILE - WING : WING;
    asm("" : "+r"(end), "+r"(first_winged), "+r"(winged_step));  // or each tile works them out again
  }

  DEVICE Listed token_in(int tile) const {
    const u32 token = tile < winged_tiles ? first_winged + tile * winged_step : tile * TILE + slot;
    return {tile < winged_tiles || token < end ? entries[token / BLOCK] : Chosen{}, token % BLOCK};
  }
};
