// MLA for 64 heads of one row. One warpgroup holds the queries in registers, and turns each tile of tokens into
// weights. Two more each sum half of the dimensions, and gather the tiles. See docs/kernels/mla.md.
#include "attention/mla/latents.cuh"
#include "device/fragments.cuh"
#include "device/remote.cuh"

constexpr int HEADS = 64, STAGES = 3;
constexpr int THREADS = 3 * WARPGROUP, SUMMING_WARPS = 8;
constexpr int QUERY_STAGE = STAGES - 1;  // the queries pass through it before its first tile

// The steps of 16 dimensions whose queries stay in registers. There is room for all of the latent's but one.
constexpr int HELD_STEPS = LATENT_DIM / 16 - 1;

// The sums of a tile start only when this many of the next tile's steps are under way. They then fill the tensor cores
// during that tile's softmax, and do not delay it. With codes to widen, the summing warps have no time to wait.
constexpr int HOLD = QUANTISED ? 0 : 26;

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Result result;
};

struct Shared {
  Stage stages[STAGES];  // a tile's weights replace its rope slab
  u8 query_rope[SLAB_BYTES];
  u8 query_last_step[2][HEADS][16];
  float2 decays[STAGES][HEADS / 2];
  alignas(8) u8 present[STAGES][SUMMING_WARPS];
  Barrier loaded[STAGES], weighed[STAGES], released[STAGES], received;
  Share share;
  int scratch[THREADS / 32];

  DEVICE Softmax* softmaxes() { return reinterpret_cast<Softmax*>(query_rope); }  // once the last tile is scored
};
static_assert(sizeof(Shared) <= 227 << 10);

// The softmaxes and sums of half of the summing warps.
using Inbox = float4[SUMMING_WARPS / 2][1 + LATENT_DIM / 16][32];

struct Work {
  u32 row, part, first_head;
  int tiles;

  // The first of this thread's two heads; the other is 8 further on.
  DEVICE int head() const { return first_head + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4; }
  DEVICE i64 result_row(const Args& args) const { return (part >> PAIRED) * args.latents.rows.count + row; }
};

DEVICE Work work_of(const Args& args, u32 block) {
  const u32 head_blocks = ceil_div(u32(args.result.heads), u32(HEADS)), parts = args.latents.parts;
  return {block / head_blocks / parts, block % parts, block / parts % head_blocks * HEADS};
}

enum Named { SCORERS = 1, TOTALS_READY };

DEVICE void hide_absent(float (&dots)[TILE / 2], const u8* bytes) {
  const u64 present = *reinterpret_cast<const u64*>(bytes);
  if (present == ~0ull) return;
  const u64 mine = present >> threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < TILE / 2; i++)
    if (!(mine >> column_of(i) & 1)) dots[i] = minus_infinity();
}

