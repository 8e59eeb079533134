// The running softmax of a warpgroup whose wgmma rows are queries, so that each thread has a share of two of them.
// The macros OPERAND (bf16 or f16), SOFTCAP (0 or 1) and GATE_BYTES (0 without a gate) configure it.
#pragma once
#include "attention/result.cuh"
#include "device/warp.cuh"
#include "device/wgmma.cuh"

constexpr Operand TYPE = Operand::OPERAND;

DEVICE u32 pack_operand(float x, float y) { return TYPE == Operand::f16 ? pack_f16(x, y) : pack_bf16(x, y); }
DEVICE float2 unpack_operand(u32 pair) { return TYPE == Operand::f16 ? unpack_f16(pair) : unpack_bf16(pair); }

// In units of log2, a logit is `outer * capped(q . k)`. `outer` is positive.
struct alignas(8) Scaling {
  float inner, outer;
};

DEVICE float capped(float dot, float inner) { return SOFTCAP ? tanhf(dot * inner) : dot; }

template <int COUNT>
DEVICE void apply_softcap(float (&dots)[COUNT], float inner) {
#pragma unroll
  for (float& dot : dots) dot = capped(dot, inner);
}

// A thread has two queries, 8 apart. These number the pair, and its first query.
DEVICE int own_pair() { return threadIdx.x % WARPGROUP / 4; }
DEVICE u32 own_query() { return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4; }

// Which of its two rows a thread's accumulator belongs to, and its column less 2 * (lane % 4).
DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Of the thread's own columns.
template <int COUNT>
DEVICE float own_top(const float (&dots)[COUNT], int r) {
  float even = dots[2 * r], odd = dots[2 * r + 1];
#pragma unroll
  for (int i = 4 + 2 * r; i < COUNT; i += 4) even = fmaxf(even, dots[i]), odd = fmaxf(odd, dots[i + 1]);
  return fmaxf(even, odd);
}

DEVICE float top_of_row(float own) {
  own = fmaxf(own, __shfl_xor_sync(ALL_LANES, own, 1));
  return fmaxf(own, __shfl_xor_sync(ALL_LANES, own, 2));
}

// A peak is only raised once a logit passes it by this much. Weights stay below 2^PEAK_SLACK, and after the first tiles
// the sums seldom need rescaling.
constexpr float PEAK_SLACK = 6;

// Gives the factor by which earlier sums must shrink.
DEVICE float raise_peak(float& peak, float top) {
  const float before = peak;
  peak = top > before + PEAK_SLACK ? top : before;
  return fast_exp2(before - peak);
}

struct alignas(16) Softmax {
  float peak[2] = {NO_PEAK, NO_PEAK};
  float total[2] = {0, 0};  // of this thread's columns, until gather()

  // For a tile's dot products. It gives the factors by which earlier sums must shrink.
  template <int COUNT>
  DEVICE float2 raise_peaks(const float (&dots)[COUNT], float outer) {
    const float tops[] = {__fmul_rn(own_top(dots, 0), outer), __fmul_rn(own_top(dots, 1), outer)};
    float decay[] = {1, 1};
    // Shuffles queue behind copies and the tensor cores' reads, and a vote does not.
    if (__any_sync(ALL_LANES, tops[0] > peak[0] + PEAK_SLACK || tops[1] > peak[1] + PEAK_SLACK)) {
#pragma unroll
      for (int r = 0; r < 2; r++)
        decay[r] = raise_peak(peak[r], top_of_row(tops[r])), total[r] = __fmul_rn(total[r], decay[r]);
    }
    return {decay[0], decay[1]};
  }

  template <int COUNT>
  DEVICE void turn_into_weights(float (&dots)[COUNT], float outer) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      dots[i] = fast_exp2(fmaf(dots[i], outer, -peak[row_of(i)]));
      total[row_of(i)] += dots[i];
    }
  }

  // Both of those.
  template <int COUNT>
  DEVICE float2 weigh(float (&dots)[COUNT], float outer) {
    const float2 decay = raise_peaks(dots, outer);
    turn_into_weights(dots, outer);
    return decay;
  }

  DEVICE void gather() {
#pragma unroll
    for (float& sum : total) {
      sum += __shfl_xor_sync(ALL_LANES, sum, 1);
      sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    }
  }
};

