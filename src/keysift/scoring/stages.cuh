// The ring of key tiles in shared memory, and the producer warps that fill it.
#pragma once
#include "device/bulk.cuh"
#include "device/tiles.cuh"
#include "scoring/work.cuh"

enum NamedBarrier { RING_BARRIER = 1, TILE_BARRIER, SHARE_BARRIER, TURN_BARRIERS };

constexpr int CONSUMERS = SETS * TEAMS * WARPGROUP;
constexpr int PRODUCER_WARPS = STAGES < 4 ? STAGES : 4;
constexpr int THREADS = CONSUMERS + 32 * PRODUCER_WARPS;
// Two teams are too few to hide each other's sums over heads, but each has registers for both halves of a stage.
constexpr bool DOUBLES = WGMMA && TEAMS == 2;
constexpr int STAGE_TEAMS = TEAMS == 4 ? 2 : 1;  // that share a stage
constexpr int PANELS = KEY_BYTES / TILE_ROW_BYTES;
constexpr int ENTRY_SIZE = COLUMNS == TOUCHED_BLOCKS || COLUMNS == WHOLE_BLOCKS ? BLOCK_SIZE : 1;
constexpr int KEYS_PER_LANE = STAGE_KEYS / 32;
static_assert(STAGES % PRODUCER_WARPS == 0, "a slot has one producer, or its barrier's parity would be ambiguous");

struct Keys {
  Strided data, scales;
  i64 box_head_stride;  // in elements
};

struct Ring {
  u8 keys[STAGES][PANELS][STAGE_KEYS * TILE_ROW_BYTES];
  float scales[STAGES][STAGE_KEYS];
  int entries[STAGES][STAGE_KEYS];  // -1 where there is no key
  int plain[STAGES];                // every key is there, and every row of the pass sees it and does not force it
  Barrier ready[STAGES], empty[STAGES];

  DEVICE void init(int slot) {
    ready[slot].init(32 + 1 + (BOX > 0));  // each lane's small copies, the warp's notes, and the boxes
    empty[slot].init(4 * SETS * STAGE_TEAMS);
  }

  // For a consumer that has no use for a stage.
  DEVICE void skip(u32 stage) {
    ready[stage % STAGES].wait(stage / STAGES % 2);
    empty[stage % STAGES].arrive_as_warp();
  }
};

// The entries that some row of a pass sees, and those that all see and none forces.
struct Reach {
  int start = FAR, end = 0, plain_start = 0, plain_end = FAR;

  DEVICE Reach(const Span (&spans)[ROWS_PER_LANE], int sequence) {
    for (const Span& span : spans) {
      if (span.sequence != sequence) continue;
      const bool listed = COLUMNS == LISTED_TOKENS;
      const int from = listed ? span.start : span.low, to = listed ? span.end : span.high;
      start = min(start, from), plain_start = max(plain_start, max(from, span.head_end));
      end = max(end, to), plain_end = min(plain_end, min(to, span.tail_start));
    }
    start = FROM_ZERO ? 0 : least_of_rows(start), plain_start = most_of_rows(plain_start);
    end = most_of_rows(end), plain_end = least_of_rows(plain_end);
  }
};

// The token that stands for a block. Multiples of the golden ratio fall in step with no period.
DEVICE int sampled(u32 block) { return block * BLOCK_SIZE + __umulhi(block * 0x9e3779b1, BLOCK_SIZE); }

struct Producer {
  Ring& ring;
  const Rows& rows;
  const Window& window;
  const Keys& keys;
  const TensorMap& map;

  // Negative past the end of a list.
  DEVICE int entry_of(const int* list, int column) const {
    if constexpr (COLUMNS != LISTED_TOKENS) return column;
    const u32 place = u32(column) / BLOCK_SIZE;
    const int block = list[min(place, u32(window.block_count) - 1)];
    return (place < u32(window.block_count) ? block : -1) * BLOCK_SIZE + int(u32(column) % BLOCK_SIZE);
  }

