// Attention for many rows of a sequence. A block takes 128 queries, which are the heads of one KV head in adjacent
// rows. One warpgroup loads, and two attend to 64 queries each. See docs/kernels/prefill.md.
//
// The tiles are of all that the rows see or, unless the macro INDEX_BLOCK is 0, of the union of their lists. A BALANCED
// block takes a share of a batch of draft rows, and its grid is KV heads x shares.
#include "attention/prefill/kv_ring.cuh"
#include "attention/prefill/unions.cuh"
#include "attention/segments.cuh"
#include "device/fragments.cuh"

constexpr int THREADS = 3 * WARPGROUP;
constexpr int QUERY_SLAB_BYTES = 64 * TILE_ROW_BYTES;
constexpr bool HOLDS_QUERIES = DIM <= 128;  // in registers
constexpr bool LISTED = INDEX_BLOCK > 0;
constexpr u32 BLOCK = LISTED ? INDEX_BLOCK : 1;

struct Args {
  Runs runs;
  Strided k, v;
  Floats q;
  i64 group;
  Scaling scaling;
  Segments segments;
  Unions unions;
};

struct Shared {
  Tile key_tiles[STAGES], value_tiles[STAGES];
  u8 queries[2][SLABS][QUERY_SLAB_BYTES];
  Ring keys, values;
  TokenMask hidden[STAGES][LISTED ? 32 : 1];  // from each row
  Share share;
  int scratch[THREADS / 32];
};

// Each is followed by the second warpgroup's.
enum Named { QUERIES = 1, PING_PONG = 3 };

// A LISTED block has one stretch, which is one run.
struct Listing {
  u32 stretch, kv_head, list;

  DEVICE Listing(const Args& args) {
    const u32 heads = args.runs.kv_heads, lists = args.unions.lists;
    stretch = (gridDim.x - 1 - blockIdx.x) / heads, kv_head = blockIdx.x % heads;
    list = stretch * lists + (lists > 1 ? kv_head : 0);
  }
  DEVICE int count(const Args& args) const { return args.unions.counts[list]; }
  DEVICE Run run(const Args& args) const {
    Run run = args.runs.measure<TILE>(stretch * u32(args.runs.stretch), kv_head, 0);
    run.first_tile = 0, run.tiles = __shfl_sync(ALL_LANES, ceil_div(count(args) * BLOCK, u32(TILE)), 0);
    return run;
  }
};

// Values are not read back: a result that is not finite is left to decode.cu, which reads each row's own.
DEVICE void load_listed(const Args& args, Shared& shared) {
  const Listing listing(args);
  const Run run = listing.run(args);
  const Chosen* list = args.unions.chosen + listing.list * args.unions.capacity;
  const u32 count = listing.count(args), lane = threadIdx.x % 32;
  const Range own = lane < run.rows ? args.runs.rows.range(run.first_row + lane) : Range{};
  const auto chosen_in = [&](int tile) {
    const u32 at = Loader::own_token(tile) / BLOCK;
    return at < count ? list[at] : Chosen{};
  };
  Chosen next = chosen_in(0);
  for (int tile = 0; tile < run.tiles; tile++) {
    const int position = next.index * BLOCK + Loader::own_token(tile) % BLOCK;
    u32 rows = next.rows;
    next = chosen_in(tile + 1);
    if (BLOCK > 1 && __any_sync(ALL_LANES, position < run.common_start || position >= run.common_end))
      for (int row = 0; row < run.rows; row++)
        if (!Range{__shfl_sync(ALL_LANES, own.start, row), __shfl_sync(ALL_LANES, own.end, row)}.holds(position))
          rows &= ~(1u << row);
    const Loader loader{args.runs.rows.locate(run.sequence, position, rows)};
    loader.copy(shared.keys, shared.key_tiles[tile % STAGES], tile, args.k, run.kv_head);
    u32 seen = 0;  // by the row that has this lane's number
    for (int row = 0; row < run.rows; row++)
      if (const u32 bits = __ballot_sync(ALL_LANES, loader.place.present() && rows >> row & 1); row == lane)
        seen = bits;
    shared.hidden[tile % STAGES][LISTED ? lane : 0].set_for_warp(~seen);
    shared.keys.loaded[tile % STAGES].arrive_as_warp();
    loader.copy(shared.values, shared.value_tiles[tile % STAGES], tile, args.v, run.kv_head);
    shared.values.loaded[tile % STAGES].arrive_as_warp();
  }
}