template <int COUNT>
DEVICE void rescale(float (&sums)[COUNT], float2 decay) {
  if (!__any_sync(ALL_LANES, decay.x != 1 || decay.y != 1)) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++) sums[i] *= row_of(i) ? decay.y : decay.x;
}

// Lane c of each four ends up with word c of every lane, in their order.
DEVICE uint4 transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; step++) {
    const bool upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < 4; i += 3 - step) {
      if (i & step) continue;
      const u32 got = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + step], step);
      words[i] = upper ? got : words[i];
      words[i + step] = upper ? words[i + step] : got;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Scales and gates the thread's row R of `sums`, whose columns are dimensions from `first_dim`.
template <int R, int COUNT>
DEVICE void finish_sums(const Result& result, float (&sums)[COUNT], i64 row, int head, int first_dim, float factor,
                        bool wanted) {
  const int in_quad = threadIdx.x % 4;
  const bool gated = wanted && factor != 0;
  if (__any_sync(ALL_LANES, wanted && factor == 0)) {
#pragma unroll
    for (int i = 2 * R; i < COUNT; i += 4)
      if (factor == 0) sums[i] = sums[i + 1] = 0;
  }
#pragma unroll
  for (int i = 2 * R; i < COUNT; i += 4) sums[i] *= factor, sums[i + 1] *= factor;
  if (!GATE_BYTES || !result.gate) return;
  const u8* logits = result.gate.at(result.gate.offset(row, head) + first_dim);
  const auto apply = [&](int i, float2 logit) { sums[i] *= sigmoid(logit.x), sums[i + 1] *= sigmoid(logit.y); };
  // The format is a macro, since a branch between two loads would make the second wait for the first.
  if constexpr (GATE_BYTES == 4) {
#pragma unroll
    for (int i = 2 * R; i < COUNT; i += 4)
      apply(i, gated ? reinterpret_cast<const float2*>(logits)[i / 4 * 4 + in_quad] : float2{});
    return;
  }
  uint4 pieces[COUNT / 16];
#pragma unroll
  for (int i = 0; i < COUNT / 16; i++)
    pieces[i] = gated ? reinterpret_cast<const uint4*>(logits)[4 * i + in_quad] : uint4{};
#pragma unroll
  for (int i = 0; i < COUNT / 16; i++) {
    u32 words[] = {pieces[i].x, pieces[i].y, pieces[i].z, pieces[i].w};
    transpose_in_quad(words);
#pragma unroll
    for (int j = 0; j < 4; j++) apply(16 * i + 4 * j + 2 * R, result.gate.unpack(words[j]));
  }
}

// Finishes that row, and writes it if `wanted`.
template <int R, int COUNT>
DEVICE void store_sums(const Result& result, float (&sums)[COUNT], i64 row, int head, int first_dim, float factor,
                       bool wanted) {
  finish_sums<R>(result, sums, row, head, first_dim, factor, wanted);
  const int in_quad = threadIdx.x % 4;
  const i64 at = result.out.offset(row, head) + first_dim;
  if (result.out.format == Floats::f32) {
    float2* pairs = reinterpret_cast<float2*>(static_cast<float*>(result.out.data) + at) + in_quad;
#pragma unroll
    for (int i = 2 * R; i < COUNT; i += 4)
      if (wanted) pairs[i / 4 * 4] = {sums[i], sums[i + 1]};
    return;
  }
  uint4* pieces = reinterpret_cast<uint4*>(static_cast<u16*>(result.out.data) + at) + in_quad;
#pragma unroll
  for (int i = 2 * R; i < COUNT; i += 16) {
    u32 words[4];
#pragma unroll
    for (int j = 0; j < 4; j++) words[j] = pack_operand(sums[i + 4 * j], sums[i + 4 * j + 1]);
    const uint4 piece = transpose_in_quad(words);
    if (wanted) pieces[i / 16 * 4] = piece;
  }
}
