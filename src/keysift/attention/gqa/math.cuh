// One warp's online softmax for 16 or 32 queries. 8-bit codes go to the tensor cores as they are, in float16, and
// their scales are applied to partial dot products and to probabilities.
#pragma once
#include "attention/finite.cuh"
#include "attention/gqa/stream.cuh"
#include "attention/result.cuh"
#include "device/fragments.cuh"
#include "device/mma.cuh"

constexpr int HEADS = 16 * SETS;  // the queries of a block
constexpr int QUERIES = GROUP * RUN_ROWS;  // of one KV head: the heads of a run's first row, and then of the next

DEVICE u32 pack(float x, float y) { return OPERAND == Operand::f16 ? pack_f16(x, y) : pack_bf16(x, y); }

// Bytes 0 and 2, and then bytes 1 and 3, as pairs of float16.
DEVICE uint2 widen(u32 codes) {
  if constexpr (STORED == STORED_INT8) return {even_int8_to_f16(codes), even_int8_to_f16(codes >> 8)};
  return e4m3_to_f16(__byte_perm(codes, 0, 0x3120));
}

DEVICE float4 load4(const Floats& from, i64 at) {
  if (from.format == Floats::f32) return static_cast<const float4*>(from.data)[at >> 2];
  const uint2 pairs = static_cast<const uint2*>(from.data)[at >> 2];
  const float2 low = from.unpack(pairs.x), high = from.unpack(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

constexpr int QUERY_LANES = WARPS * 32 / HEADS, QUERY_STEPS = DIM / 4 / QUERY_LANES;

// A thread's share of one head's query, loaded early and not touched until the first copies are on their way.
struct RawQueries {
  static constexpr int WORDS = QUERY_FORMAT == Floats::f32 ? 4 : 2;
  struct alignas(4 * WORDS) Four {
    u32 words[WORDS];
  } fours[QUERY_STEPS];

  DEVICE RawQueries(const Floats& q, int row, int head) {
    const Four* from = reinterpret_cast<const Four*>(static_cast<const u8*>(q.data) + q.offset(row, head) * WORDS);
#pragma unroll
    for (int i = 0; i < QUERY_STEPS; i++) fours[i] = from[QUERY_LANES * i + threadIdx.x % QUERY_LANES];
  }

  DEVICE float4 values(int i) const { return load4({const_cast<Four*>(&fours[i]), QUERY_FORMAT}, 0); }
};

struct Queries {
  Tile<2 * DIM> tiles[SETS];
  float factors[HEADS];  // from a dot product to a logit

  // Dimensions are put in the order in which `widen` yields those of the keys.
  DEVICE void fill(const RawQueries& raw, float scale) {
    const u32 head = threadIdx.x / QUERY_LANES, lane = threadIdx.x % QUERY_LANES;
    const auto piece_at = [&](u32 piece) { return tiles[SETS > 1 ? head / 16 : 0].piece(head % 16, piece); };
    // A wider type fits in float16 once a power of two has brought its largest value near 2^14.
    int shift = 0;
    if constexpr (OPERAND == Operand::f16 && QUERY_FORMAT != Floats::f16) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < QUERY_STEPS; i++) {
        const float4 x = raw.values(i);
        largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
      }
#pragma unroll
      for (int distance = 1; distance < QUERY_LANES; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
      shift = clamp(127 + 14 - int(__float_as_uint(largest) >> 23), -100, 80);
    }
    const float gain = power_of_two(shift);
    if (lane == 0) factors[head] = scale * power_of_two(-shift);
#pragma unroll
    for (int i = 0; i < QUERY_STEPS; i++) {
      const float4 x = raw.values(i);
      if constexpr (STORED == STORED_16_BIT) {
        uint2* piece = reinterpret_cast<uint2*>(piece_at(QUERY_LANES / 2 * i + lane / 2));
        piece[lane % 2] = {pack(x.x * gain, x.y * gain), pack(x.z * gain, x.w * gain)};
      } else {
        reinterpret_cast<u32*>(piece_at(QUERY_LANES / 2 * i + lane / 4 * 2))[lane % 4] = pack(x.x * gain, x.z * gain);
        reinterpret_cast<u32*>(piece_at(QUERY_LANES / 2 * i + lane / 4 * 2 + 1))[lane % 4] =
            pack(x.y * gain, x.w * gain);
      }
    }
  }
};

// A thread has a share of every eighth query, and calls them its rows.
constexpr int OWN_ROWS = ceil_div(QUERIES < HEADS ? QUERIES : HEADS, 8);

// For each set of 16 queries, as mma.cuh's `d` for tokens 0 to 7 and 8 to 15.
using Logits = float[SETS][2][4];
using Seen = u32[2 * SETS];  // for each row, a bit for each token

DEVICE float2 scale_pair(const float (&scales)[TILE], int half) {
  return GROUPS ? reinterpret_cast<const float2*>(scales)[4 * half + threadIdx.x % 4] : float2{1, 1};
}

// The dot products over each group of dimensions.
DEVICE void multiply_keys(Logits (&dots)[SCALES], Queries& queries, Tile<VECTOR_BYTES>& keys) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int piece = 0; piece < PIECES; piece += 2) {
    u32 k[4], q[4];
    load_matrices(k, keys.piece(lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
#pragma unroll
    for (int set = 0; set < SETS; set++) {
      auto& sums = dots[piece * SCALES / PIECES][set];
      if constexpr (STORED == STORED_16_BIT) {
        load_matrices(q, queries.tiles[set].piece(lane % 16, piece + lane / 16));
        mma<OPERAND>(sums[0], q, k[0], k[1]), mma<OPERAND>(sums[1], q, k[2], k[3]);
      } else {
#pragma unroll
        for (int step = 0; step < 2; step++) {
          load_matrices(q, queries.tiles[set].piece(lane % 16, 2 * (piece + step) + lane / 16));
          const uint2 low = widen(k[step]), high = widen(k[2 + step]);
          mma<OPERAND>(sums[0], q, low.x, low.y), mma<OPERAND>(sums[1], q, high.x, high.y);
        }
      }
    }
  }
}

DEVICE void make_logits(Logits& logits, const Logits (&dots)[SCALES], const Buffers& buffers, const Queries& queries,
                        const Seen& seen, float softcap) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 8 * SETS; i++) {
    const int set = i / 8, half = i / 4 % 2, row = 2 * set + i / 2 % 2;
    float logit = 0;
#pragma unroll
    for (int group = 0; group < SCALES; group++) {
      const float2 scale = scale_pair(buffers.scales[0][group], half);
      logit = fmaf(dots[group][set][half][i % 4], i % 2 ? scale.y : scale.x, logit);
    }
    logit *= queries.factors[lane / 4 + 8 * row];
    if constexpr (SOFTCAP) logit = softcap * LOG2_E * tanhf(logit);
    logits[set][half][i % 4] = seen[row] >> lane % 4 * 2 & 1 << (8 * half + i % 2) ? logit : minus_infinity();
  }
}