  DEVICE void gather(int slot, int first_key, const u8* mine) const {
    constexpr int PIECES = KEY_BYTES / 16;
    const int lane = threadIdx.x % 32, piece = lane % PIECES;
#pragma unroll
    for (int step = 0; step < 32; step += 32 / PIECES) {
      const int key = step + lane / PIECES;
      const u8* from = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(mine), key));
      copy_async(&ring.keys[slot][piece / 8][swizzled(first_key + key, piece % 8)], from + piece * 16);
    }
  }

  // Where the tensor map has the box that starts at `entry`. Its `slot` is a token if the store is packed.
  DEVICE Place find_box(int sequence, int entry, bool wanted) const {
    if constexpr (PAGE_SIZE > 0) return rows.locate<ENTRY_SIZE>(sequence, entry, wanted);
    // The box may hang over either end of the store, where it reads zeros.
    const i64 token = rows.first_entry<ENTRY_SIZE>(sequence) + entry;
    return {wanted && token > -BOX && token < rows.store_size ? 0 : -1, int(token)};
  }

  DEVICE int box_x(int group, int panel) const {
    return group * int(keys.box_head_stride) + panel * (TILE_ROW_BYTES / ELEMENT_BYTES);
  }

  // Brings a box into L2.
  DEVICE void prefetch(Place box, int group) const {
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) prefetch_box(map, box_x(group, panel), box.slot, box.page);
#pragma unroll
    for (int i = 0; SCALED && i < BOX; i += 32) prefetch_line(keys.scales.at({box.page, box.slot + i}, group));
  }

  DEVICE static Place place_in(Place box, int key) {
    return {PAGE_SIZE ? box.page : box.slot + key, PAGE_SIZE ? box.slot + key : 0};
  }
  DEVICE bool is_whole(Place box) const { return PAGE_SIZE || (box.slot >= 0 && box.slot <= rows.store_size - BOX); }

  // Each lane has at most one box.
  DEVICE void copy_boxes(int slot, int group, Place box, bool with_scales) const {
    const int lane = threadIdx.x % 32, boxes = __popc(__ballot_sync(ALL_LANES, box.present()));
    if (lane == 0) ring.ready[slot].arrive_expecting(boxes * BOX * (KEY_BYTES + 4 * with_scales));
    __syncwarp();
    if (!box.present()) return;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      const int x = box_x(group, panel);
      u8* to = &ring.keys[slot][panel][lane * BOX * TILE_ROW_BYTES];
      if constexpr (READ_ONCE) copy_box_once(to, map, x, box.slot, box.page, ring.ready[slot]);
      else copy_box(to, map, x, box.slot, box.page, ring.ready[slot]);
    }
    if (!with_scales) return;
    const u8* from = keys.scales.at(place_in(box, 0), group);
    if constexpr (READ_ONCE) copy_bulk_once(&ring.scales[slot][lane * BOX], from, 4 * BOX, ring.ready[slot]);
    else copy_bulk(&ring.scales[slot][lane * BOX], from, 4 * BOX, ring.ready[slot]);
  }

  // Most stages need no lookup but their boxes', and no list of entries.
  DEVICE void finish_plain(int slot, int group, Place box, bool gathers_scales) const {
#pragma unroll
    for (int i = 0; gathers_scales && i < KEYS_PER_LANE; i++) {
      const int key = 32 * i + threadIdx.x % 32, lane = key / max(BOX, 1);
      const Place first{__shfl_sync(ALL_LANES, box.page, lane), __shfl_sync(ALL_LANES, box.slot, lane)};
      copy_scale(slot, key, group, place_in(first, key - lane * BOX));
    }
    finish(slot, true, gathers_scales);
  }

  DEVICE void copy_scale(int slot, int key, int group, Place place) const {
    if constexpr (READ_ONCE) copy_once<4>(&ring.scales[slot][key], keys.scales.at(place, group));
    else copy_async<4>(&ring.scales[slot][key], keys.scales.at(place, group));
  }

  DEVICE void finish(int slot, bool plain, bool has_small_copies) const {
    if (has_small_copies) ring.ready[slot].arrive_after_copies();
    if (threadIdx.x % 32 == 0) ring.plain[slot] = plain;
    __syncwarp();
    if (threadIdx.x % 32 == 0) has_small_copies ? ring.ready[slot].arrive() : ring.ready[slot].arrive(32 + 1);
  }

  // A whole warp loads one stage. A key that is not there holds arbitrary bytes, which reach only its own scores.
  DEVICE void load(u32 stage, const int* list, int sequence, int group, const Reach& reach, int column) const {
    const int lane = threadIdx.x % 32, slot = stage % STAGES;
    const auto wait_for_slot = [&] { ring.empty[slot].wait(stage / STAGES % 2 ^ 1); };
    bool gathers_scales = SCALED;
    // The boxes go first, as every instruction before them delays a short call.
    if constexpr (BOX > 0) {
      const int entry = entry_of(list, column + lane * BOX % STAGE_KEYS);
      const bool wanted = lane < STAGE_KEYS / BOX && entry + BOX > reach.start && entry < reach.end;
      const Place box = find_box(sequence, entry, wanted);
      const bool is_aligned = !box.present() || (is_whole(box) && box.slot % 4 == 0);
      if (ADJACENT_SCALES) gathers_scales = !PAGE_SIZE && !__all_sync(ALL_LANES, is_aligned);
      wait_for_slot();
      // The first stages are asked for in order. In a race, the first might come last and all work would wait for it.
      if (stage - 1 < PRODUCER_WARPS - 1) sync_named(TURN_BARRIERS + stage - 1, 64);
      copy_boxes(slot, group, box, SCALED && !gathers_scales);
      if (stage < PRODUCER_WARPS - 1) arrive_named(TURN_BARRIERS + stage, 64);
      const bool is_inside = column >= reach.plain_start && column + STAGE_KEYS <= reach.plain_end;
      const bool is_full = (box.present() && is_whole(box)) || lane >= STAGE_KEYS / BOX;
      if (COLUMNS == TOKENS && __all_sync(ALL_LANES, is_inside && is_full))
        return finish_plain(slot, group, box, gathers_scales);
    }
    Place places[KEYS_PER_LANE];
    int entries[KEYS_PER_LANE];
#pragma unroll
    for (int i = 0; i < KEYS_PER_LANE; i++) entries[i] = entry_of(list, column + 32 * i + lane);
#pragma unroll
    for (int i = 0; i < KEYS_PER_LANE; i++) {
      const int stored = COLUMNS == SAMPLED_TOKENS ? sampled(entries[i]) : entries[i];
      places[i] = rows.locate<ENTRY_SIZE>(sequence, stored, entries[i] >= reach.start && entries[i] < reach.end);
    }
    if constexpr (BOX == 0) wait_for_slot();
    bool plain = true;
#pragma unroll
    for (int i = 0; i < KEYS_PER_LANE; i++) {
      const bool present = places[i].present();
      plain = plain && present && entries[i] >= reach.plain_start && entries[i] < reach.plain_end;
      ring.entries[slot][32 * i + lane] = present ? entries[i] : -1;
      if (gathers_scales && present) copy_scale(slot, 32 * i + lane, group, places[i]);
      if constexpr (BOX == 0) gather(slot, 32 * i, keys.data.at(places[i], group));
    }
    finish(slot, __all_sync(ALL_LANES, plain), BOX == 0 || gathers_scales);
  }

  // The warps take stages round-robin, so that several page lookups are in flight.
  DEVICE void run(const Schedule& schedule, const Share& share) const {
    const int warp = threadIdx.x / 32 % PRODUCER_WARPS;
    u32 stage = 0;
    for (int round = 0; schedule.has_item(share, round); round = next_round(rows, window, share, round)) {
      const Item item = schedule.item(share, round);
      const int* list = window.blocks + (i64(item.first_row) * GROUPS + item.group) * window.block_count;
      Span spans[ROWS_PER_LANE];
#pragma unroll
      for (int i = 0; i < ROWS_PER_LANE; i++)
        spans[i] = span_of(rows, window, item.first_row, row_of_lane(i));
      if (!BALANCED && round == 0) sync_named(RING_BARRIER, THREADS);  // the consumers have set the ring up
      for (Pass pass{FAR}; (pass = next_pass(spans, pass.sequence, item)).sequence >= 0; stage += pass.stages()) {
        const Reach reach(spans, pass.sequence);
        for (u32 at = (warp - stage) % PRODUCER_WARPS; pass.column(at) < u32(pass.stop); at += PRODUCER_WARPS)
          load(stage + at, list, pass.sequence, item.group, reach, pass.column(at));
      }
    }
    if (BOX > 0 && warp && stage == warp) arrive_named(TURN_BARRIERS + warp - 1, 64);  // its turn came, with no stage
    commit_copies();
    wait_copies<0>();
  }
};
