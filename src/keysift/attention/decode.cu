// GQA attention for rows that share no keys: sparse attention, and dense decode. A block takes one split of one row for
// one KV head. Its warps each stream their own tiles with no barrier between them, and combine their sums at the end.
#include "attention/decode_math.cuh"

struct Args {
  Rows rows;
  Source keys, values;
  Floats q;
  Ints indices;
  i64 index_row_stride, index_head_stride, width;
  i64 kv_heads, group, head_tiles, splits, span;
  double scale, softcap;
  Result result;
};

// The padding spreads the heads over the banks.
struct Partial {
  float sums[HEADS][DIM + (STORED == STORED_16_BIT ? 8 : 16)];
  float peaks[HEADS], totals[HEADS], unit;
};

struct Shared {
  Queries queries;
  union alignas(128) {
    Buffers buffers;
    Partial partial;
  } warps[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// This warp's share of `[first, stop)`.
DEVICE void take_split(Share& share, const Args& args, u32 split, int first, int stop) {
  const u32 tiles = ceil_div(stop, TILE) - first / TILE, splits = args.splits;
  const auto edge = [&](u32 at) {
    return args.span ? int(at * args.span) : int(first / TILE + tiles / splits * at + tiles % splits * at / splits) * TILE;
  };
  share.first = edge(split) + threadIdx.x / 32 * TILE;
  share.stop = min(edge(split + 1), stop);
}

DEVICE void make_logits(
    Logits& logits, const Logits (&dots)[SCALES], const Buffers& buffers, const Queries& queries, u32 present, float softcap) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    float logit = 0;
#pragma unroll
    for (int group = 0; group < SCALES; group++) {
      const float2 scale = scale_pair(buffers.scales[0][group], i / 4);
      logit = fmaf(dots[group][i / 4][i % 4], i % 2 ? scale.y : scale.x, logit);
    }
    logit *= queries.factors[lane / 4 + i / 2 % 2 * 8];
    if constexpr (SOFTCAP) logit = softcap * LOG2_E * tanhf(logit);
    logits[i / 4][i % 4] = present >> (i / 4 * 8 + lane % 4 * 2 + i % 2) & 1 ? logit : minus_infinity();
  }
}

DEVICE void publish(Partial& partial, const Softmax& softmax, int heads) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const int head = lane / 4 + 8 * row;
    float total = softmax.totals[row];
    total += __shfl_xor_sync(ALL_LANES, total, 1), total += __shfl_xor_sync(ALL_LANES, total, 2);
    if (head >= heads) continue;
    if (lane % 4 == 0) partial.peaks[head] = softmax.peaks[row], partial.totals[head] = total;
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) {
      const float *even = softmax.sums[2 * i] + 2 * row, *odd = softmax.sums[2 * i + 1] + 2 * row;
      if constexpr (STORED == STORED_16_BIT) {
        float2* pairs = reinterpret_cast<float2*>(partial.sums[head] + 16 * i) + lane % 4;
        pairs[0] = {even[0], even[1]}, pairs[4] = {odd[0], odd[1]};
      } else {
        reinterpret_cast<float4*>(partial.sums[head] + 16 * i)[lane % 4] = {even[0], odd[0], even[1], odd[1]};
      }
    }
  }
  if (lane == 0) partial.unit = softmax.unit;
}

// Eight threads finish each head, or a whole warp if there are few.
DEVICE void combine(const Shared& shared, const Result& result, i64 row, int first_head, int heads) {
  const int lanes = heads <= WARPS ? 32 : 8, head = threadIdx.x / lanes, lane = threadIdx.x % lanes;
  if (head >= heads) return;
  float peak = NO_PEAK, total = 0, weights[WARPS];
  for (const auto& warp : shared.warps) peak = fmaxf(peak, warp.partial.peaks[head]);
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) {
    const Partial& partial = shared.warps[warp].partial;
    const float weight = fast_exp2(partial.peaks[head] - peak);
    total = fmaf(weight, partial.totals[head], total), weights[warp] = weight * partial.unit;
  }
  const float factor = result.factor(first_head + head, peak, total);
  if (lane == 0) result.store_lse(row, first_head + head, peak, total);
