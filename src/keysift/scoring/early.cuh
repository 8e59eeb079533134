// What a block asks L2 for while it is still working out its items. Only speed depends on it, so none of it waits for
// the kernel ahead.
#pragma once
#include "scoring/queries.cuh"

constexpr int EARLY_BOXES = 4;  // for each block. More gain nothing.

// The last warp calls `prefetch_any_keys`, and takes no part in finding the share.
constexpr bool GUESSES = SKIPS_IDLE && !MAY_SKIP && !PACKED && BOX > 0 && PAGE_SIZE > 0;

// The chain of loads from ends to page table to keys delays every call. This starts the first two together.
// Without the ends a block cannot know its own pages, but those that split a sequence fetch all of them between them.
DEVICE void prefetch_lookups(const Rows& rows, const Item& item) {
  const u32 thread = threadIdx.x % WARPGROUP;
  if (thread == 0) prefetch_line(rows.ends.data + item.first_row);
  if constexpr (PAGE_SIZE > 0 && SEQUENCES_BYTES == 0 && COLUMNS != LISTED_TOKENS) {
    const u32 pages = u32(rows.limit) / PAGE_DIVISOR, page = (pages * item.begin >> 32) + thread * 16;
    if (page < pages * item.end >> 32) prefetch_line(rows.table_row(item.first_row) + page);
  }
}

// The same for BALANCED blocks, whose warps between them fetch the first lines of every sequence's pages.
DEVICE void prefetch_all_lookups(const Rows& rows) {
  constexpr u32 LINE_PAGES = 128 / sizeof(*rows.locator.data);
  const u32 line = lane_id() * gridDim.x + blockIdx.x;
  if (line * 32 < rows.count) prefetch_line(rows.ends.data + line * 32);
  if (SEQUENCES_BYTES && line * 32 < rows.count) prefetch_line(rows.sequences.data + line * 32);
  if constexpr (PAGE_SIZE > 0) {
    const u32 sequences = rows.sequence_count, page = line / sequences * LINE_PAGES;
    if (page < u32(rows.limit) / PAGE_DIVISOR) prefetch_line(rows.table_row(line % sequences) + page);
  }
}

// A row's own, if all have equally many rows and come in order. Its pages can be looked up beside the real one.
DEVICE int likely_sequence(const Rows& rows, int row) {
  const int count = rows.sequence_count;
  return min(SEQUENCES_BYTES ? int(__fdividef((row + .5f) * count, int(rows.count))) : row, count - 1);
}

// With ROUND_ROBIN, box `number` of an item. The end and the page are looked up together.
DEVICE void prefetch_own_keys(const Producer& producer, const Item& item, u32 number) {
  const auto rows = producer.rows.unsettled();
  const u32 key = number * BOX;
  const u32 column = (item.split + key / STAGE_KEYS * item.splits) * STAGE_KEYS + key % STAGE_KEYS;
  const auto end = rows.ends.load(item.first_row);
  const auto sequence = rows.sequences.load(item.first_row, item.first_row);
  const int likely = likely_sequence(producer.rows, item.first_row);
  Place box = rows.locate(likely, column, column < u32(rows.limit));
  if (int(column) >= end | u64(sequence) >= u64(rows.sequence_count)) return;
  if (sequence != likely) box = rows.locate(sequence, column, column < u32(rows.limit));
  if (box.present()) producer.prefetch(box, item.group);
}

// A BALANCED block knows its own keys only after about 2 us, and memory would be idle until then. So each lane looks up
// a box near the start of some tile, beside its end, and the warp asks for a few that some block will need.
DEVICE void prefetch_any_keys(const Producer& producer, u32 tiles) {
  const auto rows = producer.rows.unsettled();
  const u32 number = lane_id() * (gridDim.x / GROUPS) + blockIdx.x / GROUPS;
  const float inverse = __fdividef(1, tiles);
  const u32 depth = (number + .5f) * inverse, turned = number + depth;  // or a block might see only a few tiles
  const u32 tile = min(turned - u32((turned + .5f) * inverse) * tiles, tiles - 1), column = depth * BOX;
  const Range range = rows.range(tile * TILE_ROWS);
  const int likely = likely_sequence(producer.rows, tile * TILE_ROWS);
  const Place box = rows.locate(likely, column, column < u32(rows.limit));
  const bool is_scored = range.sequence == likely && range.holds(column) && !producer.window.unranked.covers(range);
  const u32 needed = __ballot_sync(ALL_LANES, is_scored && box.present());
  if (needed >> lane_id() & 1 && __popc(needed << (31 - lane_id())) <= EARLY_BOXES)
    producer.prefetch(box, blockIdx.x % GROUPS);
}

// The blocks' warps between them ask for the first rows' queries, which would otherwise queue behind those keys.
DEVICE void prefetch_all_queries(const Queries& queries, u32 rows) {
#pragma unroll 1
  for (u32 unit = blockIdx.x; unit < min(rows * GROUPS, 4 * gridDim.x); unit += gridDim.x) {
#pragma unroll 1
    for (int head = lane_id(); head < HEADS; head += 32)
      QueryTile::prefetch(queries, unit / GROUPS, 1, unit % GROUPS, head);
  }
}
