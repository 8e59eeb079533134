// The second of the two passes of passes.cuh: one slice of the dimensions of 64 heads, summed over a whole row. It goes
// in rounds of four tiles, as one warpgroup would spend a single tile's time on waiting. Four more load a tile each.
#include "attention/mla/passes.cuh"

constexpr int SLICE_SLABS = ceil_div(SLICE, 64);  // the macro is 32, 64 or 128 dimensions
constexpr int STEPS = TILE / 16;
constexpr int ROUND = 4, ALL_THREADS = (ROUND + 1) * WARPGROUP;

// The rounds of values that shared memory holds. With few rows, loaders fill them during the first pass.
constexpr u32 SLOTS = SLICE_SLABS == 1 ? 5 : 2;
constexpr u32 WEIGHT_SLOTS = HEADS / HANDED_HEADS;  // likewise

struct Args {
  Latents latents;
  Handover handover;
  Result result;
};

using Values = u8[SLICE_SLABS][SLAB_BYTES];

// A tile's slice before it is widened. Loads into registers would each wait for a line of L1, which has too few.
struct Codes {
  u8 codes[TILE][SLICE];
  float scales[TILE][4];
};

struct Shared {
  Values values[SLOTS][ROUND];
  Codes codes[ROUND];
  Handover::Tile weights[WEIGHT_SLOTS][ROUND];
  Barrier loaded[SLOTS], released[SLOTS];
  int scratch[ALL_THREADS / 32];
};
static_assert(sizeof(Shared) <= 227 << 10);

using Lanes = Gather<WARPGROUP / 32>;

// Of which this lane has a piece.
DEVICE u32 token_in(int pass) { return Lanes::first_token() + 4 * pass + lane_id() / 8; }

// Starts copying the slices of a warp's tokens. `to(pass, line)` is the place of the lane's piece. They are read for
// the last time, and must not push later tiles out of L2.
template <class To>
DEVICE void copy_slices(const Latents& latents, Place own, To to) {
  constexpr int BYTES = SLICE * (QUANTISED ? 1 : 2);
  const u64 address = u64(latents.at(latents.k, own) + blockIdx.x * BYTES);
  const u32 present = Lanes::present(own) >> lane_id() / 8, within = lane_id() % 8 * 16;
#pragma unroll
  for (int pass = 0; pass < Lanes::PASSES; pass++) {
    const u8* from = reinterpret_cast<const u8*>(Lanes::of_token(pass, address)) + within;
#pragma unroll
    for (int line = 0; line < ceil_div(BYTES, 128); line++)
      if (within < BYTES) copy_once(to(pass, line), from + 128 * line, present >> 4 * pass & 1);
  }
}

DEVICE void copy_codes(const Latents& latents, Place own, Codes& to) {
  copy_slices(latents, own, [&](int pass, int) { return to.codes[token_in(pass)] + lane_id() % 8 * 16; });
  if (lane_id() < Lanes::TOKENS)
    copy_async(to.scales[Lanes::first_token() + lane_id()], latents.at(latents.scale, own), own.present());
  commit_copies();
}

// A lane's share of `Codes`, which makes room for the next.
struct Taken {
  struct alignas(8 * SLICE_SLABS) Piece {
    uint2 by_slab[SLICE_SLABS];
  } pieces[Lanes::PASSES];
  float scales[Lanes::PASSES];

  DEVICE explicit Taken(const Codes& from) {
    wait_copies<0>();
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < Lanes::PASSES; pass++) {
      pieces[pass] = reinterpret_cast<const Piece*>(from.codes[token_in(pass)])[lane_id() % min(SLICE / 8, 8)];
      scales[pass] = from.scales[token_in(pass)][blockIdx.x * SLICE / 128];
    }
    __syncwarp();
  }

  DEVICE void widen_into(Values& slabs) const {
#pragma unroll
    for (int pass = 0; pass < Lanes::PASSES; pass++) {
#pragma unroll
      for (int slab = 0; slab < SLICE_SLABS; slab++) {
        const uint2 x = pieces[pass].by_slab[slab];
        *reinterpret_cast<uint4*>(slabs[slab] + Lanes::own_piece(pass)) = Lanes::widen(x.x, x.y, scales[pass]);
      }
    }
  }
};

