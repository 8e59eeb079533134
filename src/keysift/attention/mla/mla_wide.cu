// MLA for 64 queries of one run of rows. One warpgroup holds them in registers, and turns each tile of tokens into
// weights. Two more each sum half of the dimensions, and gather the tiles. See docs/kernels/mla.md.
#include "attention/finite.cuh"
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
  Segments segments;
  i64 wave;  // the blocks that run at once
};

struct Shared {
  Stage stages[STAGES];  // a tile's weights replace its rope slab
  u8 query_rope[SLAB_BYTES];
  u8 query_last_step[2][HEADS][16];
  float2 decays[STAGES][HEADS / 2];
  alignas(8) u8 present[STAGES][SUMMING_WARPS];
  Barrier loaded[STAGES], weighed[STAGES], released[STAGES], received;
  Share share;
  Columns columns;  // the summing warps have no registers to keep this in
  int scratch[THREADS / 32];

  DEVICE Softmax* softmaxes() { return reinterpret_cast<Softmax*>(query_rope); }  // once the last tile is scored
};
static_assert(sizeof(Shared) <= 227 << 10);

// The softmaxes and sums of half of the summing warps.
using Inbox = float4[SUMMING_WARPS / 2][1 + LATENT_DIM / 16][32];

// A BALANCED grid is blocks of queries x shares. Any other is rows x blocks of heads x parts, on one axis.
struct Work {
  u32 row, first_query;
  int tiles;

  // Shows the compiler that a warp agrees on it, so that loop counters and descriptors stay in uniform registers.
  DEVICE Work uniform() const {
    return BALANCED ? Work{__shfl_sync(ALL_LANES, row, 0), first_query, __shfl_sync(ALL_LANES, tiles, 0)} : *this;
  }
  // The first of this thread's two queries; the other is 8 further on.
  DEVICE u32 query() const { return first_query + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4; }
  DEVICE u32 queries(const Args& args) const {
    return (RUN_ROWS > 1 ? Run::at(args.latents.rows, row).rows : 1) * u32(args.segments.whole.heads);
  }
  DEVICE Segment segment(const Args& args, const Shared& shared) const {
    const u32 part = blockIdx.x % u32(args.latents.parts);
    return BALANCED ? Segments::of(shared.share, row) : args.latents.part_of(row, part, part >> PAIRED);
  }
};

enum Named { SCORERS = 1, TOTALS_READY };

DEVICE void hide_absent(float (&dots)[TILE / 2], const u8* bytes) {
  const u64 present = *reinterpret_cast<const u64*>(bytes);
  if (present == ~0ull) return;
  const u64 mine = present >> threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < TILE / 2; i++)
    if (!(mine >> column_of(i) & 1)) dots[i] = minus_infinity();
}

// The two queries of a thread may see less than their run does. This hides the rest of the tile at `position`, and
// gives whether any dot product there was not finite. It applies the soft cap too.
DEVICE bool hide_unseen(float (&dots)[TILE / 2], const Range (&ranges)[2], int position, float inner) {
  bool finite = true;
#pragma unroll
  for (int i = 0; i < TILE / 2; i++) {
    const bool seen = ranges[row_of(i)].holds(position + int(threadIdx.x % 4 * 2) + column_of(i));
    finite &= seen || fabsf(dots[i]) < -minus_infinity();
    dots[i] = seen ? capped(dots[i], inner) : minus_infinity();
  }
  return !finite;
}

// A query that sees such a latent has a dot product that is not finite either, so it still shows the fault.
DEVICE void clean(Stage& stage) {
#pragma unroll 1
  for (int at = lane_id() * 16; at < ROPE_SLAB * SLAB_BYTES; at += 32 * 16)
    keep_if_finite<TYPE>(*reinterpret_cast<uint4*>(stage[at / SLAB_BYTES] + at % SLAB_BYTES));
}

// The scorer ends early. It then asks L2 for the queries and indices of a block that is about to start.
DEVICE void prefetch_for(const Args& args, u32 block) {
  if (block >= gridDim.x || args.latents.parts > 1) return;
  const u32 heads = args.segments.whole.heads, head_blocks = ceil_div(heads, u32(HEADS)), row = block / head_blocks;
  args.latents.prefetch_lookups(row);
  if constexpr (EXTRA) args.latents.extra.prefetch_lookups(row);
  prefetch_heads<ROPE_SLAB + ROPE>(args.q, row, block % head_blocks * HEADS, heads);
}

