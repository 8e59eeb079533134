// Index scores. Producer warps stream keys through a ring. Each consumer warpgroup holds one of SETS tiles of queries
// and, as one of TEAMS, its share of the keys.
#include "device/afresh.cuh"
#include "device/packing.cuh"
#include "scoring/early.cuh"
#include "scoring/whole_shares.cuh"
#include "scoring/writer.cuh"
#if WGMMA
#include "scoring/products.cuh"
#else
#include "scoring/warp_products.cuh"
#endif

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
  Sifting sifting;
  i64 least_stages;  // with MAY_SKIP, rows that have fewer in all are not scored
  Packing packing;
};

// What consumers have once they have taken the producers' spare registers, or 0 if they need none.
constexpr int CONSUMER_REGISTERS = DOUBLES ? 224 : WGMMA && SETS == 3 && N > 64 ? 152 : 0;

struct Shared {
  QueryTile tiles[SETS];
  alignas(1024) Ring ring;
  Span spans[ROWS_PER_LANE * 32];
  Threshold thresholds[CONSUMERS / 32];
  int stages_by_warp[THREADS / 32], steps_by_warp[THREADS / 32 - GUESSES];
  u32 shares_by_warp[THREADS / 32 - GUESSES];
  Share share;
  int origins[PACKED ? ROWS_PER_LANE * 32 : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void write_range(const Args& args, int row, int group, int low, int high) {
  int* range = args.ranges + i64(row) * GROUPS + group;
  const i64 stride = args.rows.count * GROUPS;
  range[0] = low - int(args.window.first), range[stride] = high - low, range[2 * stride] = low;
  if constexpr (COLUMNS == SAMPLED_TOKENS) args.sifting.sizes[row * i64(32)] = 0;
}

DEVICE void begin_item(const Args& args, Shared& shared, const Item& item, int set) {
  const int rows = min(TILE_ROWS, int(args.rows.count) - item.first_row), row = threadIdx.x;
  const auto load_queries = [&] {
    shared.tiles[set].load(args.queries, item.first_row + set * ROWS, rows - set * ROWS, item.group);
    commit_copies();
  };
  // A BALANCED block has read the ends before, so it can afford to see whether any row needs its queries.
  constexpr bool ASKS = BALANCED && !SKIPS_IDLE;
  if (!ASKS) sync_named(TILE_BARRIER, CONSUMERS), load_queries();
  const int origin = row < rows ? args.packing.origin((item.first_row + row) * GROUPS + item.group) : 0;
  const Span span = span_of(args.rows, args.window, item.first_row, row);
  if (ASKS && any_named(TILE_BARRIER, CONSUMERS, span.sequence >= 0)) load_queries();
  if (row < ROWS_PER_LANE * 32) shared.spans[row] = span;
  if (PACKED && row < ROWS_PER_LANE * 32) shared.origins[row] = origin;
  if (!SKIPS_IDLE && args.ranges && item.begin == 0 && row < rows)
    write_range(args, item.first_row + row, item.group, span.low, span.high);
  if (LIST_CAPACITY && warp_id() < rows) {
    const Threshold threshold = find_threshold(args.sifting, item.first_row + warp_id());
    if (lane_id() == 0) shared.thresholds[warp_id()] = threshold;
  }
  wait_copies<0>();
  if constexpr (FOLDS) {
    sync_named(TILE_BARRIER, CONSUMERS);
    if (const int own = (warp_id() + set) % 4; own < ROWS) shared.tiles[set].fold(own);
  }
  fence_async_proxy();
  sync_named(TILE_BARRIER, CONSUMERS);
}

DEVICE Pass next_pass(const Shared& shared, int below, const Item& item) {
  Span spans[ROWS_PER_LANE];
#pragma unroll
  for (int i = 0; i < ROWS_PER_LANE; i++) spans[i] = shared.spans[row_of_lane(i)];
  return next_pass(spans, below, item);
}

// A bit for each set that has a row in the pass.
DEVICE u32 sets_in(const Shared& shared, const Pass& pass) {
  u32 sets = 0;
#pragma unroll
  for (int i = 0; i < ROWS_PER_LANE; i++)
    sets |= u32(shared.spans[row_of_lane(i)].sequence == pass.sequence) << row_of_lane(i) / ROWS;
  return __reduce_or_sync(ALL_LANES, sets);
}

// `row` is the thread's first in the tile.
DEVICE auto writer_for(const Args& args, const Shared& shared, const Item& item, int row, int sequence) {
  u32 rows = 0;
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++)
    rows |= u32(shared.spans[row + 4 * i].sequence == sequence && lane_id() % LANES_PER_ROW < 2) << i;
  const i64 flat_row = item.first_row + row;
#if LIST_CAPACITY
  const Threshold threshold = rows ? shared.thresholds[row] : Threshold{not_a_number(), not_a_number()};
  ListWriter writer{args.sifting, u32(flat_row), shared.spans + row, threshold};
  for (auto& pending : writer.places)
    for (u32& place : pending) place = ~0u;
  return writer;
#else
  float* out = args.out + flat_row * args.row_stride + item.group * args.group_stride - args.window.first;
  if (PACKED) out += shared.origins[row];
  return MatrixWriter{out, args.row_stride, shared.origins + row, shared.spans + row, rows, args.ranges != nullptr};
#endif
}

constexpr bool MAY_LACK_ROWS = BALANCED && SETS > 1;  // a set, in a pass

DEVICE void consume(const Args& args, Shared& shared, int warpgroup) {
  const int lane = threadIdx.x % 32;
  const int set = SETS > 1 ? warpgroup : 0, team = SETS > 1 ? 0 : warpgroup;
  Products products(shared.ring, shared.tiles[set]);
  u32 stage = 0;

  for (int round = 0, next; args.schedule.has_item(shared.share, round); round = next) {
    const Item item = args.schedule.item(shared.share, round);
    if (SKIPS_IDLE) begin_item(args, shared, item, set);  // first, as the search takes a while
    next = next_round(args.rows, args.window, shared.share, round);
    if (BALANCED && args.schedule.has_item(shared.share, next)) {
      const int first = item.first_row + (next - round) * TILE_ROWS + set * ROWS;
      const int rows = min(int(args.rows.count) - first, ROWS);
      QueryTile::prefetch(args.queries, first, rows, item.group, threadIdx.x % QueryTile::LOADERS);
    }
    if (!SKIPS_IDLE) begin_item(args, shared, item, set);
    if (!MIXED) products.take_weights(shared.tiles[set]);
    for (Pass pass{FAR}; (pass = next_pass(shared, pass.sequence, item)).sequence >= 0; stage += pass.stages()) {
      // If only one set has rows in the pass, as for a decode row among chunks, all sets work on its queries.
      const u32 sets = MAY_LACK_ROWS ? sets_in(shared, pass) : 0;
      const bool in_turns = MIXED && WGMMA && __popc(sets) == 1;
      const int served = in_turns ? sets / 2 : set;
      if (MIXED) products.take_weights(shared.tiles[served]);
      const auto writer = writer_for(args, shared, item, served * ROWS + own_row(lane, 0), pass.sequence);
      if (in_turns) score_pass<true>(shared.ring, products, writer, pass, stage, set);
      else if (!MAY_LACK_ROWS || sets >> set & 1) score_pass<false>(shared.ring, products, writer, pass, stage, team);
      else for (u32 at = 0; at < pass.stages(); at++) shared.ring.skip(stage + at);
      __syncwarp();  // shows the compiler that the loops are uniform
    }
  }
}

// The stages of tokens that all rows see, or at least 2^22 if there are more.
DEVICE u32 count_stages(const Rows& rows, Shared& shared) {
  u32 stages = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < rows.count; row += THREADS) {
    const Range range = rows.range(row);
    stages = min(stages + ceil_div(range.end - range.start, STAGE_KEYS), 1u << 22);
  }
  stages = __reduce_add_sync(ALL_LANES, stages);
  if (lane_id() == 0) shared.stages_by_warp[warp_id()] = stages;
  __syncthreads();
  return __reduce_add_sync(ALL_LANES, lane_id() < THREADS / 32 ? shared.stages_by_warp[lane_id()] : 0);
}

