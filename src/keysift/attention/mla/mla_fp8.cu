// Sparse MLA for 64 heads of one row after another, with products in fp8, on latents from stage_latents.cu. One
// warpgroup gathers tiles of tokens, one turns them into weights, and two sum them. See docs/kernels/mla.md.
#include "attention/mla/fp8_sums.cuh"
#include "attention/mla/fp8_weights.cuh"
#include "attention/mla/gather.cuh"
#include "device/afresh.cuh"
#include "device/ring.cuh"

constexpr int STAGES = 5, CODE_SLABS = LATENT_DIM / TILE_ROW_BYTES;
constexpr int THREADS = 4 * WARPGROUP, WARPS = WARPGROUP / 32;
constexpr int TOKEN_BYTES = LATENT_DIM + TILE_ROW_BYTES;  // staging.py lays codes and rope side by side, with no gaps

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Result result;
  const int* listed_rows;
};

// A block's tiles count on from row to row, and each row has at least one.
struct Shared {
  u8 stages[STAGES][CODE_SLABS + 1][SLAB_BYTES];  // the last slab holds the rope dimensions, and then the weights
  u8 query_rope[SLAB_BYTES];
  alignas(16) float scales[STAGES][TILE];  // 0 for a token that is not there
  alignas(8) float decays[STAGES][HEADS], factors[STAGES][HEADS];
  int ends_row[STAGES];
  Barrier loaded[STAGES], weighed[STAGES], released[STAGES];
  Columns columns[WARPS];
  int scratch[2][WARPS];
};
static_assert(sizeof(Shared) <= 227 << 10);

using Step = RingStep<STAGES>;

enum Named { SCORERS = 1 };

DEVICE void finish(const Result& result, Softmax softmax, u32 row, float* factors) {
  softmax.gather();
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const u32 head = Turns::first_head() + own_head(r);
    if (lane_id() % 4 || head >= result.heads) continue;
    factors[own_head(r)] = result.factor(head, softmax.peak[r], softmax.total[r]);
    result.store_lse(row, head, softmax.peak[r], softmax.total[r]);
  }
}

DEVICE void score_row(const Args& args, Shared& shared, u32 row, Step& step) {
  u32 queries[LATENT_DIM / 8];
  Weigher weigher;
#pragma unroll
  for (int r = 0; r < 2; r++, step = step.next()) {
    const QueryStage& stage = reinterpret_cast<QueryStage&>(shared.stages[step.stage]);
    shared.loaded[step.stage].wait(step.parity);
    weigher.outer[r] = args.scaling.outer * take_query(stage, r, queries, shared.query_rope);
    shared.weighed[step.stage].arrive_as_warp();
    if (lane_id() % 16 == 0) shared.released[step.stage].arrive();  // in the place of the summers
  }
  pin(queries);
  shared.loaded[step.stage].wait(step.parity);
  fence_async_proxy();
  sync_named(SCORERS, WARPGROUP);

  for (bool is_first = true;; step = step.next(), is_first = false) {
    const Descriptor keys = describe(shared.stages[step.stage]), query_rope = describe(shared.query_rope);
    const float2 two = reinterpret_cast<const float2*>(shared.scales[step.stage])[lane_id()];
    const float first = shared.scales[step.stage][0];
    const bool last = shared.ends_row[step.stage];
    const OwnScales scales(shared.scales[step.stage]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < LATENT_DIM / 32; i++)
      wgmma<Operand::e4m3>(weigher.dots, queries + 4 * i, keys + (i / 4 * SLAB_BYTES + i % 4 * 32), i);
    wgmma_fence();  // products of another shape need it
#pragma unroll
    for (int i = 0; i < 4; i++)
      wgmma<Operand::bf16>(weigher.dots, query_rope + 32 * i, keys + (CODE_SLABS * SLAB_BYTES + 32 * i));
    wgmma_commit();
    const bool ends_row = __any_sync(ALL_LANES, last), has_gaps = __any_sync(ALL_LANES, fminf(two.x, two.y) == 0);
    const bool shares_scale = __all_sync(ALL_LANES, (two.x == first) & (two.y == first) & (first != 0));
    if (!ends_row) shared.loaded[step.next().stage].wait(step.next().parity);  // so that one fence serves both
    wgmma_wait<0>();
    pin(weigher.dots);

    if (!shares_scale) scales.apply(weigher.dots, has_gaps);
    sync_named(SCORERS, WARPGROUP);  // all four warps have read the rope slab
    u8* slab = shared.stages[step.stage][CODE_SLABS];
    if (shares_scale) weigher.weigh(SharedScale{first}, slab, shared.decays[step.stage], is_first);
    else weigher.weigh(scales, slab, shared.decays[step.stage], is_first);
    fence_async_proxy();
    if (ends_row) break;
    shared.weighed[step.stage].arrive_as_warp();
  }
  finish(args.result, weigher.softmax, row, shared.factors[step.stage]);
  shared.weighed[step.stage].arrive_as_warp();
  step = step.next();
}

using Lanes = Gather<WARPS>;

