// The latents' gradient as int32 sums, which give the same bits in any order. Each token has its own unit: first the
// rows add up bounds on what they will add to it, and the unit is 2^-30 of the next power of two above that total.
#pragma once
#include "device/basics.cuh"

// Each slice of a token's sums has half of its latent's dimensions, and then half of its rope's.
constexpr int SLICES = 2, SLICE_LATENT_DIM = 256, SLICE_ROPE_DIM = 32, SLICE_DIM = SLICE_LATENT_DIM + SLICE_ROPE_DIM;

// A total of bounds must be exact too. A bound is rounded up to 8 bits, and goes to the bin for its exponent.
constexpr int BINS = 8, BIN_EXPONENTS = 32;

struct FixedPoint {
  u64* bins;      // [BINS, tokens]
  float* scales;  // [tokens]: the units in 1. It is 0 if nothing is added, and NaN if that is not finite.
  int* sums;      // [SLICES, tokens, SLICE_DIM]
  i64 tokens;

  DEVICE void add_bound(i64 token, float bound) const {
    const u32 rounded = min(((__float_as_uint(bound) & 0x7fffffff) + 0xffff) >> 16, 0x7f80u), exponent = rounded >> 7;
    const u64 term = u64(128 | rounded % 128) << exponent % BIN_EXPONENTS;
    if (rounded) atomicAdd(bins + exponent / BIN_EXPONENTS * tokens + token, term);
  }

  // Empties the token's bins. One bit is left spare, for the rounding of operands.
  DEVICE float take_scale(i64 token) const {
    double total = 0;  // in units of 2^-134
#pragma unroll
    for (int bin = BINS - 1; bin >= 0; bin--)
      total = total * double(1ull << BIN_EXPONENTS) + bins[bin * tokens + token];
    if (total == 0) return 0;
#pragma unroll
    for (int bin = 0; bin < BINS; bin++) bins[bin * tokens + token] = 0;
    const int above = int(__builtin_bit_cast(u64, total) >> 52) - 1022 - 134;
    return __uint_as_float(above > 128 ? 0x7fffffff : min(30 - above, 126) + 127 << 23);
  }

  DEVICE int* slice_of(i64 token, int slice) const { return sums + (slice * tokens + token) * SLICE_DIM; }
};
