// MLA for HEADS heads of one row on a GPU with no wgmma, with HEADS 16, 32 or 64. Such a GPU has room for the queries
// and one stage, so its eight warps all take each step in turn. See docs/kernels/mla.md.
#include "attention/mla/gather.cuh"
#include "device/cache_hints.cuh"
#include "device/fragments.cuh"
#include "device/lanes.cuh"
#include "device/mma.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int HEAD_SLAB_BYTES = HEADS * TILE_ROW_BYTES;
// A team of warps loads some of a tile's tokens, and each of them then finds those tokens' logits for 16 heads.
constexpr int TEAM_WARPS = HEADS / 16, TEAMS = WARPS / TEAM_WARPS, TEAM_TOKENS = TILE / TEAMS;
static_assert(RUN_ROWS == 1);

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Segments segments;
};

struct Shared {
  Stage stage;
  u8 queries[SLABS][HEAD_SLAB_BYTES];
  u8 weights[HEAD_SLAB_BYTES];
  float by_team[TEAMS][HEADS];
  float by_head[HEADS];  // a tile's decays, and at last the peaks
  u32 present[WARPS];  // words, since a search for races cannot tell the bytes of one apart
  int scratch[WARPS];
  Share share;
};

enum Named { FIRST_HALF_READ = 1, FIRST_TEAM };

DEVICE int team() { return warp_id() / TEAM_WARPS; }
DEVICE int head_of(int r) { return warp_id() % TEAM_WARPS * 16 + 8 * r + lane_id() / 4; }

// The softmax of a thread's two heads. All teams have the same peaks.
struct Weigher {
  Softmax softmax;

