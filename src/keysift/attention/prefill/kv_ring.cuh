// The ring of key and value tiles in prefill.cu, and the warpgroup that fills it. The macro DIM is the head size,
// and a stage has room for WING tokens beyond a tile.
#pragma once
#include "attention/copier.cuh"
#include "attention/finite.cuh"
#include "attention/softmax.cuh"
#include "device/lanes.cuh"
#include "device/stretches.cuh"

constexpr int TILE = DIM > 128 ? 64 : 128;  // tokens
constexpr int STAGES = DIM > 128 ? 2 : 3;
constexpr int SLABS = DIM / 64, SLAB_BYTES = (TILE + WING) * TILE_ROW_BYTES;
constexpr int LOADING_WARPS = WARPGROUP / 32, ATTENDING_WARPS = 8;

using Tile = u8[SLABS][SLAB_BYTES];

// A bit for each token of a stage. Loading warp `w` copies the tokens whose logits go to lane `w` of each four that
// attend, so its ballot is that lane's word.
struct alignas(16) TokenMask {
  static constexpr u32 OWN_BITS = ~0u >> 32 - TILE / LOADING_WARPS;

  u32 words[LOADING_WARPS];

  static DEVICE constexpr int slot(int word, int bit) { return bit / 2 * 8 + word * 2 + bit % 2; }
  static DEVICE constexpr int bit_of(int accumulator) { return accumulator / 4 * 2 + accumulator % 2; }

  DEVICE u32 own() const { return words[threadIdx.x % 4]; }
  DEVICE void set_for_warp(u32 bits) { words[warp_id() % LOADING_WARPS] = bits; }
};

// Tiles are numbered by `iteration`, which goes on counting from run to run.
struct Ring {
  Barrier loaded[STAGES], released[STAGES];
  TokenMask marks[STAGES];  // for keys, the absent tokens; for values, those that held a NaN or an infinity

  DEVICE void init() {
    for (Barrier& barrier : loaded) barrier.init(WARPGROUP + LOADING_WARPS);
    for (Barrier& barrier : released) barrier.init(ATTENDING_WARPS);
  }
  // Follow with fence_async_proxy().
  DEVICE void wait_loaded(u32 iteration) { loaded[iteration % STAGES].wait(iteration / STAGES % 2); }
  DEVICE void release(u32 iteration) { released[iteration % STAGES].arrive_as_warp(); }
};

// One warp's part in loading a tile. Eight lanes copy each token, 128 bytes at a time.
struct Loader {
  static constexpr int TOKENS = TILE / LOADING_WARPS, WING_TOKENS = WING / LOADING_WARPS;

  Place place;   // of the token that has this lane's number
  u32 rows = 0;  // that have chosen it, in a union
  bool is_winged = false;
  Copier copier;

  DEVICE static int slot(int token) { return TokenMask::slot(warp_id() % LOADING_WARPS, token); }
  DEVICE static int own_slot() { return slot(lane_id() % (TOKENS + WING_TOKENS)); }
  DEVICE static int offset(int pass) {
    return swizzled(slot(lane_id() / 8), threadIdx.x % 8) + pass * LOADING_WARPS * TILE_ROW_BYTES;
  }

  // Absent keys need not be zeros if their logits are masked, which spares instructions.
  template <bool ZEROES_ABSENT>
  DEVICE void copy(Ring& ring, Tile& tile, u32 iteration, const Strided& store, int head) const {
    const u64 mine = u64(store.at(place, head));
    const u32 present = ZEROES_ABSENT ? __ballot_sync(ALL_LANES, place.present()) >> lane_id() / 8 : ~0u;
    // Draft rows are bound by memory, where more tiles on their way would only lengthen the queues.
    if (BALANCED && iteration) ring.wait_loaded(iteration - 1);
    ring.released[iteration % STAGES].wait(iteration / STAGES % 2 ^ 1);
#pragma unroll
    for (int pass = 0; pass < TOKENS + WING_TOKENS; pass += 4) {
      if (pass >= TOKENS && !is_winged) break;
      const u8* from = reinterpret_cast<u8*>(__shfl_sync(ALL_LANES, mine, pass + lane_id() / 8)) + threadIdx.x % 8 * 16;
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++)
        copier(tile[slab] + offset(pass), from + 128 * slab, present & 1u << pass);
    }
    ring.loaded[iteration % STAGES].arrive_after_copies();
  }

  // Once the values have landed, zeroes those that are not finite. It gives a bit for each token that had any.
  DEVICE u32 clean(Tile& tile) const {
    commit_copies();
    wait_copies<0>();
    u32 non_finite = 0;
#pragma unroll 1
    for (int pass = 0; pass < TOKENS + (is_winged ? WING_TOKENS : 0); pass += 4)
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++)
        if (!keep_if_finite<TYPE>(*reinterpret_cast<uint4*>(tile[slab] + offset(pass))))
          non_finite |= 1u << (pass + threadIdx.x % 32 / 8);
    fence_async_proxy();
    return __reduce_or_sync(ALL_LANES, non_finite);
  }

  DEVICE static void publish(Ring& ring, u32 iteration, u32 marks) {
    if (threadIdx.x % 32 == 0) ring.marks[iteration % STAGES].set_for_warp(marks);
    ring.loaded[iteration % STAGES].arrive_as_warp();
  }
};

// A tile's keys are scored beside the sums of the tile before. So they are needed as soon as those values, and their
// stage is free sooner. `load_keys` gives the tile's `Loader`.
template <class Keys, class Values>
DEVICE void load_keys_ahead(int tiles, Keys load_keys, Values load_values) {
  Loader loader{};
  for (int tile = 0; tile <= tiles; tile++) {
    const Loader earlier = loader;
    if (tile < tiles) loader = load_keys(tile);
    if (tile) load_values(tile - 1, earlier);
  }
}