#pragma unroll 1
  for (int dim = 4 * lane; dim < DIM; dim += 4 * lanes) {
    float4 sum{0, 0, 0, 0};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      const float4 x = *reinterpret_cast<const float4*>(shared.warps[warp].partial.sums[head] + dim);
      const float w = weights[warp];
      sum = {fmaf(w, x.x, sum.x), fmaf(w, x.y, sum.y), fmaf(w, x.z, sum.z), fmaf(w, x.w, sum.w)};
    }
    result.store(row, first_head + head, dim, sum, factor);
  }
}

extern "C" __global__ __launch_bounds__(WARPS * 32, BLOCKS) void decode(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const u32 tile_of_heads = blockIdx.x % u32(args.kv_heads * args.head_tiles);
  const u32 rest = blockIdx.x / u32(args.kv_heads * args.head_tiles), split = rest % u32(args.splits);
  const int kv_head = tile_of_heads / u32(args.head_tiles), member = tile_of_heads % u32(args.head_tiles) * HEADS;
  const int first_head = kv_head * int(args.group) + member, heads = min(int(args.group) - member, HEADS);
  const i64 row = rest / u32(args.splits);
  wait_for_earlier_kernel();
  let_next_kernel_start();

  Buffers& buffers = shared.warps[threadIdx.x / 32].buffers;
  Share share{{}, row * args.index_row_stride + kv_head * args.index_head_stride, 0, 0, kv_head};
  const Stream stream{buffers, share, args.keys, args.values};
  constexpr int QUERY_BYTES = QUERY_FORMAT == Floats::f32 ? 4 : 2;
  if (const int head = threadIdx.x / 8, at = threadIdx.x % 8 * 128; head < heads && at < DIM * QUERY_BYTES)
    prefetch_line(static_cast<u8*>(args.q.data) + args.q.offset(row, first_head + head) * QUERY_BYTES + at);
  if constexpr (SPARSE) {
    take_split(share, args, split, 0, int(args.width));
  } else {
    share.range = args.rows.range(row);
    take_split(share, args, split, share.range.start, share.range.end);
  }
  i64 positions[BATCH / 2];
  stream.list_positions(positions, args.indices, 0);
  if constexpr (SPARSE) share.range = args.rows.range(row);
  stream.look_up(positions, args.rows, 0);
#pragma unroll 1
  for (int tile = 0; tile < STAGES; tile++) stream.copy(tile, tile, false), stream.copy(tile, tile, true);
  const float softcap = args.softcap;
  shared.queries.load(args.q, row, first_head, heads, SOFTCAP ? float(args.scale) / softcap : float(args.scale) * LOG2_E);
  __syncthreads();

  Softmax softmax;
  const int tiles = share.range.end ? share.tiles() : 0;
  for (int tile = 0, stage = 0; tile < tiles; tile++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    const int ahead = tile + STAGES;
    if (ahead % BATCH == 0 && ahead < tiles) {
      stream.list_positions(positions, args.indices, ahead);
      stream.look_up(positions, args.rows, ahead);
    }
    float scales[SCALES];
    const u32 present = stream.load_scales(tile, scales);
    Logits dots[SCALES] = {}, logits;
    wait_copies<2 * STAGES - 1>();
    __syncwarp();
    if (present) multiply_keys(dots, shared.queries, buffers.tiles[stage][0]);
    __syncwarp();
    stream.copy(ahead, stage, false);
    if (present) {
      const float unit_change = softmax.share_scales(buffers, scales);
      make_logits(logits, dots, buffers, shared.queries, present, softcap);
      softmax.update(logits, unit_change);
    }
    wait_copies<2 * STAGES - 1>();
    __syncwarp();
    if (present) softmax.add_values(logits, buffers, buffers.tiles[stage][1]);
    __syncwarp();
    stream.copy(ahead, stage, true);
  }

  wait_copies<0>();
  __syncwarp();
  publish(shared.warps[threadIdx.x / 32].partial, softmax, heads);
  __syncthreads();
  combine(shared, args.result, split * args.rows.count + row, first_head, heads);
}
