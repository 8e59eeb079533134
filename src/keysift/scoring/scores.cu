// Index scores on Hopper: four producer warps stream keys through a ring, and two warpgroups score half a stage each.
#include "scoring/products.cuh"

struct Args {
  TensorMap map;
  Rows rows;
  Keys keys;
  Queries queries;
  Window window;
  Schedule schedule;
  float* out;
  i64 row_stride, group_stride;
  int* ranges;
};

struct Shared {
  alignas(1024) QueryTile tile;
  alignas(1024) Ring ring;
  Span spans[ROWS_PER_LANE * 32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum NamedBarrier { TILE = 1, TURN };

DEVICE void begin_item(const Args& args, Shared& shared, const Item& item) {
  const int rows = int(min(i64(TILE_ROWS), args.rows.count - item.first_row)), row = threadIdx.x;
  sync_named(TILE, CONSUMERS);
  shared.tile.load(args.queries, item.first_row, rows, item.group);
  commit_copies();
  if (row < ROWS_PER_LANE * 32) {
    const Span span = span_of(args.rows, args.window, row < rows ? item.first_row + row : args.rows.count);
    shared.spans[row] = span;
    if (args.ranges && item.split == 0 && row < rows) {
      int* range = args.ranges + (item.first_row + row) * args.schedule.groups + item.group;
      const i64 stride = args.rows.count * args.schedule.groups;
      range[0] = span.low - int(args.window.first), range[stride] = span.high - span.low, range[2 * stride] = span.low;
    }
  }
  wait_copies<0>();
  fence_async_proxy();
  sync_named(TILE, CONSUMERS);
}

DEVICE Pass next_pass(const Shared& shared, int below, int split, int splits) {
  Span spans[ROWS_PER_LANE];
#pragma unroll
  for (int i = 0; i < ROWS_PER_LANE; i++) spans[i] = shared.spans[32 * i + threadIdx.x % 32];
  return next_pass(spans, below, split, splits);
}

DEVICE void consume(const Args& args, Shared& shared) {
  const int lane = threadIdx.x % 32, side = __shfl_sync(ALL_LANES, int(threadIdx.x) / WARPGROUP, 0);
  const int first_key = threadIdx.x / 32 * 16 + lane / 4;
  Ring& ring = shared.ring;
  Products products;
  u32 stage = 0;
  // The warpgroups take turns on the tensor cores, so that one's sums overlap the other's products.
  if (TURNS && side == 1) arrive_named(TURN, CONSUMERS);

  for (int round = 0; args.schedule.number(round) < args.schedule.items(); round++) {
    const Item item = args.schedule.item(args.schedule.number(round));
    begin_item(args, shared, item);
    products.take_weights(shared.tile);
    float* const row_out = args.out + (item.first_row + own_row(lane, 0)) * args.row_stride +
                           item.group * args.group_stride + (first_key - args.window.first);

    for (Pass pass{FAR}; (pass = next_pass(shared, pass.sequence, item.split, args.schedule.splits)).sequence >= 0;) {
      u32 writes = 0;  // a bit for each of this thread's rows
#pragma unroll
      for (int i = 0; i < ROWS_PER_THREAD; i++)
        writes |= u32(shared.spans[own_row(lane, i)].sequence == pass.sequence && lane % LANES_PER_ROW == 0) << i;

      for (int column = pass.begin; column < pass.stop; column += STAGE_KEYS, stage++) {
        const int slot = stage % STAGES;
        ring.ready[slot].wait(stage / STAGES % 2);
        if constexpr (BOX == 0) fence_async_proxy();
        if (TURNS) sync_named(TURN + side, CONSUMERS);
        products.start(ring, slot, side * 64, shared.tile);
        if (TURNS) arrive_named(TURN + 1 - side, CONSUMERS);
        const bool plain = ring.plain[slot];
        float factors[2];
        int entries[2];
#pragma unroll
        for (int key = 0; key < 2; key++) {
          factors[key] = (SCALED ? ring.scales[slot][first_key + 8 * key] : 1.f) * (DOUBLED ? 0.5f : 1.f);
          entries[key] = plain ? 0 : ring.entries[slot][first_key + 8 * key];
        }
        products.finish();
        __syncwarp();
        if (lane == 0) ring.empty[slot].arrive();

        float scores[ROWS_PER_THREAD][2];
#pragma unroll
        for (int i = 0; i < 2 * ROWS_PER_THREAD; i++) scores[i / 2][i % 2] = products.sum(i / 2, i % 2) * factors[i % 2];
        float* out = row_out + column;
        if (plain) {
#pragma unroll
          for (int i = 0; i < ROWS_PER_THREAD; i++, out += 4 * args.row_stride)
            if (writes >> i & 1) out[0] = scores[i][0], out[8] = scores[i][1];
          continue;
        }
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; i++, out += 4 * args.row_stride) {
          const Span& span = shared.spans[own_row(lane, i)];
#pragma unroll
          for (int key = 0; key < 2; key++) {
            const int at = column + first_key + 8 * key;
            if (writes >> i & 1 && at >= span.low && at < span.high)
              out[8 * key] = edge_score(scores[i][key], span, at, entries[key], args.ranges);
          }
        }
      }
    }
  }
  if (TURNS && side == 0) sync_named(TURN, CONSUMERS);
}

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCER_WARPS * 32, 1) void scores(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < STAGES) shared.ring.init(threadIdx.x);
  fence_async_proxy();
  __syncthreads();
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if (threadIdx.x < CONSUMERS) {
    if constexpr (N > 128) grow_registers<224>();
    consume(args, shared);
  } else {
    if constexpr (N > 128) shrink_registers<56>();
    Producer{shared.ring, args.rows, args.window, args.keys, args.map}.run(args.schedule);
  }
}
