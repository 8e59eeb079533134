// Combines the softmaxes of a block's warps and then, if a cluster shares the row, those of its blocks.
#pragma once
#include "attention/decode_math.cuh"

struct Partial {
  float sums[HEADS][DIM + (STORED == STORED_16_BIT ? 8 : 16)];  // the padding spreads the heads over the banks
  float peaks[HEADS], totals[HEADS], unit;
};

union alignas(128) WarpMemory {
  Buffers buffers;
  Partial partial;
};

// Each block of a cluster finishes one slice of the dimensions, which all blocks send it.
constexpr int SLICE = DIM / CLUSTER / 4;
struct Inbox {
  float4 sums[CLUSTER][CLUSTER > 1 ? HEADS : 1][CLUSTER > 1 ? SLICE : 1];
  float2 softmaxes[CLUSTER][HEADS];  // peak and total
};

struct Target {
  const Result& result;
  i64 row;
  int first_head, heads;
};

DEVICE void publish(Partial& partial, const Softmax& softmax) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < HALVES; row++) {
    const int head = lane / 4 + 8 * row;
    float total = softmax.totals[row];
    total += __shfl_xor_sync(ALL_LANES, total, 1), total += __shfl_xor_sync(ALL_LANES, total, 2);
    if (head >= GROUP) continue;
    if (lane % 4 == 0) partial.peaks[head] = softmax.peaks[row], partial.totals[head] = total;
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) {
      const float *even = softmax.sums[2 * i] + 2 * row, *odd = softmax.sums[2 * i + 1] + 2 * row;
      if constexpr (STORED == STORED_16_BIT) {
        float2* pairs = reinterpret_cast<float2*>(partial.sums[head] + 16 * i) + lane % 4;
        pairs[0] = {even[0], even[1]}, pairs[4] = {odd[0], odd[1]};
      } else {
        reinterpret_cast<float4*>(partial.sums[head] + 16 * i)[lane % 4] = {even[0], odd[0], even[1], odd[1]};
      }
    }
  }
  if (lane == 0) partial.unit = softmax.unit;
}

// The weights that bring several softmaxes to one peak.
template <int COUNT>
struct Blend {
  float weights[COUNT], peak = NO_PEAK, total = 0;

  template <class Get>
  DEVICE explicit Blend(Get peak_and_total) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) peak = fmaxf(peak, peak_and_total(i).x);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      weights[i] = fast_exp2(peak_and_total(i).x - peak);
      total = fmaf(weights[i], peak_and_total(i).y, total);
    }
  }

  template <class Get>
  DEVICE float4 sum(Get values) const {
    float4 sum{0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float4 x = values(i);
      const float w = weights[i];
      sum = {fmaf(w, x.x, sum.x), fmaf(w, x.y, sum.y), fmaf(w, x.z, sum.z), fmaf(w, x.w, sum.w)};
    }
    return sum;
  }
};

constexpr int LANES_PER_HEAD = clamp(WARPS * (GROUP <= 4 ? 8 : GROUP <= 8 ? 4 : 2), 1, DIM / 4);

// Writes this thread's share of VECTORS groups of four dimensions. The gate's loads all go out before the first store.
template <int VECTORS, int COUNT, class Get>
DEVICE void finish(const Target& target, const Blend<COUNT>& blend, int first_vector, Get values) {
  constexpr int STEPS = ceil_div(VECTORS, LANES_PER_HEAD);
  const int head = target.first_head + threadIdx.x / LANES_PER_HEAD, lane = threadIdx.x % LANES_PER_HEAD;
  if (lane >= VECTORS) return;
  Result result = target.result;
  result.out.format = OUT_FORMAT, result.gate.format = GATE_FORMAT;
  const i64 out = result.out.offset(target.row, head) + 4 * (first_vector + lane);
  const i64 gate = result.gate.offset(target.row, head) + 4 * (first_vector + lane);
  float4 gates[STEPS];
  if constexpr (GATE_FORMAT >= 0) {
#pragma unroll
    for (int i = 0; i < STEPS; i++) gates[i] = load4(result.gate, gate + 4 * LANES_PER_HEAD * i);
  }
  const float factor = result.factor(head, blend.peak, blend.total);
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    float4 x = blend.sum([&](int part) { return values(part, lane + LANES_PER_HEAD * i); });
    x = {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
    if (const float4 g = gates[i]; GATE_FORMAT >= 0 && factor != 0)
      x = {x.x * sigmoid(g.x), x.y * sigmoid(g.y), x.z * sigmoid(g.z), x.w * sigmoid(g.w)};
    result.out.store4(out + 4 * LANES_PER_HEAD * i, x);
  }
  if (first_vector + lane == 0) result.store_lse(target.row, head, blend.peak, blend.total);
}

// Every block of a cluster must have arrived at its barrier once before.
DEVICE void combine(const WarpMemory (&warps)[WARPS], Inbox& inbox, const Target& target) {
  const int head = threadIdx.x / LANES_PER_HEAD, lane = threadIdx.x % LANES_PER_HEAD;
  if constexpr (CLUSTER > 1) cluster_wait();
  if (head < target.heads) {
    Blend<WARPS> blend([&](int warp) { return float2{warps[warp].partial.peaks[head], warps[warp].partial.totals[head]}; });
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) blend.weights[warp] *= warps[warp].partial.unit;
    const auto values = [&](int warp, int vector) { return reinterpret_cast<const float4*>(warps[warp].partial.sums[head])[vector]; };
    if constexpr (CLUSTER == 1) {
      finish<DIM / 4>(target, blend, 0, values);
    } else {
#pragma unroll
      for (int i = 0; i < DIM / 4 / LANES_PER_HEAD; i++) {
        const int vector = lane + LANES_PER_HEAD * i;
        *in_block(&inbox.sums[cluster_rank()][head][vector % SLICE], vector / SLICE) =
            blend.sum([&](int warp) { return values(warp, vector); });
      }
      for (int rank = lane; rank < CLUSTER; rank += LANES_PER_HEAD)
        *in_block(&inbox.softmaxes[cluster_rank()][head], rank) = {blend.peak, blend.total};
    }
  }
  if constexpr (CLUSTER > 1) {
    cluster_sync();
    if (head >= target.heads) return;
    const Blend<CLUSTER> blend([&](int rank) { return inbox.softmaxes[rank][head]; });
    finish<SLICE>(target, blend, cluster_rank() * SLICE, [&](int rank, int vector) { return inbox.sums[rank][head][vector]; });
  }
}
