// Attention for many rows of a sequence. A block takes 128 queries, which are the heads of one KV head in adjacent
// rows. One warpgroup loads, and two attend to 64 queries each. See docs/kernels/prefill.md.
//
// The tiles are of all that the rows see or, unless the macro INDEX_BLOCK is 0, of the union of their lists. A BALANCED
// block takes a share of a batch of draft rows, and its grid is KV heads x shares.
#include "attention/prefill/attender.cuh"
#include "attention/segments.cuh"

constexpr int THREADS = 3 * WARPGROUP;

struct Args {
  Runs runs;
  Strided k, v;
  Queries queries;
  Segments segments;
  Unions unions;
};

struct Shared : Workspace {
  Share share;
  int scratch[THREADS / 32];
};

// A LISTED block first takes shortcuts that only extreme numbers upset. If its sums show those, it goes through its
// tiles again, with running peaks, all masks, and values that are read back.
DEVICE bool must_repeat(bool own_vote = false) {
  return __any_sync(ALL_LANES, any_named(VERDICT, THREADS, own_vote));  // the vote shows that it is uniform
}

DEVICE void load_listed(const Args& args, Shared& shared, const Listing& listing) {
  const Run& run = listing.run;
  const Range own = lane_id() < run.rows ? args.runs.rows.range(run.first_row + lane_id()) : Range{};
  const Walk walk(listing);
  u32 first = 0;
  do {
    Listed next = walk.token_in(run.first_tile);
    const auto load_keys = [&](int tile) {
      const u32 iteration = first + tile;
      const int position = next.position();
      u32 rows = next.chosen.rows;
      if (BLOCK > 1 && __any_sync(ALL_LANES, position < run.common_start || position >= run.common_end))
        for (int row = 0; row < run.rows; row++)
          if (!Range{__shfl_sync(ALL_LANES, own.start, row), __shfl_sync(ALL_LANES, own.end, row)}.holds(position))
            rows &= ~(1u << row);
      const Place place = args.runs.rows.locate(run.sequence, position, rows);
      if (!place.present()) rows = 0;
      next = walk.token_in(run.first_tile + tile + 1);
      shared.hidden[iteration % MASKS].set_for_warp(rows);
      const Loader loader{place, rows, run.first_tile + tile < listing.winged_tiles};
      loader.copy<BLOCK >= TILE>(shared.keys, shared.key_tiles[iteration % STAGES], iteration, args.k, run.kv_head);
      shared.keys.loaded[iteration % STAGES].arrive_as_warp();
      return loader;
    };
    load_keys_ahead(run.tiles, load_keys, [&](int tile, const Loader& loader) {
      const u32 iteration = first + tile;
      Tile& values = shared.value_tiles[iteration % STAGES];
      loader.copy<true>(shared.values, values, iteration, args.v, run.kv_head);
      if (first && loader.clean(values) >> lane_id() & 1) atomicOr(&shared.spoilt_rows, loader.rows);
      shared.values.loaded[iteration % STAGES].arrive_as_warp();
    });
    first += run.tiles;
  } while (must_repeat());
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
  u32 first = 0;
  for_each_run(args, shared, [&](const Run& run, const Segment&) {
    Copier copier;
    const auto load_keys = [&](int tile) {
      const int position = (run.first_tile + tile) * TILE + Loader::own_slot();
      const u32 iteration = first + tile;
      const Place place = args.runs.rows.locate(run.sequence, position, position >= run.start && position < run.end);
      const Loader loader{place, 0, false, copier};
      loader.copy<false>(shared.keys, shared.key_tiles[iteration % STAGES], iteration, args.k, run.kv_head);
      loader.publish(shared.keys, iteration, __ballot_sync(ALL_LANES, !place.present()));
      if (tile == 1) copier.choose_policy(args.runs.rows, run.sequence, run.first_tile * TILE);
      return loader;
    };
    load_keys_ahead(run.tiles, load_keys, [&](int tile, const Loader& loader) {
      const u32 iteration = first + tile;
      Tile& values = shared.value_tiles[iteration % STAGES];
      loader.copy<true>(shared.values, values, iteration, args.v, run.kv_head);
      loader.publish(shared.values, iteration, run.all_see<TILE>(run.first_tile + tile) ? 0 : loader.clean(values));
    });
    first += run.tiles;
  });
}

DEVICE void write(const Args& args, Attender& attender, const Segment& segment = {}) {
  const Run& run = attender.run;
  const i64 moved_by = BALANCED ? i64(segment.target) - run.first_row : run.part * args.runs.rows.count;
  attender.write(args.segments.result(segment), moved_by);
}

DEVICE void attend_listed(const Args& args, Shared& shared, const Listing& listing, int half) {
#pragma unroll 1
  for (u32 first = 0;; first += listing.run.tiles) {
    Attender attender(args.queries, shared, listing.run, half, listing.winged_tiles);
    attender.is_repeat = first;
    attender.begin(args.runs.rows);
    if (listing.run.tiles) attender.attend(first);
    if (!must_repeat(!first && !attender.is_sound())) return write(args, attender);
  }
}

DEVICE void attend(const Args& args, Shared& shared, int half) {
  u32 first = 0;
  for_each_run(args, shared, [&](const Run& run, const Segment& segment) {
    Attender attender(args.queries, shared, run, half);
    attender.begin(args.runs.rows);
    if (run.tiles) attender.attend(first);
    first += run.tiles;
    write(args, attender, segment);
  });
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void prefill(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x == 0) shared.keys.init(), shared.values.init(), shared.spoilt_rows = 0;
  __syncthreads();
  wait_for_earlier_kernel();
  if (LISTED) let_next_kernel_start();
  if constexpr (BALANCED) args.segments.find(shared.share, shared.scratch, args.runs.rows);
  if (BALANCED && warp_id() == 0) args.segments.let_merge_start(shared.share, args.runs.rows);
  const Listing listing = LISTED ? Listing::of_block(args.runs, args.unions) : Listing{};
  if (listing.is_left()) return;
  if (role == 2) {
    shrink_registers<56>();
    if constexpr (LISTED) load_listed(args, afresh(shared), listing);
    else load(args, afresh(shared));
    commit_copies();
    wait_copies<0>();
  } else {
    grow_registers<224>();
    if (role == 1) arrive_named(PING_PONG, 2 * WARPGROUP);
    if constexpr (LISTED) attend_listed(args, shared, listing, role);
    else attend(args, shared, role);
    if (role == 0) sync_named(PING_PONG, 2 * WARPGROUP);
  }
}