// The peak moves only when a logit exceeds it by this many powers of two, which saves most rescaling of the sums.
constexpr int SLACK_BITS = 5;

struct Softmax {
  float sums[SETS][DIM / 8][4] = {};
  float peaks[OWN_ROWS], totals[OWN_ROWS] = {};  // in units of log2; a total is spread over four lanes
  // Sums count in this unit, which follows the largest value scale. So probability x scale stays in float16's range.
  float unit = GROUPS ? 0x1p-100f : 1;

  DEVICE Softmax() {
#pragma unroll
    for (float& peak : peaks) peak = NO_PEAK;
  }

  // Publishes this lane's scales, the values' in the new unit. Returns what the sums must be multiplied by.
  DEVICE float share_scales(Buffers& buffers, const ScaleBits& bits, bool present) {
    if constexpr (GROUPS == 0) return 1;
    const bool is_value = threadIdx.x % 32 >= TILE;
    float scales[SCALES], largest = 0;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      scales[group] = present ? bits.value(group) : 0;
      largest = fmaxf(largest, fabsf(scales[group]));
    }
    constexpr u32 HEADROOM = 14 - SLACK_BITS;
    const u32 exponent = __reduce_max_sync(ALL_LANES, is_value ? __float_as_uint(largest) >> 23 : 0);
    const float before = unit;
    unit = fmaxf(unit, __uint_as_float((max(exponent, HEADROOM) - HEADROOM) << 23));
    const float inverse = __uint_as_float((254 << 23) - __float_as_uint(unit));
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
      buffers.scales[is_value][group][threadIdx.x % TILE] = scales[group] * (is_value ? inverse : 1);
    __syncwarp();
    return before * inverse;
  }

  // Turns logits into probabilities in place, after bringing the sums to a new peak or unit if there is one.
  DEVICE void update(Logits& logits, float unit_change) {
    float tops[OWN_ROWS];
    bool moves = unit_change != 1;
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) {
      const float *low = logits[row / 2][0] + row % 2 * 2, *high = logits[row / 2][1] + row % 2 * 2;
      tops[row] = fmaxf(fmaxf(low[0], low[1]), fmaxf(high[0], high[1]));
      moves |= tops[row] - peaks[row] > SLACK_BITS;
    }
    if (__any_sync(ALL_LANES, moves)) {
#pragma unroll
      for (int row = 0; row < OWN_ROWS; row++) {
        float peak = fmaxf(peaks[row], tops[row]);
        peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
        peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
        // In a run, a token that only another row sees must not change this one's bits.
        if (RUN_ROWS > 1 && !(peak - peaks[row] > SLACK_BITS)) peak = peaks[row];
        const float decay = fast_exp2(peaks[row] - peak), change = decay * unit_change;
        peaks[row] = peak, totals[row] *= decay;
#pragma unroll
        for (auto& sum : sums[row / 2]) sum[row % 2 * 2] *= change, sum[row % 2 * 2 + 1] *= change;
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * SETS; i++) {
      float& logit = logits[i / 8][i / 4 % 2][i % 4];
      if (const int row = i / 8 * 2 + i / 2 % 2; row < OWN_ROWS) totals[row] += logit = fast_exp2(logit - peaks[row]);
      else logit = 0;
    }
  }

  // For a tile of which some queries see less than others. One that sees a value that is not finite still gives NaN.
  DEVICE void clean(Tile<VECTOR_BYTES>& values, const Seen& seen) {
    const u32 lane = threadIdx.x % 32;
    bool finite = true;
#pragma unroll 4
    for (int piece = 0; piece < PIECES; piece += 2)
      finite &= keep_if_finite<OPERAND>(*reinterpret_cast<uint4*>(values.piece(lane % TILE, piece + lane / TILE)));
    const u32 lanes = __ballot_sync(ALL_LANES, !finite);
    __syncwarp();
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++)
      if ((lanes | lanes >> TILE) & seen[row]) totals[row] = not_a_number();
  }

  DEVICE void add_values(const Logits& weights, Buffers& buffers, Tile<VECTOR_BYTES>& values) {
    const u32 lane = threadIdx.x % 32;
    u32 p[SETS][4];
#pragma unroll
    for (int piece = 0; piece < PIECES; piece += 2) {
      if (piece % (PIECES / SCALES) == 0) {
#pragma unroll
        for (int i = 0; i < 4 * SETS; i++) {
          const float2 scale = scale_pair(buffers.scales[1][piece * SCALES / PIECES], i / 2 % 2);
          const float* pair = weights[i / 4][i / 2 % 2] + i % 2 * 2;
          p[i / 4][i % 4] = pack(pair[0] * scale.x, pair[1] * scale.y);
        }
      }
      u32 v[4];
      load_matrices<true>(v, values.piece(lane % 16, piece + lane / 16));
#pragma unroll
      for (int i = 0; i < 2 * SETS; i++) {
        const int set = i / 2, step = i % 2;
        if constexpr (STORED == STORED_16_BIT) {
          mma<OPERAND>(sums[set][piece + step], p[set], v[2 * step], v[2 * step + 1]);
        } else {
          // Transposed as 16-bit values, a word holds two dimensions of two tokens: even and odd ones sum apart.
          const uint2 low = widen(v[2 * step]), high = widen(v[2 * step + 1]);
          mma<OPERAND>(sums[set][2 * (piece + step)], p[set], low.x, high.x);
          mma<OPERAND>(sums[set][2 * (piece + step) + 1], p[set], low.y, high.y);
        }
      }
    }
  }
};