DEVICE void score(const Args& args, Shared& shared, const Work& work) {
  // Where this lane points ldmatrix and stmatrix for the first 16 columns. Later steps flip the bits of 32 * step.
  const int matrix_row = swizzled(threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
  const int pair = threadIdx.x % WARPGROUP / 4;
  u32 queries[LATENT_DIM / 4];
  wait_copies<0>();
  sync_named(SCORERS, WARPGROUP);
#pragma unroll
  for (int step = 0; step <= HELD_STEPS; step++) {
    // The pieces are shuffled here, since in the copy each would become a request of its own.
    const u32 low = true_piece(2 * step), high = true_piece(2 * step + 1);
    const int row = high - low == 1 ? matrix_row : matrix_row ^ threadIdx.x % 32 / 16 * 48;
    load_matrices(queries + 4 * step, shared.stages[QUERY_STAGE][low / 8] + (row ^ low % 8 * 16));
  }
  store_matrices(shared.query_last_step[threadIdx.x % 32 / 16][matrix_row / TILE_ROW_BYTES], queries + 4 * HELD_STEPS);
  fence_async_proxy();
  sync_named(SCORERS, WARPGROUP);
  if (threadIdx.x % 16 == 0) shared.released[QUERY_STAGE].arrive();

  const auto range_of = [&](int i) {
    const Query query(min(work.query() + 8 * i, work.queries(args) - 1), args.segments.whole.heads);
    return args.latents.rows.range(work.row + query.row_in_run);
  };
  int2 plain_tiles;  // which all queries of the warp see whole
  if constexpr (RUN_ROWS > 1) {
    const Range low = range_of(0), high = range_of(1);
    plain_tiles.x =
        ceil_div(__reduce_max_sync(ALL_LANES, max(low.start, high.start)) - shared.columns.own().first, TILE);
    plain_tiles.y = (__reduce_min_sync(ALL_LANES, min(low.end, high.end)) - shared.columns.own().first) / TILE;
  }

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
    for (int step = 0; step < 4 * ROPE; step++)
      wgmma<TYPE>(dots, query_rope + 32 * step, keys + (ROPE_SLAB * SLAB_BYTES + 32 * step), step);
    wgmma<TYPE>(dots, describe_halves(shared.query_last_step, HEADS), keys + (7 * SLAB_BYTES + 96), ROPE);
#pragma unroll
    for (int step = 0; step < HELD_STEPS; step++) {
      wgmma<TYPE>(dots, queries + 4 * step, keys + (step / 4 * SLAB_BYTES + step % 4 * 32));
      if (step + 1 == HOLD && held) shared.weighed[last].arrive();
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(dots);

    bool meets_fault = false;
    if (RUN_ROWS > 1 && (tile < plain_tiles.x || tile >= plain_tiles.y)) {
      const int position = shared.columns.own().first + tile * TILE;
      meets_fault = hide_unseen(dots, {range_of(0), range_of(1)}, position, args.scaling.inner);
    } else {
      apply_softcap(dots, args.scaling.inner);
    }
    hide_absent(dots, shared.present[stage]);
    const float2 decay = softmax.weigh(dots, args.scaling.outer);
    if (threadIdx.x % 4 == 0) shared.decays[stage][pair] = decay;
    if (ROPE || RUN_ROWS > 1) sync_named(SCORERS, WARPGROUP);  // all four warps have read the stage
    if (RUN_ROWS > 1 && __any_sync(ALL_LANES, meets_fault)) clean(shared.stages[stage]);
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
  else if (!BALANCED) prefetch_for(args, blockIdx.x + u32(args.wave));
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
DEVICE void write(const Args& args, const Work& work, const Segment& segment, int half, float (&sums)[LATENT_DIM / 4],
                  const Softmax& softmax) {
  const Result& result = args.segments.result(segment);
  const bool exists = work.query() + 8 * R < work.queries(args);
  const auto [row_in_run, head] = Query(work.query() + 8 * R, result.heads);
  const float factor = exists ? result.factor(head, softmax.peak[R], softmax.total[R]) : 0;
  if (exists && half == 0 && threadIdx.x % 4 == 0)
    result.store_lse(segment.target + row_in_run, head, softmax.peak[R], softmax.total[R]);
  store_sums<R>(result, sums, segment.target + row_in_run, head, half * LATENT_DIM / 2, factor, exists);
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
      const Place place = gather.look_up(args.latents, work.row, shared.columns, tile);
      if (tile < 0) return;
      if (tile >= QUERY_STAGE) shared.released[stage].wait((tile - QUERY_STAGE) / STAGES % 2);
      gather.copy(args.latents, shared.columns, tile, shared.stages[stage], place);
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
  for (int i = 0; i < LATENT_DIM / 4; i++)
    ordered[i] = MIXED && half ? sums[4 * (held_piece(32 + i / 4) - 32) + i % 4] : sums[4 * held_piece(i / 4) + i % 4];
  write<0>(args, work, work.segment(args, shared), half, ordered, softmax);
  write<1>(args, work, work.segment(args, shared), half, ordered, softmax);
}

DEVICE void init_barriers(Shared& shared, bool again) {
  if (threadIdx.x >= STAGES) return;
  Barrier &loaded = shared.loaded[threadIdx.x], &weighed = shared.weighed[threadIdx.x];
  if (again) loaded.invalidate(), weighed.invalidate(), shared.released[threadIdx.x].invalidate();
  loaded.init(SUMMING_WARPS * (QUANTISED ? 1 : 33));
  weighed.init(WARPGROUP / 32);
  shared.released[threadIdx.x].init(SUMMING_WARPS);
}

// The whole block starts on its first segment from `work.row` on, if it has one.
DEVICE bool begin(const Args& args, Shared& shared, Work& work, bool scores) {
  if constexpr (BALANCED) {
    const auto is_idle = [&] { return __any_sync(ALL_LANES, work.queries(args) <= work.first_query); };
    while (RUN_ROWS > 1 && shared.share.reaches(work.row) && is_idle()) work.row++;
    if (!shared.share.reaches(work.row)) return false;
  }
  const Columns columns = args.latents.columns(work.segment(args, shared), shared.scratch, [&] {
    if (!scores) return;
    copy_queries<HEADS, false>(args.q, work.row, work.first_query, work.queries(args), args.segments.whole.heads,
                               shared.stages[QUERY_STAGE][0], shared.query_rope);
    commit_copies();
  });
  if (threadIdx.x == 0) shared.columns = columns;
  work.tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  __syncthreads();
  return true;
}

// Keeps the compiler from working out addresses ahead of the loop over segments, where they would crowd the scorer's
// descriptors out of the uniform registers.
DEVICE Shared& afresh(Shared& shared) {
  if (!BALANCED) return shared;
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(&shared), 0)));
}

DEVICE bool goes_on(const Args& args, Shared& shared, Work& work, bool scores) {
  if (!BALANCED || !shared.share.reaches(++work.row)) return false;
  __syncthreads();
  init_barriers(shared, true);
  return begin(args, shared, work, scores);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_wide(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const u32 head_blocks = ceil_div(u32(args.segments.whole.heads), u32(HEADS)), parts = args.latents.parts;
  Work work{blockIdx.x / head_blocks / parts, blockIdx.x / parts % head_blocks * HEADS};
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  init_barriers(shared, false);
  if (PAIRED && threadIdx.x == 32) {
    shared.received.init(1);
    shared.received.arrive_expecting(sizeof(Inbox));
    publish_barriers();
  }
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if constexpr (BALANCED) {
    args.segments.find(shared.share, shared.scratch, args.latents.rows);
    work = {shared.share.begin.unit, blockIdx.x * HEADS};
  }
  if (!begin(args, shared, work, role == 2)) return;

  if (role == 2) {
    grow_registers<184>();
    do score(args, afresh(shared), work.uniform());
    while (goes_on(args, shared, work, true));
  } else {
    shrink_registers<160>();
    do sum(args, shared, work.uniform(), role);
    while (goes_on(args, shared, work, false));
  }
}