// Rows that are skipped have no samples, and empty lists.
DEVICE void skip(const Args& args) {
  if (COLUMNS != SAMPLED_TOKENS && !LIST_CAPACITY) return;
  for (int row = blockIdx.x * THREADS + threadIdx.x; row < args.rows.count; row += gridDim.x * THREADS) {
    const Range range = LIST_CAPACITY ? args.rows.range(row) : Range{};
    write_range(args, row, 0, range.start, range.end);
  }
}

// The producers end first, and so take the first rows. `warp` counts from theirs.
DEVICE void write_unranked(const Args& args, u32 warp) {
  const u32 count = u32(args.rows.count) * GROUPS;
  if (COLUMNS != TOKENS || LIST_CAPACITY || !args.window.unranked.k) return;
  for (u32 unit = warp * gridDim.x + blockIdx.x; unit < count; unit += THREADS / 32 * gridDim.x)
    args.window.unranked.write(unit, args.rows, args.rows.range(unit / GROUPS));
}

// With SKIPS_IDLE some tiles have no item, so a warp of each block writes the ranges.
DEVICE void write_ranges(const Args& args) {
#pragma unroll 1
  for (u32 unit = 32 * blockIdx.x + lane_id(); unit < u32(args.rows.count) * GROUPS; unit += 32 * gridDim.x) {
    const Span span = span_of(args.rows, args.window, unit / GROUPS, 0);
    write_range(args, unit / GROUPS, unit % GROUPS, span.low, span.high);
  }
}