  // Two sums for each product keep a lone one from waiting on itself.
  DEVICE static void multiply(float (&dots)[TEAM_WARPS][4], const Shared& shared) {
    const int head = warp_id() % TEAM_WARPS * 16 + lane_id() % 16, token = team() * TEAM_TOKENS + lane_id() % 8;
    float odd[TEAM_WARPS][4] = {};
#pragma unroll
    for (int step = 0; step < 2 * (ROPE_SLAB + ROPE); step++) {
      const int slab = step / 2, piece = step % 2 * 4;
      u32 queries[2][4], keys[4];
#pragma unroll
      for (int i = 0; i < 2; i++)
        load_matrices(queries[i], shared.queries[0] + swizzled(head, piece + 2 * i + lane_id() / 16),
                      slab * HEAD_SLAB_BYTES);
#pragma unroll
      for (int i = 0; i < TEAM_WARPS; i++) {
        load_matrices(keys, shared.stage[0] + swizzled(token, piece + lane_id() / 8),
                      slab * SLAB_BYTES + swizzled(8 * i, 0));
        mma<TYPE>(dots[i], queries[0], keys[0], keys[1]);
        mma<TYPE>(odd[i], queries[1], keys[2], keys[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * TEAM_WARPS; i++) dots[i / 4][i % 4] += odd[i / 4][i % 4];
  }

  // Writes the tile's weights and decays, and ends with the block's barrier.
  DEVICE void weigh(Shared& shared, const Scaling& scaling) {
    float dots[TEAM_WARPS][4] = {}, tops[2] = {minus_infinity(), minus_infinity()};
    multiply(dots, shared);
#pragma unroll
    for (int i = 0; i < 4 * TEAM_WARPS; i++) {
      float& dot = dots[i / 4][i % 4];
      const bool seen = shared.present[team() * TEAM_WARPS + i / 4] >> (lane_id() % 4 * 2 + i % 2) & 1;
      dot = seen ? __fmul_rn(capped(dot, scaling.inner), scaling.outer) : minus_infinity();
      tops[row_of(i)] = fmaxf(tops[row_of(i)], dot);
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
      for (int step = 1; step < 4; step *= 2) tops[r] = fmaxf(tops[r], __shfl_xor_sync(ALL_LANES, tops[r], step));
      if (lane_id() % 4 == 0) shared.by_team[team()][head_of(r)] = tops[r];
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; r++) {
#pragma unroll
      for (const auto& other : shared.by_team) tops[r] = fmaxf(tops[r], other[head_of(r)]);
      float &peak = softmax.peak[r], &total = softmax.total[r];
      const float decay = raise_peak(peak, tops[r]);
      if (team() == 0 && lane_id() % 4 == 0) shared.by_head[head_of(r)] = decay;
      total = __fmul_rn(total, decay);
#pragma unroll
      for (int i = 0; i < TEAM_WARPS; i++) {
        const float even = fast_exp2(dots[i][2 * r] - peak), odd = fast_exp2(dots[i][2 * r + 1] - peak);
        u8* piece = shared.weights + swizzled(head_of(r), team() * TEAM_WARPS + i);
        reinterpret_cast<u32*>(piece)[lane_id() % 4] = pack_operand(even, odd), total += even + odd;
      }
    }
    __syncthreads();
  }

  // Hands the totals and the peaks to the whole block.
  DEVICE void publish(Shared& shared) {
    softmax.gather();
#pragma unroll
    for (int r = 0; r < 2; r++) {
      if (lane_id() % 4 == 0) shared.by_team[team()][head_of(r)] = softmax.total[r];
      if (lane_id() % 4 == 0 && team() == 0) shared.by_head[head_of(r)] = softmax.peak[r];
    }
    __syncthreads();
  }
};

// A warp's 64 dimensions of every head.
struct Sums {
  float values[TEAM_WARPS][32] = {};

  DEVICE void shrink(const Shared& shared) {
#pragma unroll
    for (int i = 0; i < TEAM_WARPS; i++)
      rescale(values[i], {shared.by_head[16 * i + lane_id() / 4], shared.by_head[16 * i + 8 + lane_id() / 4]});
  }

  DEVICE void add(const Shared& shared, int first_token) {
    u32 weights[TEAM_WARPS][4], latents[4];
#pragma unroll
    for (int i = 0; i < TEAM_WARPS; i++)
      load_matrices(weights[i], shared.weights + swizzled(lane_id() % 16, first_token / 8 + lane_id() / 16),
                    swizzled(16 * i, 0));
#pragma unroll
    for (int piece = 0; piece < 8; piece += 2) {
      const u32 held = held_piece(8 * warp_id() + piece + lane_id() / 16);
      load_matrices<true>(latents, shared.stage[held / 8] + swizzled(lane_id() % 16, held % 8),
                          swizzled(first_token, 0));
#pragma unroll
      for (int i = 0; i < 2 * TEAM_WARPS; i++) {
        auto& sums = reinterpret_cast<float(&)[4]>(values[i / 2][4 * (piece + i % 2)]);
        mma<TYPE>(sums, weights[i / 2], latents[i % 2 * 2], latents[i % 2 * 2 + 1]);
      }
    }
  }

  template <int R>
  DEVICE void write(const Shared& shared, const Result& result, i64 row, int first_head) {
#pragma unroll
    for (int i = 0; i < TEAM_WARPS; i++) {
      const int own = 16 * i + 8 * R + lane_id() / 4, head = min(first_head + own, int(result.heads) - 1);
      const bool wanted = first_head + own < result.heads;
      float total = 0;
#pragma unroll
      for (const auto& totals : shared.by_team) total += totals[own];
      if (wanted && threadIdx.x < 32 && lane_id() % 4 == 0) result.store_lse(row, head, shared.by_head[own], total);
      store_sums<R>(result, values[i], row, head, 64 * warp_id(),
                    result.factor(head, shared.by_head[own], total), wanted);
    }
  }
};

// The next tile comes as far as L2 during the logits. Its codes then wait in registers; 16 bits would not fit.
struct Loader {
  const Latents& latents;
  const Columns& columns;
  u32 row;
  Gather<WARPS> gather;
  Gather<WARPS>::Held held[Gather<WARPS>::PASSES];
  Place place;

  DEVICE void look_up(int tile) { place = gather.look_up(latents, row, columns, tile); }

  // Four lanes share each token.
  DEVICE void prefetch(int tile) const {
    latents.with_source(columns, tile, [&](const auto& source, const Span&, int) {
      if (!place.present()) return;
      const int quarter = lane_id() / 8, last = (QUANTISED ? MIXED ? 448 : 512 : 1024) - 1;
      const u8* latent = source.at(source.k, place);
      prefetch_line(latent + 128 * quarter);
      if (!QUANTISED) prefetch_line(latent + 512 + 128 * quarter);
      const u8* rest = QUANTISED && quarter ? source.at(source.scale, place) : latent + last;
      prefetch_line((ROPE || MIXED) && quarter >= 2 ? source.at(source.rope, place) + quarter % 2 * 127 : rest);
    });
  }

  DEVICE void hold(int tile) {
    if constexpr (!QUANTISED) return;
    const auto copies = gather.aim(latents, columns, tile, place);
#pragma unroll
    for (int pass = 0; pass < gather.PASSES; pass++) held[pass].load(copies.tokens[pass]);
  }

  DEVICE void fill(Shared& shared, int tile) {
    const u32 present = gather.present(place);
    if (lane_id() == 0) shared.present[warp_id()] = present;
    if constexpr (QUANTISED) {
#pragma unroll
      for (int pass = 0; pass < gather.PASSES; pass++) held[pass].store(shared.stage, pass);
    } else {
      gather.aim(latents, columns, tile, place).start(shared.stage);
      commit_copies();
    }
  }
};

DEVICE void attend(const Args& args, Shared& shared, const Segment& segment, int first_head) {
  const u32 heads = args.segments.whole.heads, row = segment.row;
  const Columns columns = args.latents.columns(segment, shared.scratch, [&] {
    if (threadIdx.x >= WARPGROUP) return;
    copy_queries<HEADS>(args.q, row, first_head, heads, heads, shared.queries[0], shared.queries[ROPE_SLAB]);
    commit_copies();
  });
  const int tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  Loader loader{args.latents, columns, row};
#pragma unroll 1
  for (int tile = -2; tile <= 0; tile++) loader.look_up(tile);
  loader.hold(0), loader.fill(shared, 0);
  wait_copies<0>();
  __syncthreads();

  Weigher weigher;
  Sums sums;
  for (int tile = 0; tile < tiles; tile++) {
    const bool has_next = tile + 1 < tiles;
    loader.look_up(tile + 1), loader.prefetch(tile + 1);
    weigher.weigh(shared, args.scaling);
    loader.hold(tile + 1);
    sums.shrink(shared);
    // The stage's first half is filled again while the second is still read.
    const bool is_early = warp_id() < WARPS / 2;
    sums.add(shared, 0), sums.add(shared, 16);
    is_early ? sync_named(FIRST_HALF_READ, THREADS) : arrive_named(FIRST_HALF_READ, THREADS);
    if (is_early && has_next) loader.fill(shared, tile + 1);
    sums.add(shared, 32), sums.add(shared, 48);
    __syncthreads();
    if (!is_early && has_next) loader.fill(shared, tile + 1);
    wait_copies<0>();
    if constexpr (TEAM_WARPS > 1) sync_named(FIRST_TEAM + team(), 32 * TEAM_WARPS);
    else __syncwarp();
  }
  weigher.publish(shared);
  sums.write<0>(shared, args.segments.result(segment), segment.target, first_head);
  sums.write<1>(shared, args.segments.result(segment), segment.target, first_head);
}

// A BALANCED grid is blocks of heads x shares. Any other is rows x parts x blocks of heads, on one axis.
extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_ampere(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const u32 head_blocks = ceil_div(u32(args.segments.whole.heads), u32(HEADS)), parts = args.latents.parts;
  const int first_head = blockIdx.x % head_blocks * HEADS;
  wait_for_earlier_kernel();
  if (!BALANCED) let_next_kernel_start();
  if constexpr (BALANCED) {
    args.segments.find(shared.share, shared.scratch, args.latents.rows);
    if (warp_id() == 0) args.segments.let_merge_start(shared.share, args.latents.rows);
    for (u32 row = shared.share.begin.unit; shared.share.reaches(row); row++)
      attend(args, shared, Segments::of(shared.share, row), first_head);
  } else {
    const u32 row = blockIdx.x / head_blocks / parts, part = blockIdx.x / head_blocks % parts;
    attend(args, shared, args.latents.part_of(row, part, part), first_head);
  }
}