// Calls `visit` with each of a dense block's runs, and the segment that says where its result goes.
template <class Visit>
DEVICE void for_each_run(const Args& args, const Shared& shared, Visit visit) {
  if constexpr (!BALANCED) {
    args.runs.for_each<TILE>([&](const Run& run) { visit(run, Segment{}); });
  } else {
    for (u32 row = shared.share.begin.unit; shared.share.reaches(row); row++) {
      if (__any_sync(ALL_LANES, row % RUN_ROWS && args.runs.follows_on(row))) continue;
      const Segment segment = Segments::of(shared.share, __shfl_sync(ALL_LANES, row, 0));
      Run run = args.runs.measure<TILE>(segment.row, blockIdx.x, 0);
      // Both shares at a cut move it back to the start of its tile.
      const u32 first = (run.start + segment.first) / TILE, stop = (run.start + segment.stop) / TILE;
      run.tiles = __shfl_sync(ALL_LANES, min(stop, u32(run.first_tile + run.tiles)) - first, 0);
      run.first_tile = __shfl_sync(ALL_LANES, first, 0);
      visit(run, segment);
    }
  }
}

DEVICE void load(const Args& args, Shared& shared) {
  u32 iteration = 0;
  for_each_run(args, shared, [&](const Run& run, const Segment&) {
    for (int tile = run.first_tile; tile < run.first_tile + run.tiles; tile++, iteration++) {
      const int position = Loader::own_token(tile);
      const Loader loader{args.runs.rows.locate(run.sequence, position, position >= run.start && position < run.end)};
      Tile& values = shared.value_tiles[iteration % STAGES];
      loader.copy(shared.keys, shared.key_tiles[iteration % STAGES], iteration, args.k, run.kv_head);
      loader.publish(shared.keys, iteration, __ballot_sync(ALL_LANES, !loader.place.present()));
      loader.copy(shared.values, values, iteration, args.v, run.kv_head);
      loader.publish(shared.values, iteration, run.all_see<TILE>(tile) ? 0 : loader.clean(values));
    }
  });
}

// One warpgroup's work on one run.
struct Attender {
  const Args& args;
  Shared& shared;
  const Run& run;
  const int half;
  int start[2], length[2];
  u32 rows = 0;  // of a LISTED run, a byte for each
  u32 queries[HOLDS_QUERIES ? DIM / 4 : 1], weights[TILE / 4];
  float dots[TILE / 2], sums[DIM / 2];
  Softmax softmax;

  DEVICE Attender(const Args& args, Shared& shared, const Run& run, int half)
      : args(args), shared(shared), run(run), half(half) {}

  // The block's number for the thread's query `r`.
  DEVICE u32 own(int r) const { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r; }
  DEVICE bool exists(u32 query) const { return query < run.rows * u32(args.group); }
  DEVICE int row(u32 query) const { return run.first_row + query / u32(args.group); }
  DEVICE int head(u32 query) const { return run.kv_head * u32(args.group) + query % u32(args.group); }

  // A warp copies its own 16 queries, so it overwrites nothing that another is reading.
  DEVICE void begin() {
    auto& slabs = shared.queries[half];
#pragma unroll
    for (int pass = 0; pass < 16; pass += 4) {
      const u32 query = threadIdx.x / 32 * 16 + pass + threadIdx.x % 32 / 8, source = exists(query) ? query : 0;
      const u16* from = static_cast<u16*>(args.q.data) + args.q.offset(row(source), head(source)) + threadIdx.x % 8 * 8;
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++)
        copy_async(slabs[slab] + swizzled(query % 64, threadIdx.x % 8), from + 64 * slab, exists(query));
    }
    commit_copies();
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const Range range = exists(own(r)) ? args.runs.rows.range(row(own(r))) : Range{};
      start[r] = range.start, length[r] = range.end - range.start;
      rows |= min(own(r) / u32(args.group), 31u) << 8 * r;
    }