DEVICE void load(const Latents& latents, Shared& shared, const Columns& columns, int rounds, int own) {
  Lanes gather;
  const auto look_up = [&](int round) {
    return gather.look_up(latents, blockIdx.z, columns, ROUND * round + own, ROUND);
  };
  look_up(-2), look_up(-1);
  if (QUANTISED && rounds) copy_codes(latents, look_up(0), shared.codes[own]);
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
    const Place place = look_up(round + QUANTISED);
    const u32 slot = round % SLOTS;
    const auto wait_for_slot = [&] { shared.released[slot].wait(round / SLOTS % 2 ^ 1); };
    Values& values = shared.values[slot][own];
    if constexpr (QUANTISED) {
      const Taken taken(shared.codes[own]);
      if (round + 1 < rounds) copy_codes(latents, place, shared.codes[own]);
      wait_for_slot(), taken.widen_into(values);
    } else {
      wait_for_slot();
      copy_slices(latents, place, [&](int pass, int slab) { return values[slab] + Lanes::own_piece(pass); });
      commit_copies();
      wait_copies<0>();
    }
    shared.loaded[slot].arrive_as_warp();
  }
}

DEVICE void sum(const Args& args, Shared& shared, int tiles) {
  const auto request = [&](int round) {
    const int bytes = min(tiles - ROUND * round, ROUND) * int(sizeof(Handover::Tile));
    if (threadIdx.x % WARPGROUP || bytes <= 0) return;
    Barrier& loaded = shared.loaded[round % SLOTS];
    loaded.arrive_expecting(bytes);
    copy_bulk_once(shared.weights[round % WEIGHT_SLOTS], &args.handover[ROUND * round], bytes, loaded);
  };
  wait_for_earlier_kernel();
  let_next_kernel_start();
  for (int round = 0; round < WEIGHT_SLOTS; round++) request(round);

  Softmax softmax;
  float sums[SLICE / 2] = {};
  for (int round = 0; ROUND * round < tiles; round++) {
    const int slot = round % SLOTS, count = tiles - ROUND * round;
    shared.loaded[slot].wait(round / SLOTS % 2);
    Weights weights[ROUND];
    float2 decays[ROUND];
    bool is_plain = count >= ROUND;
#pragma unroll
    for (int i = 0; i < ROUND; i++) {
      const Handover::Tile& tile = shared.weights[round % WEIGHT_SLOTS][i];
      weights[i] = Weights::from(tile.words, tile.alone);
      if (i >= count) weights[i].alone = {};
      decays[i] = weights[i].join(softmax), is_plain &= decays[i].x == 1 && decays[i].y == 1;
    }
    fence_async_proxy();
    is_plain = !any_named(SCORERS, WARPGROUP, !is_plain);
    request(round + WEIGHT_SLOTS);
    const Descriptor values = describe(shared.values[slot], SLAB_BYTES).opaque();
    const auto add = [&](int first, int stop) {
      pin(sums);
#pragma unroll
      for (int i = first; i < stop; i++) pin(weights[i].words);
      wgmma_fence();
#pragma unroll
      for (int at = first * STEPS; at < stop * STEPS; at++)
        wgmma<TYPE, true>(sums, weights[at / STEPS].words + at % STEPS * 4,
                          values + (at / STEPS * sizeof(Values) + at % STEPS * 16 * TILE_ROW_BYTES));
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
    };
    if (__all_sync(ALL_LANES, is_plain)) {  // the vote shows that it is uniform
      add(0, ROUND);
    } else {
#pragma unroll
      for (int i = 0; i < ROUND && i < count; i++) rescale(sums, decays[i]), add(i, i + 1);
    }
    shared.released[slot].arrive_as_warp();
  }

  float ordered[SLICE / 2];
#pragma unroll
  for (int i = 0; i < SLICE / 2; i++) ordered[i] = sums[SLICE_SLABS > 1 ? 4 * held_piece(i / 4) + i % 4 : i];
  write_slice(args.result, softmax, ordered);
}

extern "C" __global__ __launch_bounds__(ALL_THREADS, 1) void mla_sums(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < SLOTS) shared.loaded[threadIdx.x].init(4 * ROUND + 1), shared.released[threadIdx.x].init(4);
  fence_async_proxy();
  // Only the weights are waited for. The first pass has waited for all else before it let this one start.
  const Columns columns = args.latents.columns({blockIdx.z, 0, TO_THE_END}, shared.scratch, [] {});
  const int tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  if (role < ROUND) {
    shrink_registers<72>();
    load(args.latents, shared, columns, ceil_div(tiles, ROUND), role);
  } else {
    grow_registers<192>();
    sum(args, shared, tiles);
  }
}
