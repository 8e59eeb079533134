// Every query head's logits against a sketch. A warp takes one key head.
#include "device/shares.cuh"
#include "selection/mass/sketch_queries.cuh"

struct Args {
  Rows rows;
  Balance balance;
  Strided codes, scales;
  QuerySource q;
  uint4* logits;  // eights
  PartialSum* partial_sums;
  Layout layout;
  double scale;  // to base 2 or, if CAPPED, to the argument of the tanh
  double cap;    // in base 2
  i64 early_pages, code_bytes, scale_bytes;  // see prefetch_pages
};

constexpr int QUERY_TILES = (RUN_ROWS * GROUP + 3) / 4;

// A lane's logits for its eight tokens, as pairs of float16.
DEVICE void find_logits(u32 (&pairs)[QUERY_TILES][4], const Ring& ring, const Slot& slot,
                        const Queries (&all)[QUERY_TILES], float cap) {
  float scales[8];
  ring.read_scales(scales, slot);
#pragma unroll
  for (int pair = 0; pair < 4; pair++) {
    u32 words[PIECES + 1][2];
    ring.read_pair(words, slot, 2 * pair);
    int products[QUERY_TILES][4] = {};
#pragma unroll
    for (int i = 0; i < OPERANDS; i += 2) {
      const u32(&own)[2] = words[i / IN_BYTE];
      const u32 codes[4] = {widened(own[0], i), widened(own[1], i), widened(own[0], i + 1), widened(own[1], i + 1)};
#pragma unroll
      for (int at = 0; at < QUERY_TILES; at++) mma_bytes(products[at], codes, all[at].digits[i], all[at].digits[i + 1]);
    }
#pragma unroll
    for (int at = 0; at < QUERY_TILES; at++) {
      float found[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int twice = 2 * DIGIT * products[at][2 * i] + (2 * products[at][2 * i + 1] - all[at].centre);
        found[i] = float(twice) * (all[at].factor * scales[2 * pair + i]);
        if constexpr (CAPPED) found[i] = cap * (1 - __fdividef(2, 1 + fast_exp2(2 * LOG2_E * found[i])));
      }
      pairs[at][pair] = pack_f16(found[0], found[1]);
    }
  }
}

// Keeps a lane's logits from `start` to `end`, of 8.
DEVICE void hide_unseen(u32 (&pairs)[4], int start, int end) {
  if (start <= 0 && end >= 8) return;
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (i < start || i >= end) pairs[i / 2] = __byte_perm(pairs[i / 2], UNSEEN_HALF, i % 2 ? 0x5410 : 0x3254);
}

DEVICE void weigh_stages(const Args& args, Ring& ring, const Queries (&all)[QUERY_TILES]) {
  PartialSum sums[QUERY_TILES];
#pragma unroll 1
  for (u32 stage = 0; stage < ring.stages; stage++) {
    u32 pairs[QUERY_TILES][4];
    find_logits(pairs, ring, ring.take(stage), all, args.cap);
    const u32 position = ring.first_token(stage) + lane_id() / 4 * 8;
#pragma unroll
    for (int at = 0; at < QUERY_TILES; at++) {
      const Queries& queries = all[at];
      u32(&own)[4] = pairs[at];
      hide_unseen(own, STARTS_BYTES ? queries.start - position : 0, ring.is_present() ? queries.end - position : 0);
      const u32 chunk = queries.origin + position / CHUNK;
      const bool has_room = queries.has_room(position);
      if (has_room) args.logits[u64(chunk) * (CHUNK / 8) + position % CHUNK / 8] = {own[0], own[1], own[2], own[3]};
      sums[at].add(own);
      if (stage % CHUNK_STAGES < CHUNK_STAGES - 1) continue;
      sums[at].add_across_lanes(4);
      if (has_room && lane_id() < 4) args.partial_sums[chunk] = sums[at];
      sums[at] = {};
    }
  }
  ring.sync_team();
}

// Asks L2 for the first `early_pages` of each row, of which a page has so many bytes, while the kernels before this one
// leave memory idle. What it reads may be stale, and so must pass L1 by.
DEVICE void prefetch_pages(const Args& args) {
  const Rows& rows = args.rows;
  const u32 blocks = gridDim.x * gridDim.y, count = rows.count;
  const u32 number = threadIdx.x * blocks + blockIdx.y * gridDim.x + blockIdx.x, row = number % count;
  const u32 column = number / count;
  if (column >= args.early_pages || column * PAGE_SIZE >= rows.limit) return;
  const u64 sequence = SEQUENCES_BYTES ? __ldcg(rows.sequences.data + row) : row;
  if (sequence >= rows.sequence_count) return;
  const u64 page = __ldcg(rows.table_row(sequence) + column);
  const auto end = __ldcg(rows.ends.data + row);
  if (page >= rows.store_size || column * PAGE_SIZE >= end || end <= args.layout.unranked.k) return;
  prefetch_to_l2(args.codes.base + page * args.codes.page_stride, args.code_bytes);
  prefetch_to_l2(args.scales.base + page * args.scales.page_stride, args.scale_bytes);
}

struct Shared {
  Slot slots[STAGES];
  Share share;
  int by_warp[WARPS];
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) sketch_logits(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  if (SPARE && args.layout.packing.leaves_idle()) return;
  prefetch_pages(args);
  const u32 first_head = blockIdx.x * BLOCK_HEADS;
  const Seat seat(args.codes, args.scales, first_head);
  if (!PACKED) wait_for_earlier_kernel(), let_next_kernel_start();
  args.balance.find(shared.share, shared.by_warp, blockIdx.y, args.rows.count, [&](u32 row) {
    const DraftRun run = DraftRun::at(args.rows, row);
    const bool has_work = run.rows && !args.layout.unranked.covers(run.range);
    return has_work ? ceil_div(run.range.end, CHUNK) - run.range.start / CHUNK : ALREADY_COUNTED;
  });
  const Share share = shared.share;
  if (PACKED && !args.layout.packing.wait_for_plan()) return;
  for (u32 row = share.begin.unit; share.reaches(row); row++) {
    const DraftRun run = DraftRun::at(args.rows, row);
    const int origin = run.range.start / CHUNK;
    const int first = origin + (row == share.begin.unit ? share.begin.step : 0) + warp_id() / BLOCK_HEADS;
    const int stop = row == share.end.unit ? origin + share.end.step : ceil_div(run.range.end, CHUNK);
    if (!run.rows || args.layout.unranked.covers(run.range) || first >= stop) continue;
    Ring ring{shared.slots, args.rows, args.codes, args.scales, seat, run.range, u32(first)};
    ring.stages = ceil_div(stop - first, TEAMS) * CHUNK_STAGES;
    ring.look_up(0);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) ring.start(stage);
    Queries queries[QUERY_TILES];
#pragma unroll
    for (int at = 0; at < QUERY_TILES; at++)
      queries[at].load(args.q, args.rows, args.layout, run, row, first_head + seat.head(), 4 * at, args.scale);
    weigh_stages(args, ring, queries);
  }
}
