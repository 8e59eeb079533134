// One warp's online softmax for sixteen query heads. 8-bit codes go to the tensor cores as they are, in float16, and
// their scales are applied to partial dot products and to probabilities.
#pragma once
#include "attention/decode_stream.cuh"
#include "attention/result.cuh"
#include "device/fragments.cuh"
#include "device/mma.cuh"

constexpr int HEADS = 16;

DEVICE u32 pack(float x, float y) { return OPERAND == Operand::f16 ? pack_f16(x, y) : pack_bf16(x, y); }

// Bytes 0 and 2, and then bytes 1 and 3, as pairs of float16.
DEVICE uint2 widen(u32 codes) {
  if constexpr (STORED == STORED_INT8) return {even_int8_to_f16(codes), even_int8_to_f16(codes >> 8)};
  const u32 sorted = __byte_perm(codes, 0, 0x3120);
  return {e4m3_pair_to_f16(u16(sorted)), e4m3_pair_to_f16(u16(sorted >> 16))};
}

struct Queries {
  Tile<2 * DIM> tile;
  float factors[HEADS];  // from a dot product to a logit

  // Eight threads take each head. Dimensions are put in the order in which `widen` yields those of the keys.
  DEVICE void load(const Floats& q, i64 row, int first_head, int heads, float scale) {
    const int head = threadIdx.x / 8, lane = threadIdx.x % 8;
    float2 pairs[DIM / 16];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) {
      const i64 at = q.offset(row, first_head + head) + i / 2 * 32 + lane * 4 + i % 2 * 2;
      pairs[i] = head < heads ? Floats{q.data, QUERY_FORMAT}.load2(at) : float2{0, 0};
      largest = fmaxf(largest, fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)));
    }
    // A wider type fits in float16 once a power of two has brought its largest value near 2^14.
    int shift = 0;
    if constexpr (OPERAND == Operand::f16 && QUERY_FORMAT != Floats::f16) {
#pragma unroll
      for (int distance = 1; distance < 8; distance *= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
      shift = clamp(127 + 14 - int(__float_as_uint(largest) >> 23), -100, 80);
    }
    const float gain = __uint_as_float(127 + shift << 23);
    if (lane == 0) factors[head] = scale * __uint_as_float(127 - shift << 23);
#pragma unroll
    for (int i = 0; i < DIM / 32; i++) {
      const float a = pairs[2 * i].x * gain, b = pairs[2 * i].y * gain;
      const float c = pairs[2 * i + 1].x * gain, d = pairs[2 * i + 1].y * gain;
      if constexpr (STORED == STORED_16_BIT) {
        reinterpret_cast<uint2*>(tile.piece(head, 4 * i + lane / 2))[lane % 2] = {pack(a, b), pack(c, d)};
      } else {
        reinterpret_cast<u32*>(tile.piece(head, 4 * i + lane / 4 * 2))[lane % 4] = pack(a, c);
        reinterpret_cast<u32*>(tile.piece(head, 4 * i + lane / 4 * 2 + 1))[lane % 4] = pack(b, d);
      }
    }
  }
};

// As mma.cuh's `d`, for tokens 0 to 7 and 8 to 15.
using Logits = float[2][4];

DEVICE float2 scale_pair(const float (&scales)[TILE], int half) {
  return GROUPS ? reinterpret_cast<const float2*>(scales)[4 * half + threadIdx.x % 4] : float2{1, 1};
}

