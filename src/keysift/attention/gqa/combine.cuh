// Combines the softmaxes of a block's warps and then, if a cluster shares the row, those of its blocks.
#pragma once
#include "attention/gqa/math.cuh"
#include "device/remote.cuh"

struct Partial {
  float sums[HEADS][DIM + (STORED == STORED_16_BIT ? 8 : 16)];  // the padding spreads the heads over the banks
  float peaks[HEADS], totals[HEADS], unit;
};

union alignas(128) WarpMemory {
  Buffers buffers;
  Partial partial;
};

constexpr int LANES_PER_HEAD = clamp(WARPS * 32 / (QUERIES <= 4 ? 4 : QUERIES <= 8 ? 8 : HEADS), 1, DIM / 4);

// Each block of a cluster finishes one slice of the dimensions, which all blocks send it.
constexpr int SLICE = DIM / CLUSTER / 4;
// In a pair, a block's own slice needs no message if the threads that sum it are those that finish it.
constexpr bool KEEPS_OWN_SLICE = CLUSTER == 2 && SLICE >= LANES_PER_HEAD;

struct Inbox {
  float4 sums[CLUSTER][CLUSTER > 1 ? HEADS : 1][CLUSTER > 1 ? SLICE : 1];
  float4 softmaxes[CLUSTER][HEADS];  // peak and total, and padding
  Barrier landed;

  DEVICE void open(int heads) {
    if (threadIdx.x == 0) {
      landed.init(1);
      landed.arrive_expecting(heads * (CLUSTER * (SLICE + 1) - (KEEPS_OWN_SLICE ? SLICE : 0)) * sizeof(float4));
      publish_barriers();
    }
    cluster_arrive_relaxed();
  }
};

// A block's queries, among those that a run has for one KV head.
struct QueryTile {
  int kv_head, first, count;

  DEVICE int row_in_run(int query) const { return RUN_ROWS > 1 ? u32(first + query) / GROUP : 0; }
  DEVICE int head(int query) const { return kv_head * GROUP + first + query - row_in_run(query) * GROUP; }
};

struct Target {
  const Result& result;
  i64 first_row;
  QueryTile queries;
};

DEVICE void publish(Partial& partial, const Softmax& softmax) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < OWN_ROWS; row++) {
    const int head = lane / 4 + 8 * row;
    float total = softmax.totals[row];
    total += __shfl_xor_sync(ALL_LANES, total, 1), total += __shfl_xor_sync(ALL_LANES, total, 2);
    if (head >= QUERIES) continue;
    if (lane % 4 == 0) partial.peaks[head] = softmax.peaks[row], partial.totals[head] = total;
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) {
      const auto& sums = softmax.sums[row / 2];
      const float *even = sums[2 * i] + row % 2 * 2, *odd = sums[2 * i + 1] + row % 2 * 2;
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

// Writes this thread's share of VECTORS groups of four dimensions. The gate is made ready before it waits to blend.
template <int VECTORS, class MakeBlend, class Get>
DEVICE void finish(const Target& target, MakeBlend make_blend, int first_vector, Get values) {
  constexpr int STEPS = ceil_div(VECTORS, LANES_PER_HEAD);
  const int head = target.queries.head(threadIdx.x / LANES_PER_HEAD), lane = threadIdx.x % LANES_PER_HEAD;
  const i64 row = target.first_row + target.queries.row_in_run(threadIdx.x / LANES_PER_HEAD);
  if (lane >= VECTORS) return;
  Result result = target.result;
  if (!BALANCED) result.out.format = OUT_FORMAT;
  result.gate.format = GATE_FORMAT;
  const bool gated = GATE_FORMAT >= 0 && (!BALANCED || result.gate);
  const i64 out = result.out.offset(row, head) + 4 * (first_vector + lane);
  const i64 gate = result.gate.offset(row, head) + 4 * (first_vector + lane);
  float4 gates[STEPS];
  if (gated) {
#pragma unroll
    for (int i = 0; i < STEPS; i++) gates[i] = load4(result.gate, gate + 4 * LANES_PER_HEAD * i);
#pragma unroll
    for (float4& g : gates) g = {sigmoid(g.x), sigmoid(g.y), sigmoid(g.z), sigmoid(g.w)};
  }
  const auto blend = make_blend();
  const float factor = result.factor(head, blend.peak, blend.total);
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    float4 x = blend.sum([&](int part) { return values(part, lane + LANES_PER_HEAD * i); });
    x = {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
    if (const float4 g = gates[i]; gated && factor != 0) x = {x.x * g.x, x.y * g.y, x.z * g.z, x.w * g.w};
    result.out.store4(out + 4 * LANES_PER_HEAD * i, x);
  }
  if (first_vector + lane == 0) result.store_lse(row, head, blend.peak, blend.total);
}

// A cluster's blocks must have opened their inboxes.
DEVICE void combine(const WarpMemory (&warps)[WARPS], Inbox& inbox, const Target& target) {
  const int head = threadIdx.x / LANES_PER_HEAD, lane = threadIdx.x % LANES_PER_HEAD;
  if constexpr (CLUSTER > 1) cluster_wait();
  if (head >= target.queries.count) return;
  const auto blend_warps = [&] {
    Blend<WARPS> blend([&](int i) { return float2{warps[i].partial.peaks[head], warps[i].partial.totals[head]}; });
#pragma unroll
    for (int i = 0; i < WARPS; i++) blend.weights[i] *= warps[i].partial.unit;
    return blend;
  };
  const auto of_warp = [&](int warp, int vector) {
    return reinterpret_cast<const float4*>(warps[warp].partial.sums[head])[vector];
  };
  if constexpr (CLUSTER == 1) return finish<DIM / 4>(target, blend_warps, 0, of_warp);

  const int own = cluster_rank();
  const Blend<WARPS> blend = blend_warps();
  for (int rank = lane; rank < CLUSTER; rank += LANES_PER_HEAD)
    send(rank, &inbox.softmaxes[own][head], float4{blend.peak, blend.total}, inbox.landed);
  const auto sum_of = [&](int vector) { return blend.sum([&](int warp) { return of_warp(warp, vector); }); };
  if constexpr (KEEPS_OWN_SLICE) {
    constexpr int STEPS = ceil_div(SLICE, LANES_PER_HEAD);
    // The other block's slice goes first, and travels while this one's is summed.
#pragma unroll
    for (int other = 1; other >= 0; other--) {
      float4 sums[STEPS];
#pragma unroll
      for (int i = 0; i < STEPS; i++) sums[i] = sum_of((own ^ other) * SLICE + lane + LANES_PER_HEAD * i);
#pragma unroll
      for (int i = 0; i < STEPS; i++) {
        float4* to = &inbox.sums[own][head][lane + LANES_PER_HEAD * i];
        if (other) send(own ^ 1, to, sums[i], inbox.landed);
        else *to = sums[i];
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < DIM / 4 / LANES_PER_HEAD; i++) {
      const int vector = lane + LANES_PER_HEAD * i;
      send(vector / SLICE, &inbox.sums[own][head][vector % SLICE], sum_of(vector), inbox.landed);
    }
  }
  const auto blend_blocks = [&] {
    inbox.landed.wait(0);
    return Blend<CLUSTER>([&](int rank) { return inbox.softmaxes[rank][head]; });
  };
  finish<SLICE>(target, blend_blocks, own * SLICE,
                [&](int rank, int vector) { return inbox.sums[rank][head][vector]; });
}
