// Sparse GQA attention, and dense decode. A block takes up to 16 or 32 queries of one KV head, a segment at a time. Its
// warps each stream their own tiles with no barrier between them, and combine their sums at the end.
#include "attention/gqa/combine.cuh"
#include "attention/lockstep.cuh"

struct Args {
  Rows rows;
  const Position* indices;
  i64 index_row_stride, index_head_stride, width;
  Floats q;
  double scale, softcap;
  Source keys, values;
  Segments segments;
  i64 kept_steps;        // that L2 has room for
  const u8* gate_ahead;  // a gate that the merge will read
  i64 gate_row_bytes, gate_head_bytes, gate_bytes;
  const int* done;  // for each DONE_ROWS rows and KV head, whether the kernel ahead attends to them
};

struct Shared {
  Queries queries;
  WarpMemory warps[WARPS];
  Inbox inbox;
  Share share;
  int scratch[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A bit for each token of the tile at `position` that a row sees.
DEVICE u32 seen_by(Range range, u32 position) {
  const auto below = [=](int edge) { return (1u << clamp(edge - int(position), 0, TILE)) - 1; };
  return below(range.end) & ~below(range.start);
}

// `meanwhile` runs while the first tiles are on their way.
template <class Work>
DEVICE void attend(const Args& args, Shared& shared, int warp, Stream& stream, int row, Range range,
                   const QueryTile& queries, Work meanwhile) {
  Buffers& buffers = stream.buffers;
  Position positions[BATCH / 2];
  stream.list_positions(positions, 0);
  const auto existing = [&](int query) { return min(query, queries.count - 1); };
  const int own_query = existing(threadIdx.x / QUERY_LANES), own_head = queries.head(own_query);
  const RawQueries raw(args.q, row + queries.row_in_run(own_query), own_head);
  Range ranges[OWN_ROWS];
#pragma unroll
  for (int i = 0; RUN_ROWS > 1 && i < OWN_ROWS; i++)
    ranges[i] = args.rows.range(row + queries.row_in_run(existing(lane_id() / 4 + 8 * i)));
  int gate_head = own_head;
  asm volatile("" : "+r"(gate_head));  // or it is worked out again in the loop, which then runs short of registers
  stream.look_up<true>(positions, args.rows, range, 0);
  ScaleBits scales;
  stream.load_scales(0, scales);
  if constexpr (!PACED) {
#pragma unroll 1
    for (int tile = 0; tile < STAGES; tile++) {
      if (tile) stream.copy(tile, tile, false);
      stream.copy(tile, tile, true);
    }
    stream.prefetch_keys(STAGES);
  }
  const float softcap = args.softcap;
  shared.queries.fill(raw, SOFTCAP ? float(args.scale) / softcap : float(args.scale) * LOG2_E);
  __syncthreads();
  meanwhile();

  Softmax softmax;
  for (u32 tile = 0, stage = 0; stream.has(tile); tile++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    const u32 ahead = tile + STAGES;
    if (ahead % BATCH == 0 && stream.has(ahead)) {
      stream.list_positions(positions, ahead);
      stream.look_up<false>(positions, args.rows, range, ahead);
    }
    const Place place = stream.place(tile, threadIdx.x % TILE);
    const u32 present = __ballot_sync(ALL_LANES, place.present());
    Seen seen;
    u32 all_see = present;
#pragma unroll
    for (int i = 0; i < 2 * SETS; i++) {
      seen[i] = present;
      if (RUN_ROWS > 1 && i < OWN_ROWS) all_see &= seen[i] &= seen_by(ranges[i], stream.start_of(tile));
    }
    Logits dots[SCALES] = {}, logits;
    wait_copies<PACED ? 0 : 2 * STAGES - 1>();
    __syncwarp();
    if constexpr (PACED) stream.copy(tile, stage, true);
    if constexpr (COPIES_SCALES) scales = buffers.copied_scales[stage][threadIdx.x % 32];
    if (present) multiply_keys(dots, shared.queries, buffers.tiles[stage][0]);
    __syncwarp();
    stream.copy(ahead, stage, false);
    // Any sooner, the keys and values would push the gate out of L2 again.
    const int in_gate = threadIdx.x % QUERY_LANES * 128;
    if (!BALANCED && !stream.has(tile + 1) && in_gate < args.gate_bytes && blockIdx.x == 0)
      prefetch_line(args.gate_ahead + row * args.gate_row_bytes + gate_head * args.gate_head_bytes + in_gate);
    const float unit_change = softmax.share_scales(buffers, scales, place.present());
    // Every warp asking again for the one line of a per-tensor scale would queue up in L2.
    if (!FIXED_SCALES && stream.has(tile + 1)) stream.load_scales(tile + 1, scales);
    if (present) {
      make_logits(logits, dots, buffers, shared.queries, seen, softcap);
      softmax.update(logits, unit_change);
    }
    wait_copies<2 * STAGES - 1>();
    __syncwarp();
    if (RUN_ROWS > 1 && __any_sync(ALL_LANES, all_see != present)) softmax.clean(buffers.tiles[stage][1], seen);
    if (present) softmax.add_values(logits, buffers, buffers.tiles[stage][1]);
    __syncwarp();
    if constexpr (!PACED) stream.copy(ahead, stage, true);
  }

  publish(shared.warps[warp].partial, softmax);
  __syncthreads();
}

// A BALANCED grid is tiles of queries x shares. Any other is splits x tiles of queries x rows, but many rows of a
// sequence go a head at a time, which then stays in L2.
extern "C" __global__ __launch_bounds__(WARPS * 32, BLOCKS) void decode(const __grid_constant__ Args args) {
  constexpr u32 QUERY_TILES = ceil_div(QUERIES, HEADS);
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0);
  const u32 query_tile = BALANCED ? blockIdx.x : HEAD_MAJOR ? blockIdx.z : blockIdx.y;
  const int kv_head = query_tile / QUERY_TILES, first_query = query_tile % QUERY_TILES * HEADS;
  Buffers& buffers = shared.warps[warp].buffers;

  if constexpr (BALANCED) {
    Stream stream{buffers, args.keys, args.values, nullptr, kv_head, 0, WARPS * TILE, 0};
    stream.prefetch_lookups(args.rows, min(blockIdx.y * 32, u32(args.rows.count) - 1));
    wait_for_earlier_kernel();
    args.segments.find(shared.share, shared.scratch, args.rows);
    bool holds_merge = warp == WARPS - 1;
    const auto let_merge_start = [&] {
      if (holds_merge) args.segments.let_merge_start(shared.share, args.rows);
      holds_merge = false;
    };
    const bool outgrows_l2 = shared.share.total > 2 * u32(args.kept_steps);
    const Lockstep order(shared.share, args.kept_steps);
    for (u32 row = order.first(), step; shared.share.reaches(row); row = order.after(row, step)) {
      const auto [rows, range] = DraftRun::of_warp(args.rows, row);
      step = max(rows, 1);
      const QueryTile queries{kv_head, first_query, min(rows * GROUP - first_query, HEADS)};
      if (queries.count <= 0) continue;
      const Segment segment = Segments::of(shared.share, row);
      stream.first = range.start + segment.first + warp * TILE;
      stream.stop = min(range.start + segment.stop, u32(range.end));
      stream.skipped = 0;
      attend(args, shared, warp, stream, row, range, queries, [&] {
        if (order.is_deferred(row)) stream.skip(order.lead(stream.stop - range.start), args.rows, range);
        if (outgrows_l2) stream.copier.choose_policy(args.rows, range.sequence, stream.first);
        let_merge_start();
      });
      combine(shared.warps, shared.inbox, {args.segments.result(segment), segment.target, queries});
      __syncthreads();
    }
    let_merge_start();
  } else {
    const int row = HEAD_MAJOR ? blockIdx.y : blockIdx.z;
    const QueryTile queries{kv_head, first_query, min(GROUP - first_query, HEADS)};
    if constexpr (CLUSTER > 1) shared.inbox.open(queries.count);
    // Tiles are dealt to the warps of all splits round-robin, which balances any length and any padding.
    const Position* list = args.indices + row * args.index_row_stride + kv_head * args.index_head_stride;
    const u32 first = (blockIdx.x * WARPS + warp) * TILE, step = gridDim.x * WARPS * TILE;
    Stream stream{buffers, args.keys, args.values, list, kv_head, first, step, u32(args.width)};
    stream.prefetch_lookups(args.rows, row);
    // With DONE_ROWS the kernel ahead writes other rows, and has waited for all else before it let this one start. Only
    // the last block waits for it, so that this kernel never ends first.
    if (!DONE_ROWS) wait_for_earlier_kernel();
    let_next_kernel_start();
    if (!DONE_ROWS || !args.done[u32(row) / max(DONE_ROWS, 1) * (args.segments.whole.heads / GROUP) + kv_head]) {
      const Range range = args.rows.range(row);
      if constexpr (!SPARSE) stream.first += range.start / TILE * TILE, stream.stop = range.end;
      attend(args, shared, warp, stream, row, range, queries, [] {});
      combine(shared.warps, shared.inbox, {args.segments.whole, blockIdx.x / CLUSTER * args.rows.count + row, queries});
    }
    if (DONE_ROWS && blockIdx.y + 1 == gridDim.y && blockIdx.z + 1 == gridDim.z) wait_for_earlier_kernel();
  }
}
