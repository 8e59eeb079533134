// Index scores on Hopper. Four producer warps stream keys through a ring. Each consumer warpgroup holds one of SETS
// tiles of queries and, as one of TEAMS, takes its turn at the half stages of 64 keys.
#include "scoring/products.cuh"

struct Args {
  TensorMap map;
  Rows rows;
  Window window;
  Schedule schedule;
  Keys keys;
  Queries queries;
  float* out;
  i64 row_stride, group_stride;
  int* ranges;
};

struct Shared {
  QueryTile tiles[SETS];
  alignas(1024) Ring ring;
  Span spans[ROWS_PER_LANE * 32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum NamedBarrier { TILE = 1, TURN };

// Two warpgroups of the widest tiles take turns on the tensor cores, so that one's sums overlap the other's products.
constexpr bool TURNS = N > 128;

DEVICE void begin_item(const Args& args, Shared& shared, const Item& item, int set) {
  const int rows = min(TILE_ROWS, int(args.rows.count) - item.first_row), row = threadIdx.x;
  const Span span = span_of(args.rows, args.window, item.first_row, row);
  sync_named(TILE, CONSUMERS);
  shared.tiles[set].load(args.queries, item.first_row + set * ROWS, rows - set * ROWS, item.group);
  commit_copies();
  if (row < ROWS_PER_LANE * 32) shared.spans[row] = span;
  if (args.ranges && item.split == 0 && row < rows) {
    int* range = args.ranges + i64(item.first_row + row) * GROUPS + item.group;
    const i64 stride = args.rows.count * GROUPS;
    range[0] = span.low - int(args.window.first), range[stride] = span.high - span.low, range[2 * stride] = span.low;
  }
  wait_copies<0>();
  fence_async_proxy();
  sync_named(TILE, CONSUMERS);
}

DEVICE Pass next_pass(const Shared& shared, int below, int split, const Schedule& schedule) {
  Span spans[ROWS_PER_LANE];
#pragma unroll
  for (int i = 0; i < ROWS_PER_LANE; i++) spans[i] = shared.spans[32 * i + threadIdx.x % 32];
  return next_pass(spans, below, split, schedule);
}

// Where one thread's scores go during a pass.
struct Writer {
  float* out;  // at column 0 of its first row, for its first key
  i64 row_stride;
  const Span* spans;  // from its first row
  u32 rows;           // a bit for each of its rows that it writes
  bool marks_absent;

  DEVICE void write_plain(const Scores& scores, int column) const {
    float* at = out + column;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++, at += 4 * row_stride)
#pragma unroll
      for (int key = 0; key < KEYS_PER_THREAD; key++)
        if (rows >> i & 1) at[8 * key] = scores[i][key];
  }

  DEVICE void write_edge(const Scores& scores, int column, const int* entries) const {
    float* at = out + column;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++, at += 4 * row_stride)
#pragma unroll
      for (int key = 0; key < KEYS_PER_THREAD; key++) {
        const Span& span = spans[4 * i];
        const int own = column + own_key() + 8 * key;
        if (rows >> i & 1 && own >= span.low && own < span.high)
          at[8 * key] = edge_score(scores[i][key], span, own, entries[8 * key], marks_absent);
      }
  }
};

DEVICE void score_stage(Shared& shared, Products& products, const Writer& writer, u32 stage, int column, int set, int team) {
  Ring& ring = shared.ring;
  const int slot = stage % STAGES;
  ring.ready[slot].wait(stage / STAGES % 2);
  if constexpr (BOX == 0) fence_async_proxy();
#pragma unroll
  for (int half = 0; half < (TEAMS == 1 ? 2 : 1); half++) {
    const int first = 64 * (half + team % 2);
    if (TURNS) sync_named(TURN + team, CONSUMERS);
    products.start(ring, slot, first, shared.tiles[set]);
    if (TURNS) arrive_named(TURN + 1 - team, CONSUMERS);
    const bool plain = ring.plain[slot];
    Scores scores;
    products.finish(scores, &ring.scales[slot][first + own_key()]);
    if (plain) writer.write_plain(scores, column + first);
    else writer.write_edge(scores, column + first, &ring.entries[slot][first + own_key()]);
  }
  __syncwarp();
  if (threadIdx.x % 32 == 0) ring.empty[slot].arrive();
}

DEVICE void consume(const Args& args, Shared& shared) {
  const int lane = threadIdx.x % 32, warpgroup = __shfl_sync(ALL_LANES, int(threadIdx.x) / WARPGROUP, 0);
  const int set = SETS > 1 ? warpgroup : 0, team = SETS > 1 ? 0 : warpgroup, row = set * ROWS + own_row(lane, 0);
  Products products;
  u32 stage = 0;
  if (TURNS && team == 1) arrive_named(TURN, CONSUMERS);

  for (int round = 0; args.schedule.number(round) < args.schedule.items(); round++) {
    const Item item = args.schedule.item(args.schedule.number(round));
    begin_item(args, shared, item, set);
    products.take_weights(shared.tiles[set]);
    float* out = args.out + (item.first_row + row) * args.row_stride + item.group * args.group_stride;
    Writer writer{out + (own_key() - args.window.first), args.row_stride, shared.spans + row, 0, args.ranges != nullptr};
    for (Pass pass{FAR}; (pass = next_pass(shared, pass.sequence, item.split, args.schedule)).sequence >= 0;) {
      writer.rows = 0;
#pragma unroll
      for (int i = 0; i < ROWS_PER_THREAD; i++)
        writer.rows |= u32(writer.spans[4 * i].sequence == pass.sequence && lane % LANES_PER_ROW < 2) << i;
      const int stages = (pass.stop - pass.begin) / STAGE_KEYS;
      constexpr int STEP = ceil_div(TEAMS, 2);
      for (int at = (team / 2 - stage) % STEP; at < stages; at += STEP)
        score_stage(shared, products, writer, stage + at, pass.begin + at * STAGE_KEYS, set, team);
      stage += stages;
    }
  }
  if (TURNS && team == 0) sync_named(TURN, CONSUMERS);
}

extern "C" __global__ __launch_bounds__(CONSUMERS + WARPGROUP, 1) void scores(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < STAGES) shared.ring.init(threadIdx.x);
  if (BOX > 0 && threadIdx.x == CONSUMERS) prefetch_map(args.map);
  fence_async_proxy();
  __syncthreads();
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if (threadIdx.x < CONSUMERS) {
    if constexpr (N > 128) grow_registers<224>();
    if constexpr (SETS > 1) grow_registers<152>();
    consume(args, shared);
  } else {
    if constexpr (N > 128 || SETS > 1) shrink_registers<56>();
    Producer{shared.ring, args.rows, args.window, args.keys, args.map}.run(args.schedule);
  }
}
