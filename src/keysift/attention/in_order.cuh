// Adds a row's parts one after another. The bits are the same in merge.cu as in a block that takes all parts itself.
#pragma once
#include "attention/result.cuh"

// How a part joins the sum of the earlier ones, whose peak and total this updates. An empty one changes nothing.
struct NextPart {
  float decay, weight;

  DEVICE NextPart(float& peak, float& total, float lse) {
    const float own = in_log2(lse), before = peak;
    peak = fmaxf(before, own);
    decay = fast_exp2(__fadd_rn(before, -peak)), weight = fast_exp2(__fadd_rn(own, -peak));
    total = add(total, 1);
  }

  // An empty part's values must be zeros.
  DEVICE float add(float earlier, float value) const { return fmaf(weight, value, __fmul_rn(earlier, decay)); }
};
