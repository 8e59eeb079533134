// How mla_persistent.cu leaves no gap in its ring of tiles. A row's steps are a break and then its tiles, at least one.
// In a break the scorer changes its queries, and the summers write the row before.
#pragma once
#include "attention/mla/turns.cuh"
#include "attention/mla/wide.cuh"

// The columns of the row that is summed and of the next two, which is as far as five steps can reach.
struct Agenda {
  Columns slots[3];
  int scratch[WARPGROUP / 32];
  u32 listed[8];  // if ALLOTTED, the rows of the turns around this one. Waiting for them in L2 would cost 1.5%.

  DEVICE u32 row(const Turns& turns, u32 turn) const { return ALLOTTED ? listed[turn % 8] : turns.row(turn); }
  DEVICE const Columns& operator[](u32 turn) const { return slots[turn % 3]; }
  DEVICE int tiles(u32 turn) const { return __shfl_sync(ALL_LANES, max((*this)[turn].tiles(), 1u), 0); }

  // A warpgroup fills one slot. `meanwhile` runs once the loads are on their way, if there are any.
  template <class Work>
  DEVICE void find(const Latents& latents, const Turns& turns, u32 turn, int (&room)[WARPGROUP / 32], Work meanwhile) {
    if (!turns.has(turn)) return meanwhile();
    const Columns columns = latents.columns<OwnWarpgroup>({row(turns, turn), 0, TO_THE_END}, room, meanwhile);
    if (threadIdx.x % WARPGROUP == 0) slots[turn % 3] = columns;
  }

  // The whole block calls it first.
  DEVICE void list_first_rows(const Turns& turns) {
    if (ALLOTTED && threadIdx.x < 4) listed[threadIdx.x] = turns.row(threadIdx.x);
    if (ALLOTTED) __syncthreads();
  }

  // Each summing warpgroup finds one of the first two rows, in shared memory that is still `unused`.
  DEVICE void begin(const Latents& latents, const Turns& turns, int summer, void* unused) {
    find(latents, turns, summer, static_cast<int(*)[WARPGROUP / 32]>(unused)[summer], [] {});
  }

  // The scorer, in the break before row `turn`, when all tiles of the row whose slot it takes have been loaded.
  template <class Work>
  DEVICE void look_ahead(const Latents& latents, const Turns& turns, u32 turn, Work meanwhile) {
    const u32 later_row = turns.row(turn + 4);
    find(latents, turns, turn + 2, scratch, meanwhile);
    if (turns.has(turn + 3)) latents.prefetch_lookups(row(turns, turn + 3));
    if (ALLOTTED && threadIdx.x % WARPGROUP == 0) listed[(turn + 4) % 8] = later_row;
  }
};

// The summing warps' lookups, which run two steps ahead of their copies.
struct Lookups {
  struct Step {
    u32 turn;
    int tile;  // -1 in a break

    DEVICE bool is_tile() const { return tile >= 0; }
  };

  Gather<SUMMING_WARPS> gather;
  Step now{0, -1}, next{0, -1}, later{0, -1};
  u32 tile_bits = 0;    // bit `n` is set if the step `n` before `now` is a tile
  int plain_steps = 0;  // to come, in which all three are tiles of one row

  // Call it once before the first step, and then for each. If `now` is a tile, it gives the place of the lane's token.
  DEVICE Place advance(const Latents& latents, const Turns& turns, const Agenda& agenda) {
    now = next, next = later, tile_bits = 2 * tile_bits + now.is_tile();
    const int tiles = turns.has(later.turn) ? agenda.tiles(later.turn) : 0;
    const bool ends_row = later.tile + 1 == tiles;
    later = ends_row ? Step{later.turn + 1, -1} : Step{later.turn, later.tile + 1};
    plain_steps = later.tile == 1 ? tiles - 2 : 0;
    Place place{-1, 0};
    if (now.is_tile()) place = gather.place(latents, agenda[now.turn], now.tile);
    if (next.is_tile()) gather.load_page(latents, agenda[next.turn], next.tile);
    if (later.is_tile()) gather.load_position(latents, agenda.row(turns, later.turn), agenda[later.turn], later.tile);
    return place;
  }

  // The same while there are `plain_steps`, with no branch. Most are, and their instructions bound the kernel.
  DEVICE Place advance_plainly(const Latents& latents, const Turns& turns, const Agenda& agenda) {
    plain_steps--, later.tile++, tile_bits = 2 * tile_bits + 1;
    now = {later.turn, later.tile - 2}, next = {later.turn, later.tile - 1};
    return gather.look_up(latents, agenda.row(turns, now.turn), agenda[now.turn], now.tile);
  }

  DEVICE bool was_tile(int steps_ago) const { return tile_bits >> steps_ago & 1; }
};