#pragma unroll
    for (int i = 0; i < DIM / 2; i++) sums[i] = 0;
    wait_copies<0>();
    fence_async_proxy();
    sync_named(QUERIES + half, WARPGROUP);
    if constexpr (HOLDS_QUERIES) {
      const int matrix_row = swizzled(threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
#pragma unroll
      for (int step = 0; step < DIM / 16; step++)
        load_matrices(queries + 4 * step, slabs[step / 4] + (matrix_row ^ step % 4 * 32));
    }
  }

  DEVICE void start_scoring(u32 iteration) {
    const Descriptor keys = describe(shared.key_tiles[iteration % STAGES]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < DIM / 16; step++) {
      const Descriptor b = keys + (step / 4 * SLAB_BYTES + step % 4 * 32);
      if constexpr (HOLDS_QUERIES) wgmma<TYPE>(dots, queries + 4 * step, b, step);
      else wgmma<TYPE>(dots, describe(shared.queries[half]) + (step / 4 * QUERY_SLAB_BYTES + step % 4 * 32), b, step);
    }
    wgmma_commit();
  }

  DEVICE float2 weigh_listed(u32 iteration) {
    apply_softcap(dots, args.scaling.inner);
    bool is_unseen[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const TokenMask hidden = shared.hidden[iteration % STAGES][rows >> 8 * r & 31];
      is_unseen[r] = BLOCK >= TILE && hidden.all();
      if (!__any_sync(ALL_LANES, hidden.any() && !is_unseen[r])) continue;
      const int shift = threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < TILE / 2; i++)
        if (row_of(i) == r && hidden.words[column_of(i) / 32] >> shift >> column_of(i) % 32 & 1)
          dots[i] = minus_infinity();
    }
    shared.keys.release(iteration);
    // Under a peak that no logit reaches, all weights are 0 with no need for a mask.
    const Softmax before = softmax;
#pragma unroll
    for (int r = 0; r < 2; r++) softmax.peak[r] = is_unseen[r] ? -NO_PEAK : before.peak[r];
    const float2 decay = softmax.weigh(dots, args.scaling.outer);
