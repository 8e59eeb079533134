// The row and the 64 heads that a warpgroup of training's MLA kernels works on.
#pragma once
#include "attention/mla/gather.cuh"

constexpr int HEADS = WIDE, WARPS = WARPGROUP / 32;

struct Work {
  u32 row, first_head;
  bool reversed;  // it takes its tiles from the last to the first
  Columns columns;
  int tiles;

  // The whole block calls it, as it would `Latents::columns`.
  template <int BLOCK_WARPS, class Meanwhile>
  DEVICE void find_columns(const Latents& latents, int (&scratch)[BLOCK_WARPS], Meanwhile meanwhile, u32 part = 0) {
    columns = latents.columns(latents.part_of(row, part, 0), scratch, meanwhile);
    tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  }

  // The first of this thread's two heads; the other is 8 further on.
  DEVICE u32 head() const { return first_head + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4; }

  // From `[rows, heads]`, for those two.
  DEVICE float2 load_numbers(const float* x, i64 heads, float if_missing) const {
    const auto load = [&](u32 head) { return head < heads ? x[row * heads + head] : if_missing; };
    return {load(head()), load(head() + 8)};
  }

  // A warpgroup starts copying COUNT slabs of the heads' vectors, or the first `pieces` of each. The rest is zeros.
  template <int COUNT>
  DEVICE void copy_heads(const Floats& x, int heads, int first_dim, u8 (*to)[SLAB_BYTES], u32 pieces = 8) const {
    const u32 piece = threadIdx.x % 8;
#pragma unroll
    for (int pass = 0; pass < HEADS; pass += WARPGROUP / 8) {
      const int local = pass + threadIdx.x % WARPGROUP / 8, head = first_head + local;
      const u16* from = static_cast<u16*>(x.data) + x.offset(row, min(head, heads - 1)) + first_dim;
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        copy_once(to[i] + swizzled(local, piece), from + 64 * i + piece % pieces * 8, head < heads && piece < pieces);
    }
  }
};

// Lane l of a warpgroup's warp w follows token 16 * w + l % 16 of each tile.
struct Follower : Gather<WARPS> {
  const Latents& latents;
  const Work& work;
  int tile = work.reversed ? work.tiles + 1 : -2;

  DEVICE Follower(const Latents& latents, const Work& work) : latents(latents), work(work) { next(), next(); }
  DEVICE Place next() {
    const int step = work.reversed ? -1 : 1;
    const Place place = look_up(latents, work.row, work.columns, tile, step);
    tile += step;
    return place;
  }
};