DEVICE void request(const Latents& latents, Shared& shared, int stage, Place own, bool ends_row) {
  const int own_token = own.present() ? own.page * PAGE_DIVISOR + own.slot : -1;
#pragma unroll
  for (int pass = 0; pass < Lanes::PASSES; pass++) {
    const int token = __shfl_sync(ALL_LANES, own_token, 4 * pass + lane_id() / 8);
    const u8* from = latents.k.base + (max(token, 0) * TOKEN_BYTES + threadIdx.x % 8 * 16);
    u8* to = Lanes::own_piece(shared.stages[stage][0], pass);
#pragma unroll
    for (int slab = 0; slab <= CODE_SLABS; slab++) copy_async(to + slab * SLAB_BYTES, from + 128 * slab, token >= 0);
  }
  const float* scale = reinterpret_cast<const float*>(latents.scale.base) + max(own_token, 0);
  if (lane_id() < Lanes::TOKENS)
    copy_async<4>(&shared.scales[stage][Lanes::first_token() + lane_id()], scale, own.present());
  if (threadIdx.x % WARPGROUP == 0) shared.ends_row[stage] = ends_row;
  shared.loaded[stage].arrive_after_copies(), shared.loaded[stage].arrive_as_warp();
}

// Heads that do not exist repeat the last.
DEVICE void request_queries(const Args& args, Shared& shared, int stage, u32 row, int r) {
#pragma unroll
  for (int pass = 0; pass < 2; pass++) {
    const u32 warp = warp_id() % WARPS, in_warp = 4 * pass + lane_id() / 8;
    const u32 head = min(Turns::first_head() + 16 * warp + 8 * r + in_warp, u32(args.result.heads) - 1);
    const u16* from = static_cast<u16*>(args.q.data) + args.q.offset(row, head) + lane_id() % 8 * 8;
    auto& to = reinterpret_cast<QueryStage&>(shared.stages[stage]);
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      copy_async(to[slab] + swizzled(8 * warp + in_warp, lane_id() % 8), from + 64 * slab);
  }
  shared.loaded[stage].arrive_after_copies(), shared.loaded[stage].arrive_as_warp();
}

DEVICE void load(const Args& args, Shared& shared, const Turns& turns) {
  const Latents& latents = args.latents;
  Columns& columns = shared.columns[warp_id() % WARPS];
  Step step;
  for (u32 turn = 0; turns.has(turn); turn++) {
    const u32 row = turns.row(turn);
    latents.prefetch_lookups(row);
#pragma unroll 1
    for (int r = 0; r < 2; r++, step = step.next()) {
      shared.released[step.stage].wait(step.parity ^ 1);
      request_queries(args, shared, step.stage, row, r);
    }
    const Columns found = latents.columns<OwnWarpgroup>({row, 0, TO_THE_END}, shared.scratch[turn % 2], [] {});
    if (lane_id() == 0) columns = found;
    __syncwarp();
    const int tiles = __shfl_sync(ALL_LANES, max(found.tiles(), 1u), 0);
    Lanes gather;
#pragma unroll 1
    for (int tile = -2; tile < tiles; tile++) {
      const Place place = gather.look_up(latents, row, columns, tile);
      if (tile < 0) continue;
      shared.released[step.stage].wait(step.parity ^ 1);
      request(latents, shared, step.stage, place, tile + 1 == tiles);
      step = step.next();
    }
  }
  commit_copies();
  wait_copies<0>();
}

DEVICE void sum_row(const Result& result, Shared& shared, u32 row, Step& at) {
  Sums sums = {};
  for (at = at.next().next();; at = at.next()) {  // past the queries
    shared.loaded[at.stage].wait(at.parity);
    const bool ends_row = shared.ends_row[at.stage];
    shared.weighed[at.stage].wait(at.parity);
    rescale(sums, shared.decays[at.stage]);
    add_tile(sums, shared.stages[at.stage][0], shared.stages[at.stage][CODE_SLABS]);
    if (__any_sync(ALL_LANES, ends_row)) break;  // the vote shows that it is uniform
    shared.released[at.stage].arrive_as_warp();
  }
  write(result, row, shared.factors[at.stage], sums);
  shared.released[at.stage].arrive_as_warp();
  at = at.next();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_fp8(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < STAGES) {
    shared.loaded[threadIdx.x].init(WARPS * 33);
    shared.weighed[threadIdx.x].init(WARPS);
    shared.released[threadIdx.x].init(2 * WARPS);
  }
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Turns turns{args.latents.rows, args.listed_rows};
  __syncthreads();

  if (role == 3) {
    shrink_registers<32>();
    load(args, shared, turns);
  } else if (role == 2) {
    grow_registers<144>();
    Step step;
    for (u32 turn = 0; turns.has(turn); turn++) score_row(args, afresh(shared), turns.row(turn), step);
  } else {
    grow_registers<168>();
    Step step;
    for (u32 turn = 0; turns.has(turn); turn++) sum_row(args.result, shared, turns.row(turn), step);
  }
}