DEVICE void score(const Args& args, Shared& shared, const Work& work) {
  // Where this lane points ldmatrix and stmatrix for the first 16 columns. Later steps flip the bits of 32 * step.
  const int matrix_row = swizzled(threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
  const int pair = threadIdx.x % WARPGROUP / 4;
  u32 queries[LATENT_DIM / 4];
  wait_copies<0>();
  sync_named(SCORERS, WARPGROUP);
#pragma unroll
  for (int step = 0; step <= HELD_STEPS; step++)
    load_matrices(queries + 4 * step, shared.stages[QUERY_STAGE][step / 4] + (matrix_row ^ step % 4 * 32));
  store_matrices(shared.query_last_step[threadIdx.x % 32 / 16][matrix_row / TILE_ROW_BYTES], queries + 4 * HELD_STEPS);
  fence_async_proxy();
  sync_named(SCORERS, WARPGROUP);
  if (threadIdx.x % 16 == 0) shared.released[QUERY_STAGE].arrive();

  Softmax softmax;
  for (int tile = 0; tile < work.tiles; tile++) {
    const int stage = tile % STAGES, last = (tile + STAGES - 1) % STAGES;
    bool held = HOLD && tile && threadIdx.x % 32 == 0;
    if (held && !shared.loaded[stage].has_passed(tile / STAGES % 2)) shared.weighed[last].arrive(), held = false;
    __syncwarp();
    shared.loaded[stage].wait(tile / STAGES % 2);
    fence_async_proxy();
    const Descriptor keys = describe(shared.stages[stage]), query_rope = describe(shared.query_rope);
    float dots[TILE / 2];
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; step++)
      wgmma<TYPE>(dots, query_rope + 32 * step, keys + (ROPE_SLAB * SLAB_BYTES + 32 * step), step);
    wgmma<TYPE>(dots, describe_halves(shared.query_last_step, HEADS), keys + (7 * SLAB_BYTES + 96));
#pragma unroll
    for (int step = 0; step < HELD_STEPS; step++) {
      wgmma<TYPE>(dots, queries + 4 * step, keys + (step / 4 * SLAB_BYTES + step % 4 * 32));
      if (step + 1 == HOLD && held) shared.weighed[last].arrive();
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(dots);

    apply_softcap(dots, args.scaling.inner);
    hide_absent(dots, shared.present[stage]);
    const float2 decay = softmax.weigh(dots, args.scaling.outer);
    if (threadIdx.x % 4 == 0) shared.decays[stage][pair] = decay;
    sync_named(SCORERS, WARPGROUP);  // all four warps have read the rope slab
#pragma unroll
    for (int step = 0; step < TILE / 16; step++) {
      u32 weights[4];
#pragma unroll
      for (int i = 0; i < 4; i++) weights[i] = pack_operand(dots[8 * step + 2 * i], dots[8 * step + 2 * i + 1]);
      store_matrices(shared.stages[stage][ROPE_SLAB] + (matrix_row ^ step * 32), weights);
    }
    fence_async_proxy();
    if (!HOLD || tile + 1 == work.tiles) shared.weighed[stage].arrive_as_warp();
    else __syncwarp();
  }

  softmax.gather();
  if (threadIdx.x % 4 == 0) shared.softmaxes()[pair] = softmax;
  arrive_named(TOTALS_READY, THREADS);
  if (PAIRED) cluster_arrive_relaxed(), cluster_wait();
}

// The two blocks of a cluster have attended to parts of one row. Each takes the other's sums for half of its warps.
// This gives whether the warp is one of those.
DEVICE bool merge_pair(Shared& shared, float (&sums)[LATENT_DIM / 4], Softmax& softmax) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = cluster_rank();
  auto& inbox = reinterpret_cast<Inbox&>(shared.stages)[warp % (SUMMING_WARPS / 2)];
  cluster_arrive_relaxed(), cluster_wait();  // both are done with their stages
  if (warp / (SUMMING_WARPS / 2) != rank) {
    send(1 - rank, &inbox[0][lane], __builtin_bit_cast(float4, softmax), shared.received);
#pragma unroll
    for (int i = 0; i < LATENT_DIM / 4; i += 4)
      send(1 - rank, &inbox[1 + i / 4][lane], float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}, shared.received);
    return false;
  }
  shared.received.wait(0);
  const Softmax other = __builtin_bit_cast(Softmax, inbox[0][lane]);
  float mine[2], theirs[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float peak = fmaxf(softmax.peak[r], other.peak[r]);
    mine[r] = fast_exp2(softmax.peak[r] - peak), theirs[r] = fast_exp2(other.peak[r] - peak);
    softmax.peak[r] = peak, softmax.total[r] = softmax.total[r] * mine[r] + other.total[r] * theirs[r];
  }
#pragma unroll
  for (int i = 0; i < LATENT_DIM / 4; i += 4) {
    const float4 x = inbox[1 + i / 4][lane];
    const float terms[] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int j = 0; j < 4; j++) sums[i + j] = sums[i + j] * mine[row_of(j)] + terms[j] * theirs[row_of(j)];
  }
  return true;
}

template <int R>
DEVICE void write(const Args& args, const Work& work, int half, float (&sums)[LATENT_DIM / 4], const Softmax& softmax) {
  const int head = work.head() + 8 * R;
  const bool exists = head < args.result.heads;
  const float factor = exists ? args.result.factor(head, softmax.peak[R], softmax.total[R]) : 0;
  if (exists && half == 0 && threadIdx.x % 4 == 0)
    args.result.store_lse(work.result_row(args), head, softmax.peak[R], softmax.total[R]);
  store_sums<R>(args.result, sums, work.result_row(args), head, half * LATENT_DIM / 2, factor, exists);
}