// The dot products over each group of dimensions.
DEVICE void multiply_keys(Logits (&dots)[SCALES], Queries& queries, Tile<VECTOR_BYTES>& keys) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int piece = 0; piece < PIECES; piece += 2) {
    u32 k[4], q[4];
    load_matrices(k, keys.piece(lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
    Logits& sums = dots[piece * SCALES / PIECES];
    if constexpr (STORED == STORED_16_BIT) {
      load_matrices(q, queries.tile.piece(lane % 16, piece + lane / 16));
      mma<OPERAND>(sums[0], q, k[0], k[1]), mma<OPERAND>(sums[1], q, k[2], k[3]);
    } else {
#pragma unroll
      for (int step = 0; step < 2; step++) {
        load_matrices(q, queries.tile.piece(lane % 16, 2 * (piece + step) + lane / 16));
        const uint2 low = widen(k[step]), high = widen(k[2 + step]);
        mma<OPERAND>(sums[0], q, low.x, low.y), mma<OPERAND>(sums[1], q, high.x, high.y);
      }
    }
  }
}

struct Softmax {
  float sums[DIM / 8][4] = {};
  float peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {0, 0};  // in units of log2; a total is spread over four lanes
  // Sums count in this unit, which follows the largest value scale. So probability x scale stays in float16's range.
  float unit = GROUPS ? 0x1p-100f : 1;

  // Publishes this lane's scales, the values' in the new unit. Returns what the sums must be multiplied by.
  DEVICE float share_scales(Buffers& buffers, const float (&scales)[SCALES]) {
    if constexpr (GROUPS == 0) return 1;
    const bool is_value = threadIdx.x % 32 >= TILE;
    float largest = 0;
    for (const float scale : scales) largest = fmaxf(largest, is_value ? fabsf(scale) : 0);
    const u32 exponent = __reduce_max_sync(ALL_LANES, __float_as_uint(largest) >> 23);
    const float before = unit;
    unit = fmaxf(unit, __uint_as_float(max(exponent, 15u) - 14 << 23));
    const float inverse = __uint_as_float((254 << 23) - __float_as_uint(unit));
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
      buffers.scales[is_value][group][threadIdx.x % TILE] = is_value ? scales[group] * inverse : scales[group];
    __syncwarp();
    return before * inverse;
  }

  // Turns logits into probabilities in place, and brings the sums to the new peak.
  DEVICE void update(Logits& logits, float unit_change) {
    float decays[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float peak = peaks[row], total = 0;
      for (auto& half : logits) peak = fmaxf(peak, fmaxf(half[2 * row], half[2 * row + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
#pragma unroll
      for (int i = 0; i < 4; i++) total += logits[i / 2][2 * row + i % 2] = fast_exp2(logits[i / 2][2 * row + i % 2] - peak);
      const float decay = fast_exp2(peaks[row] - peak);
      peaks[row] = peak, totals[row] = fmaf(totals[row], decay, total), decays[row] = decay * unit_change;
    }
    if (!__any_sync(ALL_LANES, decays[0] != 1 || decays[1] != 1)) return;
#pragma unroll
    for (auto& sum : sums) sum[0] *= decays[0], sum[1] *= decays[0], sum[2] *= decays[1], sum[3] *= decays[1];
  }

  DEVICE void add_values(const Logits& weights, Buffers& buffers, Tile<VECTOR_BYTES>& values) {
    const int lane = threadIdx.x % 32;
    u32 p[4];
#pragma unroll
    for (int piece = 0; piece < PIECES; piece += 2) {
      if (piece % (PIECES / SCALES) == 0) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float2 scale = scale_pair(buffers.scales[1][piece * SCALES / PIECES], i / 2);
          p[i] = pack(weights[i / 2][i % 2 * 2] * scale.x, weights[i / 2][i % 2 * 2 + 1] * scale.y);
        }
      }
      u32 v[4];
      load_matrices<true>(v, values.piece(lane % 16, piece + lane / 16));
#pragma unroll
      for (int step = 0; step < 2; step++) {
        if constexpr (STORED == STORED_16_BIT) {
          mma<OPERAND>(sums[piece + step], p, v[2 * step], v[2 * step + 1]);
        } else {
          // Transposed as 16-bit values, a word holds two dimensions of two tokens: even and odd ones sum apart.
          const uint2 low = widen(v[2 * step]), high = widen(v[2 * step + 1]);
          mma<OPERAND>(sums[2 * (piece + step)], p, low.x, high.x);
          mma<OPERAND>(sums[2 * (piece + step) + 1], p, low.y, high.y);
        }
      }
    }
  }
};
