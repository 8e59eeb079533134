// The softmax under the macro INVARIANT, which the MLA kernels for Hopper round alike. Fixed parts do without it.
//
// A tile is first weighed alone, against a peak of its own, and so any block can do that. Peaks are whole numbers, so
// a power of two then lifts its rounded weights to the row's peak. Token 16w + 8r + 2c + e of a tile counts towards
// total c of four, which adds over r, then e, then w, each pairwise.
#pragma once
#include "attention/softmax.cuh"

// From the largest of a tile's dot products.
DEVICE float tile_peak(float top, float outer) { return fmaxf(ceilf(__fmul_rn(top, outer)), NO_PEAK); }
DEVICE float weight_in_tile(float dot, float outer, float peak) { return fast_exp2(fmaf(dot, outer, -peak)); }
DEVICE float add_four(float4 x) { return __fadd_rn(__fadd_rn(x.x, x.y), __fadd_rn(x.z, x.w)); }

// How a tile joins a query's running softmax.
struct Joining {
  float decay, lift;  // of the earlier sums, and of the tile's weights

  Joining() = default;
  DEVICE Joining(float& peak, float of_tile) : decay(raise_peak(peak, of_tile)), lift(fast_exp2(of_tile - peak)) {}

  DEVICE float total(float earlier, float of_tile) const { return fmaf(of_tile, lift, __fmul_rn(earlier, decay)); }
  DEVICE u32 lifted(u32 weights) const {
    if (TYPE == Operand::bf16) return multiply_bf16(weights, pack_bf16(lift, lift));
    return pack_f16(unpack_f16(weights).x * lift, unpack_f16(weights).y * lift);
  }
};

// A tile's weights, in a warpgroup whose wgmma rows are queries. Each thread has QUERIES of those, 1 or 2.
template <int QUERIES>
struct Weights {
  static constexpr int VECTORS = 2 * QUERIES;

  struct alignas(8 * QUERIES) Alone {
    float peak[QUERIES], total[QUERIES];
  };

  // In memory.
  using Words = uint4[VECTORS][WARPGROUP];
  using Softmaxes = Alone[WARPGROUP];

  u32 words[16] = {};  // as wgmma's first operand
  Alone alone;

  // The place in `words` of one that belongs to a query.
  DEVICE static constexpr int used(int i) { return i * 2 / QUERIES; }

  DEVICE void weigh(float (&dots)[32], float outer) {
#pragma unroll
    for (int r = 0; r < QUERIES; r++) alone.peak[r] = tile_peak(top_of_row(own_top(dots, r)), outer);
#pragma unroll
    for (int i = 0; i < 32; i++)
      if (row_of(i) < QUERIES) dots[i] = weight_in_tile(dots[i], outer, alone.peak[row_of(i)]);
#pragma unroll
    for (int r = 0; r < QUERIES; r++) {
      const auto of = [&](int w) {
        const float* x = dots + 8 * w + 2 * r;
        return add_four({x[0], x[4], x[1], x[5]});
      };
      alone.total[r] = add_four({of(0), of(1), of(2), of(3)});
    }
#pragma unroll
    for (int i = 0; i < 8 * QUERIES; i++) words[used(i)] = pack_operand(dots[2 * used(i)], dots[2 * used(i) + 1]);
  }

  template <class Store>
  DEVICE void put(Words& to, Softmaxes& softmaxes, Store store) const {
    const u32 own = threadIdx.x % WARPGROUP;
#pragma unroll
    for (int i = 0; i < 4 * VECTORS; i += 4)
      store(to[i / 4][own], uint4{words[used(i)], words[used(i + 1)], words[used(i + 2)], words[used(i + 3)]});
    store(softmaxes[own], alone);
  }
  DEVICE void put(Words& to, Softmaxes& softmaxes) const {
    put(to, softmaxes, [](auto& to, auto value) { to = value; });
  }

  DEVICE void take(const Words& from, const Softmaxes& softmaxes) {
    const u32 own = threadIdx.x % WARPGROUP;
#pragma unroll
    for (int i = 0; i < 4 * VECTORS; i += 4) {
      const auto [x, y, z, w] = from[i / 4][own];
      words[used(i)] = x, words[used(i + 1)] = y, words[used(i + 2)] = z, words[used(i + 3)] = w;
    }
    alone = softmaxes[own];
  }

  // Makes it a tile that joins with no effect on the softmax.
  DEVICE void forget() {
#pragma unroll
    for (int r = 0; r < QUERIES; r++) alone.peak[r] = NO_PEAK, alone.total[r] = 0;
  }

  // Lifts them, and gives the factors by which earlier sums must shrink.
  DEVICE float2 join(Softmax& row) {
    Joining joinings[QUERIES];
#pragma unroll
    for (int r = 0; r < QUERIES; r++) joinings[r] = {row.peak[r], alone.peak[r]};
#pragma unroll
    for (int r = 0; r < QUERIES; r++) row.total[r] = joinings[r].total(row.total[r], alone.total[r]);
#pragma unroll
    for (int i = 0; i < 8 * QUERIES; i++) words[used(i)] = joinings[i % QUERIES].lifted(words[used(i)]);
    return {joinings[0].decay, QUERIES > 1 ? joinings[QUERIES - 1].decay : 1};
  }
};
