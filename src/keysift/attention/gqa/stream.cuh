// One warp's stream of keys and values: it looks tokens up a batch at a time, and copies them a tile at a time.
#pragma once
#include "attention/copier.cuh"
#include "attention/positions.cuh"
#include "device/cache_hints.cuh"
#include "device/numbers.cuh"
#include "device/tiles.cuh"
#include "device/warp.cuh"

enum Stored { STORED_16_BIT, STORED_INT8, STORED_E4M3 };

constexpr int TILE = 16;  // tokens
constexpr int BATCH = 10;  // tiles
constexpr int VECTOR_BYTES = STORED == STORED_16_BIT ? 2 * DIM : DIM;
constexpr int PIECES = VECTOR_BYTES / 16;
constexpr int SCALES = GROUPS ? GROUPS : 1;
static_assert(STAGES < BATCH && (STAGES == 1 || !PACED));

struct Source {
  Strided data, scales;
};

// Sixteen vectors, in swizzled panels of 128 bytes.
template <int BYTES>
struct Tile {
  u8 bytes[TILE * BYTES];

  DEVICE u8* piece(u32 row, u32 piece) { return bytes + piece / 8 * TILE * TILE_ROW_BYTES + swizzled(row, piece % 8); }
};

// A lane's scales for one token. If they are copied they lie as in memory, and otherwise each has a word.
constexpr bool PAIRED_SCALES = COPIES_SCALES && HALF_SCALES;
constexpr int SCALE_WORDS = PAIRED_SCALES ? SCALES / 2 : SCALES;
struct alignas(4 * SCALE_WORDS) ScaleBits {
  u32 words[SCALE_WORDS];

  DEVICE float value(int group) const {
    if constexpr (!HALF_SCALES) return __uint_as_float(words[group]);
    const float2 pair = unpack_f16(words[PAIRED_SCALES ? group / 2 : group]);
    return PAIRED_SCALES && group % 2 ? pair.y : pair.x;
  }
};

struct Buffers {
  Tile<VECTOR_BYTES> tiles[STAGES][2];  // keys, then values
  Place places[2 * BATCH][TILE];        // the next batch is looked up before this one is done
  float scales[2][SCALES][TILE];
  ScaleBits copied_scales[STAGES][32];
};

// A warp takes the tiles that start at `first`, `step` tokens apart, up to `stop`.
struct Stream {
  Buffers& buffers;
  const Source& keys;
  const Source& values;
  const Position* list;
  int head;
  u32 first, step, stop;
  u32 skipped = 0;  // tokens, which `skip` has left until last
  Copier copier;

  DEVICE bool has(u32 tile) const { return first + tile * step < stop; }
  DEVICE u32 start_of(u32 tile) const {
    const u32 at = first + tile * step + (tile < STAGES ? 0 : skipped);
    return at - stop < skipped ? at - (ceil_div(stop - first, step) - STAGES) * step : at;
  }
  DEVICE Place place(u32 tile, u32 token) const { return buffers.places[tile % (2 * BATCH)][token]; }

  // Starts the chain of lookups. The kernel ahead may still be writing these lines, as they go no further than L2.
  DEVICE void prefetch_lookups(const Rows& rows, int row) const {
    const u32 lane = threadIdx.x % 32;
    if (SPARSE && lane < BATCH && has(lane)) prefetch_line(list + first / INDEX_BLOCK + lane * step / INDEX_BLOCK);
    if (threadIdx.x == 0) prefetch_line(rows.ends.data + row);
    if (SEQUENCES_BYTES && threadIdx.x == 0) prefetch_line(rows.sequences.data + row);
  }

  // Two lines of each key, to keep memory busy while the first tile is worked on.
  DEVICE void prefetch_keys(u32 tile) const {
    const Place at = place(tile, threadIdx.x % TILE);
    const int offset = threadIdx.x % 32 / TILE * TILE_ROW_BYTES;
    if (has(tile) && at.present() && offset < VECTOR_BYTES) prefetch_line(keys.data.at(at, head) + offset);
  }

