// Which tokens a block of an MLA kernel attends to. With the macro EXTRA, those of a second cache follow the first's.
// sources.py packs these structs. Unless the macro PART_TILES is 0, a row's parts are *fixed*, and have so many tiles.
#pragma once
#include "attention/segments.cuh"
#include "device/cache_hints.cuh"
#include "device/tiles.cuh"

constexpr int TILE = 64;  // tokens
static_assert(!(EXTRA && BALANCED));

// In shares, fixed parts are those of sections.cuh. They grow with each whole band of a row, which so has at most 64.
constexpr bool SECTIONED = PART_TILES && BALANCED;
DEVICE u32 part_tiles(u32 length) {
  return SECTIONED ? PART_TILES + (max(length, 1u) - 1) / max(BAND_TOKENS, 1u) * (BAND_TOKENS / (64 * TILE)) : 1;
}

// A second cache with no indices is a *window*, whose length only the device knows.
constexpr bool HAS_WINDOW = EXTRA && !EXTRA_INDEX_BYTES;
// The tokens that plans expect, and those for which passes.cuh has room: EXTRA_LENGTH and MOST_WINDOW on the host.
constexpr int USUAL_WINDOW = 128, MOST_WINDOW = 1024;

// The columns of one row's indices that a block attends to. Without indices, columns are positions.
struct Span {
  Range range;
  int first, count;
  i64 offset;  // of the sequence, in a packed store

  DEVICE u32 tiles() const { return ceil_div(u32(count), u32(TILE)); }

  // Keeps tiles `begin` to `end`.
  DEVICE void narrow_to(int begin, int end) {
    const int skipped = clamp(begin, 0, int(tiles())) * TILE;
    first += skipped, count = max(min(count, clamp(end, 0, int(tiles())) * TILE) - skipped, 0);
  }
};

struct Columns {
  Span spans[1 + EXTRA];

  DEVICE const Span& own() const { return spans[0]; }
  DEVICE u32 tiles() const { return spans[0].tiles() + (EXTRA ? spans[EXTRA].tiles() : 0); }

  // Whether a fixed part may start there. The last takes all that a window has beyond the usual.
  DEVICE bool may_cut(u32 tile) const { return !HAS_WINDOW || tile < own().tiles() + USUAL_WINDOW / TILE; }
};

// The threads that search a row's indices together.
struct WholeBlock {
  static DEVICE u32 thread() { return threadIdx.x; }
  static DEVICE void sync() { __syncthreads(); }
};
struct OwnWarpgroup {
  static DEVICE u32 thread() { return threadIdx.x % WARPGROUP; }
  static DEVICE void sync() { sync_named(15 - threadIdx.x / WARPGROUP, WARPGROUP); }
};

template <class CacheRows, int BYTES, u32 BLOCK>
struct Source {
  static constexpr bool LISTED = BYTES > 0;
  static constexpr u32 PAGE = CacheRows::SIZE, DIVISOR = CacheRows::DIVISOR;
  using Index = typename Integers<BYTES>::Type;

  CacheRows rows;
  const Index* indices;
  i64 index_stride, width;
  Strided k, scale, rope;

  DEVICE const u8* at(const Strided& store, Place place) const { return store.at<PAGE>(place, 0); }
  DEVICE Index position(u32 row, u32 column) const {
    return LISTED ? position_in<BLOCK>((indices + row * index_stride)[column / BLOCK], column) : column;
  }
  DEVICE Span whole(Range range) const {
    return {range, LISTED ? 0 : range.start, range.end - range.start, PAGE ? 0 : rows.first_entry(range.sequence)};
  }

  // A warpgroup asks L2 for what a block reads first of a row.
  DEVICE void prefetch_lookups(u32 row) const {
    const u32 thread = threadIdx.x % WARPGROUP, column = thread * (128 / sizeof(Index));
    if (LISTED && column * BLOCK < u32(width)) prefetch_line(indices + row * index_stride + column);
    if (thread == 0) prefetch_line(rows.ends.data + row);
  }

  // A team's search for the last of the columns `first` to `stop` that is not padding, as short rows have much of it.
  template <class Team, int THREADS, int AT_ONCE>
  struct Search {
    static constexpr int BATCH = ceil_div(AT_ONCE, THREADS);
    const Index* list;
    u32 first, stop, column;
    Index found[BATCH];

    // It starts the first loads.
    DEVICE Search(const Source& source, u32 row, u32 first, u32 most)
        : list(source.indices + row * source.index_stride), first(first), stop(min(most, u32(source.width))),
          column(first + Team::thread()) {
      if constexpr (LISTED) load();
    }
    DEVICE void load() {
#pragma unroll
      for (int i = 0; i < BATCH; i++) found[i] = list[min(column + i * THREADS, stop - 1) / BLOCK];
    }
    // The columns up to it. This ends with the team's barrier.
    DEVICE int count(int (&scratch)[THREADS / 32]) {
      int used = 0;
      for (; column < stop; load()) {
#pragma unroll
        for (int i = 0; i < BATCH; i++, column += THREADS)
          if (column < stop && found[i] >= 0) used = column + 1 - first;
        if (column >= stop) break;
      }
      used = __reduce_max_sync(ALL_LANES, used);
      if (threadIdx.x % 32 == 0) scratch[Team::thread() / 32] = used;
      Team::sync();
#pragma unroll
      for (int other : scratch) used = max(used, other);
      return used;
    }
  };
};

