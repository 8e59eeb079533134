// The sum of partial softmaxes, for four dimensions.
#pragma once
#include "attention/result.cuh"

struct Sum {
  float4 values;
  float peak, total;
};

// With HALF_PARTS, 256 float16 values are followed by their float32 scale, in 16 bytes.
constexpr u32 SCALED_VECTORS = 64;

// Vector `number` of all the partial results. `as_term` decodes it, so that many loads can be in flight.
template <bool READ_ONCE = false>
DEVICE float4 load_part(const void* outs, u32 number) {
  const float4* plain = static_cast<const float4*>(outs) + number;
  if constexpr (!HALF_PARTS) return READ_ONCE ? __ldcs(plain) : *plain;
  const float2* first = static_cast<const float2*>(outs) + number / SCALED_VECTORS * (SCALED_VECTORS + 2);
  const float2 bits = first[number % SCALED_VECTORS];
  return {bits.x, bits.y, first[SCALED_VECTORS].x, 0};
}

DEVICE float4 decoded(float4 x) {
  if constexpr (!HALF_PARTS) return x;
  const float2 low = unpack_f16(__float_as_uint(x.x)), high = unpack_f16(__float_as_uint(x.y));
  return {low.x * x.z, low.y * x.z, high.x * x.z, high.y * x.z};
}

// `loaded` has a part's values and its lse. One whose lse is infinite is empty.
DEVICE Sum as_term(const Sum& loaded) {
  if (fabsf(loaded.peak) == -minus_infinity()) return {{0, 0, 0, 0}, NO_PEAK, 0};
  return {decoded(loaded.values), __fmul_rn(loaded.peak, LOG2_E), 1};
}

template <int COUNT>
DEVICE void absorb(Sum& sum, const Sum (&terms)[COUNT]) {
  float peak = sum.peak;
#pragma unroll
  for (const Sum& term : terms) peak = fmaxf(peak, term.peak);
  Sum next{{0, 0, 0, 0}, peak, 0};
  const auto add = [&](const Sum& term) {
    const float weight = fast_exp2(term.peak - peak);
    const float4 x = term.values, y = next.values;
    next.values = {fmaf(weight, x.x, y.x), fmaf(weight, x.y, y.y), fmaf(weight, x.z, y.z), fmaf(weight, x.w, y.w)};
    next.total = fmaf(weight, term.total, next.total);
  };
  add(sum);
#pragma unroll
  for (const Sum& term : terms) add(term);
  sum = next;
}