  DEVICE void list_positions(Position (&positions)[BATCH / 2], u32 tile) const {
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) {
      const u32 at = start_of(tile + 2 * i + threadIdx.x % 32 / TILE) + threadIdx.x % TILE;
      const Position position = SPARSE ? position_in(list[min(at, stop - 1) / INDEX_BLOCK], at) : at;
      positions[i] = at < stop ? position : -1;
    }
  }

  // The FIRST batch also starts tile 0's keys, without waiting for the other lookups.
  template <bool FIRST>
  DEVICE void look_up(const Position (&positions)[BATCH / 2], const Rows& rows, Range range, u32 tile) {
    Place* places = buffers.places[tile % (2 * BATCH)] + threadIdx.x % 32;
    Place found[BATCH / 2];
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) found[i] = rows.locate(range.sequence, positions[i], range.holds(positions[i]));
    if constexpr (FIRST) {
      places[0] = found[0];
      __syncwarp();
      copy(0, 0, false);
    }
    u32 used = FIRST;
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) {
      if (i || !FIRST) places[32 * i] = found[i];
      if (found[i].present()) used = 2 * i + threadIdx.x % 32 / TILE + 1;
    }
    // Tiles of padding at the end of a list would hold the whole block up.
    if (SPARSE && !has(tile + BATCH)) stop = min(stop, first + (tile + __reduce_max_sync(ALL_LANES, used)) * step);
    __syncwarp();
  }

  // Once the first tiles are on their way, leaves the next `tokens` until it has reached `stop`, if there are so many.
  DEVICE void skip(u32 tokens, const Rows& rows, Range range) {
    if (!has(STAGES + tokens / step)) return;
    skipped = tokens / step * step;
    Position positions[BATCH / 2];
    list_positions(positions, 0), look_up<false>(positions, rows, range, 0);
  }

  // The low lanes stand for a tile's keys, and the high lanes for its values.
  DEVICE const u8* scales_of(Place at) const {
    const u8 *of_key = keys.scales.at(at, head), *of_value = values.scales.at(at, head);
    return threadIdx.x % 32 < TILE ? of_key : of_value;
  }

  // Always commits one group. A token that is not there reads as zeros. With COPIES_SCALES, all go with the keys.
  DEVICE void copy(u32 tile, int stage, bool is_value) const {
    const u32 lane = threadIdx.x % 32;
    if (has(tile)) {
      // A lane works out one token's address, and eight lanes copy each token.
      const Place at = place(tile, lane % TILE);
      const u64 own = u64((is_value ? values : keys).data.at(at, head));
      const u32 present = __ballot_sync(ALL_LANES, at.present()) >> lane / 8;
      const u8* from[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        from[i] = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, own, 4 * i + lane / 8)) + lane % 8 * 16;
      if (COPIES_SCALES && !is_value)
        copy_async<sizeof(ScaleBits)>(&buffers.copied_scales[stage][lane], scales_of(at), at.present());
      const u32 first_piece = swizzled(lane / 8, lane % 8);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        u8* to = buffers.tiles[stage][is_value].bytes + (first_piece ^ i % 2 * swizzled(4, 0)) + i / 2 * swizzled(8, 0);
#pragma unroll
        for (int panel = 0; panel < PIECES / 8; panel++)
          copier(to + panel * TILE * TILE_ROW_BYTES, from[i] + panel * TILE_ROW_BYTES, present >> 4 * i & 1);
      }
    }
    commit_copies();
  }

  // Scales that are not copied. They are arbitrary for a token that is not there.
  DEVICE void load_scales(u32 tile, ScaleBits& bits) const {
    const u8* from = scales_of(place(tile, threadIdx.x % TILE));
#pragma unroll
    for (int i = 0; i < (COPIES_SCALES ? 0 : GROUPS); i++)
      bits.words[i] = HALF_SCALES ? reinterpret_cast<const u16*>(from)[i] : reinterpret_cast<const u32*>(from)[i];
  }
};
