// One warp's stream of keys and values: it looks tokens up a batch at a time, and copies them a tile at a time.
#pragma once
#include "device/numbers.cuh"
#include "device/paging.cuh"
#include "device/prefetch.cuh"
#include "device/tiles.cuh"
#include "device/warp.cuh"

enum Stored { STORED_16_BIT, STORED_INT8, STORED_E4M3 };

constexpr int WARPS = 4;
constexpr int TILE = 16;  // tokens
constexpr int BATCH = 8;  // tiles
constexpr int VECTOR_BYTES = STORED == STORED_16_BIT ? 2 * DIM : DIM;
constexpr int PIECES = VECTOR_BYTES / 16;
constexpr int SCALES = GROUPS ? GROUPS : 1;
static_assert(STAGES <= BATCH);

struct Source {
  Strided data, scales;
};

// Sixteen vectors, in swizzled panels of 128 bytes.
template <int BYTES>
struct Tile {
  u8 bytes[TILE * BYTES];

  DEVICE u8* piece(int row, int piece) { return bytes + piece / 8 * TILE * TILE_ROW_BYTES + swizzled(row, piece % 8); }
};

struct Buffers {
  Tile<VECTOR_BYTES> tiles[STAGES][2];  // keys, then values
  int2 places[2 * BATCH][TILE];         // page and slot; the next batch is looked up before this one is done
  float scales[2][SCALES][TILE];
};

// A warp's share of a row: the tiles that start at `first`, WARPS tiles apart, up to `stop`.
struct Share {
  Range range;
  i64 list;  // where the row's indices start
  int first, stop, head;

  DEVICE int tiles() const { return ceil_div(max(stop - first, 0), WARPS * TILE); }
};

struct Stream {
  Buffers& buffers;
  const Share& share;
  const Source& keys;
  const Source& values;

  DEVICE Place place(int tile, int token) const {
    const int2 held = buffers.places[tile % (2 * BATCH)][token];
    return {held.x, held.y};
  }

  // Indices are read before the row's range is known, so that both loads are in flight together.
  DEVICE void list_positions(i64 (&positions)[BATCH / 2], const Ints& indices, int tile) const {
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) {
      const int at = share.first + (tile + 2 * i + threadIdx.x % 32 / TILE) * WARPS * TILE + threadIdx.x % TILE;
      positions[i] = at >= share.stop ? -1 : SPARSE ? indices[share.list + at] : at;
    }
  }

  DEVICE void look_up(const i64 (&positions)[BATCH / 2], const Rows& rows, int tile) const {
    Place places[BATCH / 2];
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++) {
      const bool wanted = positions[i] >= share.range.start && positions[i] < share.range.end;
      places[i] = wanted ? rows.locate(share.range.sequence, int(positions[i])) : Place{-1, 0};
    }
#pragma unroll
    for (int i = 0; i < BATCH / 2; i++)
      buffers.places[tile % (2 * BATCH) + 2 * i + threadIdx.x % 32 / TILE][threadIdx.x % TILE] = {int(places[i].page), places[i].slot};
    __syncwarp();
  }

  // Always commits one group. A token that is not there reads as zeros.
  DEVICE void copy(int tile, int stage, bool is_value) const {
    const Source& source = is_value ? values : keys;
    const int lane = threadIdx.x % 32;
    if (tile < share.tiles()) {
#pragma unroll
      for (int token = lane / 8, i = 0; i < 4; token += 4, i++) {
        const Place at = place(tile, token);
        const u8* from = source.data.at({max(at.page, i64(0)), at.slot}, share.head) + lane % 8 * 16;
#pragma unroll
        for (int piece = 0; piece < PIECES; piece += 8)
          copy_async(buffers.tiles[stage][is_value].piece(token, piece + lane % 8), from + piece * 16, at.present());
      }
      if (const Place at = place(tile, lane % TILE); GROUPS && at.present())
        prefetch_line(source.scales.at(at, share.head));
    }
    commit_copies();
  }

  // The low lanes get a key's scales and the high lanes a value's. Returns a bit for each token that is there.
  DEVICE u32 load_scales(int tile, float (&scales)[SCALES]) const {
    const Place at = place(tile, threadIdx.x % TILE);
    const u8* from = threadIdx.x % 32 < TILE ? keys.scales.at(at, share.head) : values.scales.at(at, share.head);
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      if constexpr (HALF_SCALES) scales[group] = unpack_f16(at.present() ? reinterpret_cast<const u16*>(from)[group] : 0).x;
      else scales[group] = at.present() ? reinterpret_cast<const float*>(from)[group] : 0;
    }
    return __ballot_sync(ALL_LANES, at.present());
  }
};
