// The softmax under the macro INVARIANT, which all MLA kernels for Hopper but mla_codes.cu round alike.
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

// A tile's weights, in a warpgroup whose wgmma rows are queries.
struct Weights {
  u32 words[16];  // as wgmma's first operand
  Softmax alone;

  DEVICE static Weights of(float (&dots)[32], float outer) {
    Weights weights;
#pragma unroll
    for (int r = 0; r < 2; r++) weights.alone.peak[r] = tile_peak(top_of_row(own_top(dots, r)), outer);
#pragma unroll
    for (int i = 0; i < 32; i++) dots[i] = weight_in_tile(dots[i], outer, weights.alone.peak[row_of(i)]);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const auto of = [&](int w) {
        const float* x = dots + 8 * w + 2 * r;
        return add_four({x[0], x[4], x[1], x[5]});
      };
      weights.alone.total[r] = add_four({of(0), of(1), of(2), of(3)});
    }
#pragma unroll
    for (int i = 0; i < 16; i++) weights.words[i] = pack_operand(dots[2 * i], dots[2 * i + 1]);
    return weights;
  }

  // In memory, the words of a warpgroup's first COUNT threads lie apart from their softmaxes. `store(to, value)` takes
  // 16 bytes.
  template <u32 COUNT>
  using Words = uint4[4][COUNT];

  template <u32 COUNT, class Store>
  DEVICE void put(Words<COUNT>& to, Softmax (&softmaxes)[COUNT], Store store) const {
    const u32 *from = words, own = threadIdx.x % COUNT;
#pragma unroll
    for (int i = 0; i < 4; i++, from += 4) store(to[i][own], uint4{from[0], from[1], from[2], from[3]});
    store(softmaxes[own], alone);
  }
  template <u32 COUNT>
  DEVICE void put(Words<COUNT>& to, Softmax (&softmaxes)[COUNT]) const {
    put(to, softmaxes, [](auto& to, auto value) { to = value; });
  }

  // Later threads get those of the first again.
  template <u32 COUNT>
  DEVICE static Weights from(const Words<COUNT>& words, const Softmax (&softmaxes)[COUNT]) {
    Weights x;
    u32 *to = x.words, own = threadIdx.x % COUNT;
#pragma unroll
    for (int i = 0; i < 4; i++, to += 4) {
      const uint4 four = words[i][own];
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    x.alone = softmaxes[own];
    return x;
  }

  // Lifts them, and gives the factors by which earlier sums must shrink.
  DEVICE float2 join(Softmax& row) {
    const Joining joinings[] = {{row.peak[0], alone.peak[0]}, {row.peak[1], alone.peak[1]}};
#pragma unroll
    for (int r = 0; r < 2; r++) row.total[r] = joinings[r].total(row.total[r], alone.total[r]);
#pragma unroll
    for (int i = 0; i < 16; i++) words[i] = joinings[i % 2].lifted(words[i]);
    return {joinings[0].decay, joinings[1].decay};
  }
};
