// The sum of partial softmaxes, for four dimensions.
#pragma once
#include "attention/result.cuh"

struct Sum {
  float4 values;
  float peak, total;
};

// `loaded` has a part's values and its lse. One whose lse is infinite is empty.
DEVICE Sum as_term(const Sum& loaded) {
  if (fabsf(loaded.peak) == -minus_infinity()) return {{0, 0, 0, 0}, NO_PEAK, 0};
  return {loaded.values, __fmul_rn(loaded.peak, LOG2_E), 1};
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