#pragma unroll
    for (int r = 0; r < 2; r++) softmax.peak[r] = is_unseen[r] ? before.peak[r] : softmax.peak[r];
    return decay;
  }

  DEVICE float2 weigh(u32 iteration, int tile, const TokenMask& absent) {
    pin(dots);
    if constexpr (LISTED) return weigh_listed(iteration);
    shared.keys.release(iteration);
    apply_softcap(dots, args.scaling.inner);
    if (!run.all_see<TILE>(tile) || absent.any()) {
      const int shift = threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < TILE / 2; i++) {
        const int column = column_of(i), r = row_of(i);
        const bool outside = u32(tile * TILE + shift + column - start[r]) >= u32(length[r]);
        if (outside || absent.words[column / 32] >> shift >> column % 32 & 1) dots[i] = minus_infinity();
      }
    }
    return softmax.weigh(dots, args.scaling.outer);
  }

  DEVICE void pack_weights() {
#pragma unroll
    for (int i = 0; i < TILE / 4; i++) weights[i] = pack_operand(dots[2 * i], dots[2 * i + 1]);
  }

  DEVICE void start_summing(u32 iteration) {
    const Descriptor values = describe(shared.value_tiles[iteration % STAGES], SLAB_BYTES);
    pin(sums), pin(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < TILE / 16; step++)
      wgmma<TYPE, true>(sums, weights + 4 * step, values + 16 * TILE_ROW_BYTES * step);
    wgmma_commit();
  }

  // The loader zeroed the values that are not finite. A row that sees one still gives NaN.
  DEVICE void finish_summing(u32 iteration, int tile) {
    const TokenMask& non_finite = shared.values.marks[iteration % STAGES];
    if (!LISTED && !run.all_see<TILE>(tile) && non_finite.any()) {
#pragma unroll 1
      for (int token = 0; token < TILE; token++)
#pragma unroll
        for (int r = 0; r < 2; r++)
          if (non_finite.words[token / 32] >> token % 32 & 1 && u32(tile * TILE + token - start[r]) < u32(length[r]))
            softmax.total[r] = __uint_as_float(0x7fc00000);
    }
    wgmma_wait<0>();
    pin(sums), pin(weights);
    shared.values.release(iteration);
  }

  // The tensor cores sum one tile while the next is weighed. The warpgroups alternate in giving them work.
  DEVICE void attend(u32 iteration) {
    int tile = run.first_tile;
    shared.keys.wait_loaded(iteration);
    start_scoring(iteration);
    wgmma_wait<0>();
    weigh(iteration, tile, TokenMask(shared.keys.marks[iteration % STAGES]));
    pack_weights();
    for (; tile + 1 < run.first_tile + run.tiles; tile++, iteration++) {
      shared.keys.wait_loaded(iteration + 1);
      shared.values.wait_loaded(iteration);
      const TokenMask absent = shared.keys.marks[(iteration + 1) % STAGES];
      sync_named(PING_PONG + half, 2 * WARPGROUP);
      start_scoring(iteration + 1);
      start_summing(iteration);
      arrive_named(PING_PONG + 1 - half, 2 * WARPGROUP);
      wgmma_wait<1>();
      const float2 decay = weigh(iteration + 1, tile + 1, absent);
      pin(dots);
      finish_summing(iteration, tile);
      pack_weights();
      rescale(sums, decay);
    }
    shared.values.wait_loaded(iteration);
    start_summing(iteration);
    finish_summing(iteration, tile);
  }

  DEVICE bool is_finite() const {
    float zero = 0;
#pragma unroll
    for (float sum : sums) zero = fmaf(sum, 0, zero);
    return zero == 0;
  }

  template <int R>
  DEVICE void write(const Segment& segment) {
    const Result& result = args.segments.result(segment);
    const u32 query = exists(own(R)) ? own(R) : 0;
    const i64 moved_by = BALANCED ? i64(segment.target) - run.first_row : run.part * args.runs.rows.count;
    const i64 result_row = moved_by + row(query);
    // Tiles that all others see were not masked for an empty row.
    const float total = LISTED || length[R] ? softmax.total[R] : 0;
    const float factor = result.factor(head(query), softmax.peak[R], total);
    if (exists(own(R)) && threadIdx.x % 4 == 0) result.store_lse(result_row, head(query), softmax.peak[R], total);
    store_sums<R>(result, sums, result_row, head(query), 0, factor, exists(own(R)));
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void prefill(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x == 0) shared.keys.init(), shared.values.init();
  __syncthreads();
  wait_for_earlier_kernel();
  if (LISTED) let_next_kernel_start();
  if constexpr (BALANCED) args.segments.find(shared.share, shared.scratch, args.runs.rows);
  if (BALANCED && warp_id() == 0) args.segments.let_merge_start(shared.share, args.runs.rows);
  if (LISTED && Listing(args).count(args) < 0) return;
  if (role == 2) {
    shrink_registers<56>();
    if constexpr (LISTED) load_listed(args, shared);
    else load(args, shared);
    commit_copies();
    wait_copies<0>();
  } else {
    grow_registers<224>();
    if (role == 1) arrive_named(PING_PONG, 2 * WARPGROUP);
    u32 iteration = 0;
    const auto take = [&](const Run& run, const Segment& segment) {
      Attender attender(args, shared, run, role);
      attender.begin();
      if (run.tiles) attender.attend(iteration);
      iteration += run.tiles;
      if (LISTED && !attender.is_finite())
        args.unions.done[Listing(args).stretch * args.runs.kv_heads + run.kv_head] = 0;
      attender.softmax.gather();
      attender.write<0>(segment);
      attender.write<1>(segment);
    };
    if constexpr (LISTED) take(Listing(args).run(args), {});
    else for_each_run(args, shared, take);
    if (role == 0) sync_named(PING_PONG, 2 * WARPGROUP);
  }
}
