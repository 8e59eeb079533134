// What sketch_logits.cu hands to sum_heads.cu: float16 logits in base 2, with -inf where a row sees no token, and a
// partial softmax for each aligned chunk. Rounding a logit costs far less than the sketch itself does.
#pragma once
#include "device/numbers.cuh"
#include "device/packing.cuh"
#include "device/unranked.cuh"

constexpr int CHUNK = 256;  // tokens
constexpr int HEADS = KEY_HEADS * GROUP;
constexpr u32 INFINITE_BITS = 0x7f800000, UNSEEN_HALF = 0xfc00;
constexpr float LOG2_E = 1.44269504f;

// Where logits and partial sums lie. A head has `width` columns for each row or, if they are PACKED, for all of them.
struct Layout {
  i64 width;
  Unranked unranked;  // such rows need neither
  Packing packing;

  DEVICE u32 chunks() const { return u32(width) / CHUNK; }
  // The chunk of a head's columns that would hold a row's position 0.
  DEVICE int origin(u32 row) const { return packing.origin(row * KEY_HEADS) / CHUNK; }
};

// The sum of 2^logit is `sum` x 2^peak.
struct alignas(8) PartialSum {
  float peak = -65504.f, sum = 0;  // a finite peak, so that the difference of two is never NaN

  DEVICE void raise_peak(float to) {
    const float higher = fmaxf(peak, to);
    sum = __fmul_rn(sum, fast_exp2(peak - higher)), peak = higher;  // never fused, so that every build gives these bits
  }

  template <int COUNT>
  DEVICE void add(const PartialSum (&others)[COUNT]) {
    float highest = peak;
#pragma unroll
    for (const PartialSum& other : others) highest = fmaxf(highest, other.peak);
    raise_peak(highest);
#pragma unroll
    for (const PartialSum& other : others) sum = __fmaf_rn(other.sum, fast_exp2(other.peak - peak), sum);
  }

  template <int COUNT>
  DEVICE void add(const u32 (&pairs)[COUNT]) {
    float highest = peak;
#pragma unroll
    for (const u32 pair : pairs) highest = fmaxf(highest, fmaxf(unpack_f16(pair).x, unpack_f16(pair).y));
    raise_peak(highest);
#pragma unroll
    for (const u32 pair : pairs) sum += fast_exp2(unpack_f16(pair).x - peak) + fast_exp2(unpack_f16(pair).y - peak);
  }

  // Over the lanes that agree in their lowest bits, below `first_step`. All get the same result.
  DEVICE void add_across_lanes(int first_step) {
    float highest = peak;
    for (int step = first_step; step < 32; step *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, step));
    raise_peak(highest);
    for (int step = first_step; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  }
};