using OwnSource = Source<Rows, INDEX_BYTES, INDEX_BLOCK>;
using ExtraRows =
    RowsOf<EXTRA_ENDS_BYTES, EXTRA_STARTS_BYTES, EXTRA_SEQUENCES_BYTES, EXTRA_LOCATOR_BYTES, EXTRA_PAGE_SIZE>;
using ExtraSource = Source<ExtraRows, EXTRA_INDEX_BYTES, 1>;

struct Latents : OwnSource {
  i64 parts;
  i64 part_columns;  // of the indices, in whole tiles; 1 where only the device can divide a row
  ExtraSource extra;

  // Without BALANCED. Parts that merge in a cluster have one `target`.
  DEVICE Segment part_of(u32 row, u32 part, u32 target) const {
    return {row, part * u32(part_columns), (part + 1) * u32(part_columns), target * u32(rows.count) + row};
  }

  // Calls `visit` with the source of a block's tile, its span, and the tile's number in that.
  template <class Visit>
  DEVICE void with_source(const Columns& columns, int tile, Visit visit) const {
    if (EXTRA && tile >= int(columns.own().tiles())) visit(extra, columns.spans[EXTRA], tile - columns.own().tiles());
    else visit(static_cast<const OwnSource&>(*this), columns.own(), tile);
  }

  DEVICE bool has_long_window(u32 row) const {
    if constexpr (!HAS_WINDOW) return false;
    const Range range = extra.rows.range(row);
    return range.end - range.start > MOST_WINDOW;
  }

  DEVICE void prefetch_lookups(u32 row) const {
    OwnSource::prefetch_lookups(row);
    if constexpr (EXTRA) extra.prefetch_lookups(row);
  }

  // Called by a whole team, and ends with its barrier. `meanwhile` runs once the loads are on their way.
  template <class Team = WholeBlock, int WARPS, class Work>
  DEVICE Columns columns(const Segment& segment, int (&scratch)[WARPS], Work meanwhile) const {
    if constexpr (EXTRA) return columns_of_both<Team>(segment.row, segment.first, scratch, meanwhile);
    u32 first = segment.first;
    Search<Team, 32 * WARPS, 2048> search(*this, segment.row, first, segment.stop);
    const Range range = DraftRun::of_warp(rows, segment.row).range;
    const i64 offset = PAGE_SIZE ? 0 : rows.first_entry(range.sequence);
    meanwhile();
    if constexpr (!SPARSE) {
      const u32 length = range.end - range.start, each = ceil_div(ceil_div(length, u32(TILE)), u32(parts)) * TILE;
      const u32 part = part_tiles(length) * TILE;
      const auto nearest_cut = [=](u32 at) { return SECTIONED ? (at + part / 2) / part * part : at; };
      first = nearest_cut(first);
      const u32 most = BALANCED ? nearest_cut(segment.stop) - first : each;
      first = min(BALANCED ? first : first * each, length);
      Team::sync();
      return {{{range, int(range.start + first), int(min(most, length - first)), offset}}};
    }
    const int used = search.count(scratch);
    return {{{range, int(first), range.end ? used : 0, offset}}};
  }

  // The parts share the tiles that the row really has.
  template <class Team, int WARPS, class Work>
  DEVICE Columns columns_of_both(u32 row, u32 part, int (&scratch)[WARPS], Work meanwhile) const {
    Search<Team, 32 * WARPS, 1024> own_search(*this, row, 0, TO_THE_END);
    ExtraSource::Search<Team, 32 * WARPS, 1024> extra_search(extra, row, 0, TO_THE_END);
    const Range own_range = rows.range(row), extra_range = extra.rows.range(row);
    meanwhile();
    Columns columns;
    Span &own = columns.spans[0], &other = columns.spans[EXTRA];
    own = whole(own_range), other = extra.whole(extra_range);
    if constexpr (LISTED) own.count = own_search.count(scratch) * (own_range.end > 0);
    if (LISTED == ExtraSource::LISTED) Team::sync();
    if constexpr (ExtraSource::LISTED) other.count = extra_search.count(scratch) * (extra_range.end > 0);
    const int each = PART_TILES && parts > 1 ? PART_TILES : ceil_div(columns.tiles(), u32(parts)), before = own.tiles();
    const auto cut = [&](int tile) { return !PART_TILES || columns.may_cut(tile) ? tile : int(columns.tiles()); };
    const int begin = cut(part * each), end = cut(part * each + each);
    own.narrow_to(begin, end), other.narrow_to(begin - before, end - before);
    return columns;
  }
};