// Four teams take a stage too soon to repay looking for whole shares.
DEVICE auto shortcut(Shared& shared) {
  if constexpr (!SKIPS_IDLE || TEAMS == 4) return NoShortcut{};
  else return WholeShares<THREADS / 32 - GUESSES>{shared.shares_by_warp, gridDim.x / GROUPS};
}

// Sets the ring up and finds the share. False if there is nothing to score.
DEVICE bool start(const Args& args, Shared& shared, const Producer& producer, bool produces) {
  const Schedule& schedule = args.schedule;
  if (BALANCED && warp_id() == CONSUMERS / 32) prefetch_all_lookups(args.rows);
  if (GUESSES && warp_id() == CONSUMERS / 32 + 1) prefetch_all_queries(args.queries, args.rows.count);
  if (!BALANCED && !ROUND_ROBIN && produces) prefetch_lookups(args.rows, schedule.item(shared.share, 0));
  if (BOX > 0 && !GUESSES && threadIdx.x == 96) prefetch_map(args.map);
  // A consumer warp is idle now, and asks sooner than the producers can.
  if (ROUND_ROBIN && threadIdx.x - 32 < EARLY_BOXES)
    prefetch_own_keys(producer, schedule.item(shared.share, 0), threadIdx.x - 32);
  if (!PACKED) wait_for_earlier_kernel(), let_next_kernel_start();
  if (MAY_SKIP && count_stages(args.rows, shared) < args.least_stages) return skip(args), false;
  // The first warps have rows to read.
  if (const u32 slot = CONSUMERS / 32 - 1 - warp_id(); slot < 4) {
    if (lane_id() == 0)
      for (u32 own = slot; own < STAGES; own += 4) shared.ring.init(own);
    fence_async_proxy();
  }
  if constexpr (BALANCED) {
    const auto steps_of = [&](u32 tile) {
      const int steps = steps_of_tile(args.rows, args.window, tile);
      return SKIPS_IDLE && !steps ? ALREADY_COUNTED : steps;
    };
    schedule.balance.find<GUESSES * SHARE_BARRIER, SKIPS_IDLE>(shared.share, shared.steps_by_warp, blockIdx.x / GROUPS,
                                                               schedule.tiles, steps_of, {}, shortcut(shared));
  }
  if (PACKED && !args.packing.wait_for_plan()) return false;
  if ((!BALANCED || GUESSES) && !produces) arrive_named(RING_BARRIER, GUESSES ? CONSUMERS + 32 : THREADS);
  return true;
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void scores(const __grid_constant__ Args args) {
  if (SPARE && args.packing.leaves_idle()) return;
  // The first warp is about to read the rows, so other warps ask for these.
  if (threadIdx.x == 64) prefetch_line(args.rows.ends.data);
  if (SEQUENCES_BYTES && threadIdx.x == 64) prefetch_line(args.rows.sequences.data);
  Shared& shared = afresh(shared_memory<Shared>());
  const int warpgroup = __shfl_sync(ALL_LANES, int(threadIdx.x) / WARPGROUP, 0);
  const Producer producer{shared.ring, args.rows, args.window, args.keys, args.map};
  if (GUESSES && __any_sync(ALL_LANES, warp_id() == THREADS / 32 - 1)) {
    if (lane_id() == 0) prefetch_map(args.map);
    prefetch_any_keys(producer, args.schedule.tiles);
    wait_for_earlier_kernel();
    let_next_kernel_start();
    sync_named(RING_BARRIER, CONSUMERS + 32);
  } else if (!start(args, shared, producer, warpgroup == SETS * TEAMS)) {
    return;
  }
  if (warpgroup < SETS * TEAMS) {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(args, TEAMS == 4 ? shared : shared_memory<Shared>(), warpgroup);  // `afresh` slows longer loops
    write_unranked(args, PRODUCER_WARPS + warp_id());
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<56>();
    producer.run(args.schedule, shared.share);
    if (SKIPS_IDLE && args.ranges && warp_id() == THREADS / 32 - 1) write_ranges(args);
    write_unranked(args, warp_id() - CONSUMERS / 32);
  }
}
