// The second of the two passes of passes.cuh: one slice of the dimensions of 64 heads, summed over a whole row. It goes
// in rounds of four tiles, as one warpgroup would spend a single tile's time on waiting. Four more load a tile each.
#include "attention/mla/passes.cuh"

constexpr int SLICE_SLABS = ceil_div(SLICE, 64);  // the macro is 32, 64 or 128 dimensions
constexpr int STEPS = TILE / 16;
constexpr int ROUND = 4, ALL_THREADS = (ROUND + 1) * WARPGROUP;

// The rounds of values that shared memory holds. With few rows, loaders fill them during the first pass.
constexpr u32 SLOTS = SLICE_SLABS == 1 ? 5 : 2;
constexpr u32 WEIGHT_SLOTS = 2 / OWN_QUERIES;  // likewise

struct Args {
  Latents latents;
  Handover handover;
  Result result;
};

using Values = u8[SLICE_SLABS][SLAB_BYTES];

// A tile's slice before it is widened. Loads into registers would each wait for a line of L1, which has too few.
struct Codes {
  u8 codes[TILE][SLICE];
  u32 scales[TILE][MIXED ? 2 : 4];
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

// The block's last slab may come from the 16-bit values that end a MIXED latent.
constexpr int MIXED_CODES = LATENT_DIM - 64, LAST_SLAB_DIM = SLICE / SLICE_SLABS;
DEVICE int first_dim() { return blockIdx.x * SLICE; }
DEVICE bool ends_in_values() { return MIXED && first_dim() + SLICE > MIXED_CODES; }

// Starts copying up to BYTES from the `address` of each of a warp's tokens. `to(pass, line)` is the place of the lane's
// piece. They are read for the last time, and must not push later tiles out of L2.
template <int BYTES, class To>
DEVICE void copy_slices(const u8* address, Place own, To to, u32 bytes = BYTES) {
  const u32 present = Lanes::present(own) >> lane_id() / 8, within = lane_id() % 8 * 16;
#pragma unroll
  for (int pass = 0; pass < Lanes::PASSES; pass++) {
    const u8* from = reinterpret_cast<const u8*>(Lanes::of_token(pass, u64(address))) + within;
#pragma unroll
    for (int line = 0; line < ceil_div(BYTES, 128); line++)
      if (within < bytes) copy_once(to(pass, line), from + 128 * line, present >> 4 * pass & 1);
  }
}

// Where the parts of a lane's token are.
struct Token {
  Place place;
  const u8 *latent, *scale, *rope;

  DEVICE Token(const Latents& latents, const Columns& columns, int tile, Place own) : place(own) {
    latents.with_source(columns, tile, [&](const auto& source, const Span&, int) {
      latent = source.at(source.k, own), scale = source.at(source.scale, own), rope = source.at(source.rope, own);
    });
  }

  DEVICE void copy_codes(Codes& to) const {
    const auto piece = [&](int pass, int) { return to.codes[token_in(pass)] + lane_id() % 8 * 16; };
    copy_slices<SLICE>(latent + first_dim(), place, piece, SLICE - ends_in_values() * LAST_SLAB_DIM);
    if (lane_id() < Lanes::TOKENS)
      copy_async<sizeof(to.scales[0])>(to.scales[Lanes::first_token() + lane_id()], scale, place.present());
    commit_copies();
  }

  // All of the slice, or the end of a MIXED one.
  DEVICE void copy_values(Values& to) const {
    const auto piece = [&](int pass, int line) { return to[MIXED ? SLICE_SLABS - 1 : line] + Lanes::own_piece(pass); };
    if (MIXED) copy_slices<2 * LAST_SLAB_DIM>(rope + 2 * max(first_dim() - MIXED_CODES, 0), place, piece);
    else copy_slices<2 * SLICE>(latent + 2 * first_dim(), place, piece);
    commit_copies();
  }
};

// A lane's share of `Codes`, which makes room for the next. Unless the latent is MIXED, a lane's codes are adjacent,
// which shuffles two slabs.
struct Taken {
  struct alignas(8 * SLICE_SLABS) Piece {
    uint2 by_slab[SLICE_SLABS];
  } pieces[Lanes::PASSES];
  u32 scales[Lanes::PASSES];

