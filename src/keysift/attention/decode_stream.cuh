// One warp's stream of keys and values: it looks tokens up a batch at a time, and copies them a tile at a time.
#pragma once
#include "device/numbers.cuh"
#include "device/cache_hints.cuh"
#include "device/rows.cuh"
#include "device/tiles.cuh"
#include "device/warp.cuh"

enum Stored { STORED_16_BIT, STORED_INT8, STORED_E4M3 };

constexpr int TILE = 16;  // tokens
constexpr int BATCH = 10;  // tiles
constexpr int VECTOR_BYTES = STORED == STORED_16_BIT ? 2 * DIM : DIM;
constexpr int PIECES = VECTOR_BYTES / 16;
constexpr int SCALES = GROUPS ? GROUPS : 1;
constexpr bool SPARSE = INDEX_BYTES > 0;
static_assert(STAGES < BATCH);

using Position = Integers<INDEX_BYTES>::Type;

struct Source {
  Strided data, scales;
};

// Sixteen vectors, in swizzled panels of 128 bytes.
template <int BYTES>
struct Tile {
  u8 bytes[TILE * BYTES];

  DEVICE u8* piece(u32 row, u32 piece) { return bytes + piece / 8 * TILE * TILE_ROW_BYTES + swizzled(row, piece % 8); }
};

struct Buffers {
  Tile<VECTOR_BYTES> tiles[STAGES][2];  // keys, then values
  Place places[2 * BATCH][TILE];        // the next batch is looked up before this one is done
  float scales[2][SCALES][TILE];
};

// A warp takes the tiles that start at `first`, `step` tokens apart, up to `stop`.
struct Stream {
  Buffers& buffers;
  const Source& keys;
  const Source& values;
  const Position* list;
  int head;
  u32 first, step, stop;

  DEVICE bool has(u32 tile) const { return first + tile * step < stop; }
  DEVICE Place place(u32 tile, u32 token) const { return buffers.places[tile % (2 * BATCH)][token]; }

  DEVICE void list_positions(Position (&positions)[BATCH / 2], u32 tile) const {
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) {
      const u32 at = first + (tile + 2 * i + threadIdx.x % 32 / TILE) * step + threadIdx.x % TILE;
      const Position position = SPARSE ? list[min(at, stop - 1)] : at;
      positions[i] = at < stop ? position : -1;
    }
  }

  DEVICE void look_up(const Position (&positions)[BATCH / 2], const Rows& rows, Range range, u32 tile) const {
    Place* places = buffers.places[tile % (2 * BATCH)] + threadIdx.x % 32;
    Place found[BATCH / 2];
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) found[i] = rows.locate(range.sequence, positions[i], range.holds(positions[i]));
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) places[32 * i] = found[i];
    __syncwarp();
  }

  // The low lanes stand for a tile's keys, and the high lanes for its values.
  DEVICE const u8* scales_of(Place at) const {
    return threadIdx.x % 32 < TILE ? keys.scales.at(at, head) : values.scales.at(at, head);
  }

  // Always commits one group. A token that is not there reads as zeros.
  DEVICE void copy(u32 tile, int stage, bool is_value) const {
    const u32 lane = threadIdx.x % 32;
    if (has(tile)) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const Place at = place(tile, 4 * i + lane / 8);
        const u8* from = (is_value ? values : keys).data.at(at, head) + lane % 8 * 16;
        u8* to = buffers.tiles[stage][is_value].piece(4 * i + lane / 8, lane % 8);
#pragma unroll
        for (int panel = 0; panel < PIECES / 8; panel++)
          copy_async(to + panel * TILE * TILE_ROW_BYTES, from + panel * TILE_ROW_BYTES, at.present());
      }
    }
    commit_copies();
  }

  // The bits of this lane's scales, which are arbitrary for a token that is not there.
  DEVICE void load_scales(Place at, u32 (&bits)[SCALES]) const {
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
      bits[group] = HALF_SCALES ? reinterpret_cast<const u16*>(scales_of(at))[group]
                                : reinterpret_cast<const u32*>(scales_of(at))[group];
  }
};