DEVICE void sum(const Args& args, Shared& shared, const Work& work, int half) {
  const int pair = threadIdx.x % WARPGROUP / 4;
  Gather<SUMMING_WARPS> gather;
  const auto publish = [&](int stage, Place place) {
    const u32 present = gather.present(place);
    if (threadIdx.x % 32 == 0) shared.present[stage][threadIdx.x / 32] = present;
    if (!QUANTISED) shared.loaded[stage].arrive_after_copies(), shared.loaded[stage].arrive_as_warp();
  };
  const auto request = [&](int tile) {
    const int stage = tile % STAGES;
    if (tile < work.tiles) {
      const Place place = gather.look_up(args.latents, work.row, shared.share, tile);
      if (tile < 0) return;
      if (tile >= QUERY_STAGE) shared.released[stage].wait((tile - QUERY_STAGE) / STAGES % 2);
      gather.copy(args.latents, shared.stages[stage], place);
      publish(stage, place);
    }
    if (QUANTISED) commit_copies();
  };
  const auto dequantise = [&](int tile) {
    if (tile >= work.tiles) return;
    gather.dequantise(shared.stages[tile % STAGES]);
    shared.loaded[tile % STAGES].arrive_as_warp();
  };
#pragma unroll 1
  for (int tile = -2; tile < STAGES; tile++) {
    request(tile);
    if (QUANTISED && tile > 0) wait_copies<1>(), dequantise(tile - 1);
  }

  float sums[LATENT_DIM / 4] = {};
  for (int tile = 0; tile < work.tiles; tile++) {
    const int stage = tile % STAGES;
    shared.weighed[stage].wait(tile / STAGES % 2);
    rescale(sums, shared.decays[stage][pair]);
    const Descriptor weights = describe(shared.stages[stage][ROPE_SLAB]);
    const Descriptor values = describe(shared.stages[stage][4 * half], SLAB_BYTES);
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < TILE / 16; step++)
      wgmma<TYPE, true>(sums, weights + 32 * step, values + 16 * TILE_ROW_BYTES * step);
    wgmma_commit();
    if (QUANTISED) wait_copies<0>();
    if (QUANTISED) dequantise(tile + 2);
    wgmma_wait<0>();
    pin(sums);
    shared.released[stage].arrive_as_warp();
    request(tile + STAGES);
  }

  sync_named(TOTALS_READY, THREADS);
  Softmax softmax = shared.softmaxes()[pair];
  if (PAIRED && !merge_pair(shared, sums, softmax)) return;
  float ordered[LATENT_DIM / 4];
#pragma unroll
  for (int i = 0; i < LATENT_DIM / 4; i++) ordered[i] = sums[4 * held_piece(i / 4) + i % 4];
  write<0>(args, work, half, ordered, softmax);
  write<1>(args, work, half, ordered, softmax);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_wide(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  Work work = work_of(args, blockIdx.x);
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < STAGES) {
    shared.loaded[threadIdx.x].init(SUMMING_WARPS * (QUANTISED ? 1 : 33));
    shared.weighed[threadIdx.x].init(WARPGROUP / 32);
    shared.released[threadIdx.x].init(SUMMING_WARPS);
  }
  if (PAIRED && threadIdx.x == 32) {
    shared.received.init(1);
    shared.received.arrive_expecting(sizeof(Inbox));
    publish_barriers();
  }
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Share share = args.latents.share(work.row, work.part, shared.scratch, [&] {
    if (role != 2) return;
    u8* latent_slabs = shared.stages[QUERY_STAGE][0];
    copy_queries<HEADS>(args.q, work.row, work.first_head, args.result.heads, latent_slabs, shared.query_rope);
    commit_copies();
  });
  if (threadIdx.x == 0) shared.share = share;  // the summing warps have no registers to keep it in
  work.tiles = __shfl_sync(ALL_LANES, ceil_div(u32(share.count), u32(TILE)), 0);
  __syncthreads();

  if (role == 2) {
    grow_registers<184>();
    score(args, shared, work);
  } else {
    shrink_registers<160>();
    sum(args, shared, work, role);
  }
}
