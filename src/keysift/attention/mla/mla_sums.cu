// The second of the two passes of passes.cuh: one slice of the dimensions of 64 heads, summed over a whole row. It goes
// in rounds of four tiles, as one warpgroup would spend a single tile's time on waiting. Four more load a tile each.
#include "attention/mla/passes.cuh"

constexpr int SLICE_SLABS = SLICE / 64;  // the macro is 64 or 128 dimensions
constexpr int STEPS = TILE / 16;
constexpr int ROUND = 4, ALL_THREADS = (ROUND + 1) * WARPGROUP;

struct Args {
  Latents latents;
  Handover handover;
  Result result;
};

// For two rounds.
struct Shared {
  u8 values[2][ROUND][SLICE_SLABS][SLAB_BYTES];
  Handover::Tile weights[2][ROUND];
  Barrier loaded[2], released[2];
  int scratch[ALL_THREADS / 32];
};
static_assert(sizeof(Shared) <= 227 << 10);

using Lanes = Gather<WARPGROUP / 32>;

// A lane's share of one tile's slice, on its way from memory.
struct Slice {
  static constexpr int BYTES = SLICE * (QUANTISED ? 1 : 2);  // of a token

  uint4 pieces[Lanes::PASSES][QUANTISED ? 1 : SLICE_SLABS];
  float own_scale = 0;

  static DEVICE const u8* start(const Latents& latents, Place own) {
    return latents.at(latents.k, own) + blockIdx.x * BYTES;
  }

  DEVICE Slice(const Latents& latents, Place own) {
    constexpr int PIECE_BYTES = QUANTISED ? 8 * SLICE_SLABS : 16;
    const u64 address = u64(start(latents, own));
    const u32 present = Lanes::present(own) >> lane_id() / 8;
    if (QUANTISED && own.present())
      own_scale = __ldg(reinterpret_cast<const float*>(latents.at(latents.scale, own)) + blockIdx.x * SLICE / 128);
#pragma unroll
    for (int pass = 0; pass < Lanes::PASSES; pass++) {
      const u8* from = reinterpret_cast<const u8*>(Lanes::of_token(pass, address)) + threadIdx.x % 8 * PIECE_BYTES;
#pragma unroll
      for (int i = 0; i < (QUANTISED ? 1 : SLICE_SLABS); i++)
        pieces[pass][i] = Lanes::Held::read<PIECE_BYTES>(from + 128 * i, present >> 4 * pass & 1);
    }
  }

  DEVICE void store(u8 (&slabs)[SLICE_SLABS][SLAB_BYTES]) const {
#pragma unroll
    for (int pass = 0; pass < Lanes::PASSES; pass++) {
      const float scale = QUANTISED ? Lanes::of_token(pass, own_scale) : 0;
#pragma unroll
      for (int slab = 0; slab < SLICE_SLABS; slab++) {
        const uint4 x = pieces[pass][QUANTISED ? 0 : slab];
        *reinterpret_cast<uint4*>(slabs[slab] + Lanes::own_piece(pass)) =
            QUANTISED ? Lanes::widen(slab ? x.z : x.x, slab ? x.w : x.y, scale) : x;
      }
    }
  }
};

DEVICE void load(const Latents& latents, Shared& shared, const Columns& columns, int rounds, int own) {
  Lanes gather;
#pragma unroll 1
  for (int round = -2; round < rounds; round++) {
    const Place place = gather.look_up(latents, blockIdx.z, columns, ROUND * round + own, ROUND);
    if (round < 0) continue;
    const Slice slice(latents, place);
    shared.released[round & 1].wait(round >> 1 & 1 ^ 1);
    // Only many rows, whose slices are the wider, outgrow L2.
    if (const Place next = gather.place(latents, columns, ROUND * (round + 1) + own); SLICE > 64 && next.present())
      prefetch_line(Slice::start(latents, next) + lane_id() / Lanes::TOKENS * (Slice::BYTES - 1));
    slice.store(shared.values[round & 1][own]);
    shared.loaded[round & 1].arrive_as_warp();
  }
}

template <int R>
DEVICE void write(const Result& result, const Softmax& softmax, float (&sums)[SLICE / 2]) {
  const Destination to = Destination::of(result, blockIdx.z, blockIdx.y * HEADS, R);
  const float factor = to.finish(softmax.peak[R], softmax.total[R], blockIdx.x == 0);
  store_sums<R>(result, sums, to.row, to.head, blockIdx.x * SLICE, factor, to.exists);
}

DEVICE void sum(const Args& args, Shared& shared, int tiles) {
  const auto request = [&](int round) {
    const int bytes = min(tiles - ROUND * round, ROUND) * int(sizeof(Handover::Tile));
    if (threadIdx.x % WARPGROUP || bytes <= 0) return;
    shared.loaded[round & 1].arrive_expecting(bytes);
    copy_bulk_once(shared.weights[round & 1], &args.handover[ROUND * round], bytes, shared.loaded[round & 1]);
  };
  wait_for_earlier_kernel();
  let_next_kernel_start();
  request(0), request(1);

  Softmax softmax;
  float sums[SLICE / 2] = {};
  for (int round = 0; ROUND * round < tiles; round++) {
    const int slot = round & 1, count = tiles - ROUND * round;
    shared.loaded[slot].wait(round >> 1 & 1);
    Weights weights[ROUND];
    float2 decays[ROUND];
    bool is_plain = count >= ROUND;
#pragma unroll
    for (int i = 0; i < ROUND; i++) {
      weights[i] = shared.weights[slot][i].get();
      if (i >= count) weights[i].alone = {};
      decays[i] = weights[i].join(softmax), is_plain &= decays[i].x == 1 && decays[i].y == 1;
    }
    fence_async_proxy();
    is_plain = !any_named(SCORERS, WARPGROUP, !is_plain);
    request(round + 2);
    const auto add = [&](int first, int stop) {
      pin(sums);
#pragma unroll
      for (int i = first; i < stop; i++) pin(weights[i].words);
      wgmma_fence();
#pragma unroll
      for (int at = first * STEPS; at < stop * STEPS; at++)
        wgmma<TYPE, true>(sums, weights[at / STEPS].words + at % STEPS * 4,
                          describe(shared.values[slot][at / STEPS], SLAB_BYTES) + at % STEPS * 16 * TILE_ROW_BYTES);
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

  softmax.gather();
  float ordered[SLICE / 2];
#pragma unroll
  for (int i = 0; i < SLICE / 2; i++) ordered[i] = sums[SLICE_SLABS > 1 ? 4 * held_piece(i / 4) + i % 4 : i];
  write<0>(args.result, softmax, ordered), write<1>(args.result, softmax, ordered);
}

extern "C" __global__ __launch_bounds__(ALL_THREADS, 1) void mla_sums(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < 2) shared.loaded[threadIdx.x].init(4 * ROUND + 1), shared.released[threadIdx.x].init(4);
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
