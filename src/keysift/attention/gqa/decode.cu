// GQA attention for rows that share no keys: sparse attention, and dense decode. A block takes one split of one row for
// one KV head. Its warps each stream their own tiles with no barrier between them, and combine their sums at the end.
#include "attention/gqa/combine.cuh"

struct Args {
  Rows rows;
  const Position* indices;
  i64 index_row_stride, index_head_stride, width;
  Floats q;
  double scale, softcap;
  Source keys, values;
  Result result;
  const u8* gate_ahead;  // a gate that the merge will read
  i64 gate_row_bytes, gate_head_bytes, gate_bytes;
};

struct Shared {
  Queries queries;
  WarpMemory warps[WARPS];
  Inbox inbox;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The grid is splits x tiles of heads x rows. Many rows of a sequence go a head at a time, which then stays in L2.
extern "C" __global__ __launch_bounds__(WARPS * 32, BLOCKS) void decode(const __grid_constant__ Args args) {
  constexpr u32 HEAD_TILES = ceil_div(GROUP, HEADS);
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0), row = HEAD_MAJOR ? blockIdx.y : blockIdx.z;
  const u32 head_tile = HEAD_MAJOR ? blockIdx.z : blockIdx.y;
  const int kv_head = head_tile / HEAD_TILES, member = head_tile % HEAD_TILES * HEADS;
  const int first_head = kv_head * GROUP + member, heads = min(GROUP - member, HEADS);
  Buffers& buffers = shared.warps[warp].buffers;
  if constexpr (CLUSTER > 1) shared.inbox.open(heads);

  // Tiles are dealt to the warps of all splits round-robin, which balances any length and any padding.
  const Position* list = args.indices + row * args.index_row_stride + kv_head * args.index_head_stride;
  const u32 first = (blockIdx.x * WARPS + warp) * TILE, step = gridDim.x * WARPS * TILE;
  Stream stream{buffers, args.keys, args.values, list, kv_head, first, step, u32(args.width)};
  stream.prefetch_lookups(args.rows, row);
  wait_for_earlier_kernel();
  let_next_kernel_start();

  const Range range = args.rows.range(row);
  if constexpr (!SPARSE) stream.first += range.start / TILE * TILE, stream.stop = range.end;
  Position positions[BATCH / 2];
  stream.list_positions(positions, 0);
  const int own_head = first_head + min(int(threadIdx.x / QUERY_LANES), heads - 1);
  const RawQueries raw(args.q, row, own_head);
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

  Softmax softmax;
  for (u32 tile = 0, stage = 0; stream.has(tile); tile++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    const u32 ahead = tile + STAGES;
    if (ahead % BATCH == 0 && stream.has(ahead)) {
      stream.list_positions(positions, ahead);
      stream.look_up<false>(positions, args.rows, range, ahead);
    }
    const Place place = stream.place(tile, threadIdx.x % TILE);
    const u32 present = __ballot_sync(ALL_LANES, place.present());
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
    if (!stream.has(tile + 1) && in_gate < args.gate_bytes && blockIdx.x == 0)
      prefetch_line(args.gate_ahead + row * args.gate_row_bytes + own_head * args.gate_head_bytes + in_gate);
    const float unit_change = softmax.share_scales(buffers, scales, place.present());
    // Every warp asking again for the one line of a per-tensor scale would queue up in L2.
    if (!FIXED_SCALES && stream.has(tile + 1)) stream.load_scales(tile + 1, scales);
    if (present) {
      make_logits(logits, dots, buffers, shared.queries, present, softcap);
      softmax.update(logits, unit_change);
    }
    wait_copies<2 * STAGES - 1>();
    __syncwarp();
    if (present) softmax.add_values(logits, buffers, buffers.tiles[stage][1]);
    __syncwarp();
    if constexpr (!PACED) stream.copy(ahead, stage, true);
  }

  publish(shared.warps[warp].partial, softmax);
  __syncthreads();
  combine(shared.warps, shared.inbox, {args.result, blockIdx.x / CLUSTER * args.rows.count + row, first_head, heads});
}