  DEVICE explicit Taken(const Codes& from) {
    const u32 own = lane_id() % min(SLICE / 8, 8);
    wait_copies<0>();
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < Lanes::PASSES; pass++) {
      const u8* codes = from.codes[token_in(pass)];
      if (!MIXED) pieces[pass] = reinterpret_cast<const Piece*>(codes)[own];
#pragma unroll
      for (int slab = 0; MIXED && slab < SLICE_SLABS; slab++)
        pieces[pass].by_slab[slab] = reinterpret_cast<const uint2*>(codes)[8 * slab + own];
      scales[pass] = from.scales[token_in(pass)][first_dim() / (MIXED ? 256 : 128)];
    }
    __syncwarp();
  }

  DEVICE void widen_into(Values& slabs) const {
#pragma unroll
    for (int slab = 0; slab < SLICE_SLABS; slab++) {
      if (slab == SLICE_SLABS - 1 && ends_in_values()) break;
      const u32 shift = (first_dim() / 64 + slab) % 4 * 8;
#pragma unroll
      for (int pass = 0; pass < Lanes::PASSES; pass++) {
        const float scale = MIXED ? unpack_e8m0(scales[pass] >> shift & 0xff) : __uint_as_float(scales[pass]);
        const uint2 x = pieces[pass].by_slab[slab];
        *reinterpret_cast<uint4*>(slabs[slab] + Lanes::own_piece(pass)) = Lanes::widen(x.x, x.y, scale);
      }
    }
  }
};

DEVICE void load(const Latents& latents, Shared& shared, const Columns& columns, int rounds, int own) {
  Lanes gather;
  const auto look_up = [&](int round) {
    return gather.look_up(latents, blockIdx.z, columns, ROUND * round + own, ROUND);
  };
  const auto token = [&](int round, Place place) { return Token(latents, columns, ROUND * round + own, place); };
  look_up(-2), look_up(-1);
  Place next;
  if (QUANTISED && rounds) token(0, next = look_up(0)).copy_codes(shared.codes[own]);
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
    const Place place = QUANTISED ? next : look_up(round);
    const u32 slot = round % SLOTS;
    const auto wait_for_slot = [&] { shared.released[slot].wait(round / SLOTS % 2 ^ 1); };
    Values& values = shared.values[slot][own];
    if constexpr (QUANTISED) {
      next = look_up(round + 1);
      const Taken taken(shared.codes[own]);
      if (round + 1 < rounds) token(round + 1, next).copy_codes(shared.codes[own]);
      wait_for_slot();
      if (ends_in_values()) token(round, place).copy_values(values);
      taken.widen_into(values);
    } else {
      wait_for_slot(), token(round, place).copy_values(values);
    }
    if (!QUANTISED || ends_in_values()) wait_copies<0>();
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
  OwnWeights weights[ROUND];
  for (int round = 0; ROUND * round < tiles; round++) {
    const int slot = round % SLOTS, count = tiles - ROUND * round;
    shared.loaded[slot].wait(round / SLOTS % 2);
    float2 decays[ROUND];
    bool is_plain = count >= ROUND;
#pragma unroll
    for (int i = 0; i < ROUND; i++) {
      const Handover::Tile& tile = shared.weights[round % WEIGHT_SLOTS][i];
      weights[i].take(tile.words, tile.alone);
      if (i >= count) weights[i].forget();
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
  for (int i = 0; i < SLICE / 2; i++) ordered[i] = sums[SLICE_SLABS > 1 && !MIXED ? 4 * held_piece(i / 4) + i % 4 : i];
  write_slice(args.result, softmax, ordered);
}

extern "C" __global__ __launch_bounds__(ALL_THREADS, 1) void mla_sums(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < SLOTS) shared.loaded[threadIdx.x].init(4 * ROUND + 1), shared.released[threadIdx.x].init(4);
  fence_async_proxy();
  // Only the weights are waited for. The first pass has waited for all else before it let this one start.
  const Columns columns = args.latents.columns({blockIdx.z, 0, TO_THE_END}, shared.scratch, [] {});
  if (args.latents.has_long_window(blockIdx.z)) return wait_for_earlier_kernel();
  const int tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  if (role < ROUND) {
    shrink_registers<72>();
    load(args.latents, shared, columns, ceil_div(tiles, ROUND), role);
  } else {
    grow_registers<192>();
    sum(args, shared, tiles);
  }
}
