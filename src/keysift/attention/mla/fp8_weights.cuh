// How the scorer of mla_fp8.cu rounds its queries, and a tile's weights, to e4m3.
#pragma once
#include "attention/mla/codes.cuh"
#include "attention/mla/latents.cuh"
#include "device/fragments.cuh"
#include "device/lanes.cuh"

// A new peak gets the weight 2^HEADROOM, and stands until another would get 2^MOST_WEIGHT. e4m3 ends at 2^8.8. If all
// four lanes have a logit within FLAT of it, it does not dominate and is likely to be passed, so it leaves more room.
constexpr float HEADROOM = 6, FLAT_HEADROOM = 4, FLAT = 3, MOST_WEIGHT = 8.75f;

// Of a scorer's two heads, in the block.
DEVICE u32 own_head(int r) { return own_query() + 8 * r; }

// Before a row's tiles come two steps with its queries: those of each scorer's head 0, and then of its head 1.
using QueryStage = u8[SLABS][SLAB_BYTES / 2];

// Rounds the thread's share of head `r`, and gives its scale.
DEVICE float take_query(const QueryStage& from, int r, u32 (&codes)[LATENT_DIM / 8], u8* rope_slab) {
  constexpr int GROUPS = LATENT_DIM / 64;
  u32 words[GROUPS + 1][8];
#pragma unroll
  for (int i = 0; i < 2 * (GROUPS + 1); i++) {
    const uint4 x = *reinterpret_cast<const uint4*>(from[i / 2] + swizzled(own_pair(), lane_id() % 4 * 2 + i % 2));
    u32* to = words[i / 2] + i % 2 * 4;
    to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
  }
  // Magnitudes are compared as integers, as the values would spill if they stayed unpacked.
  u32 largest[2] = {};
#pragma unroll
  for (int i = 0; i < 8 * GROUPS; i++) largest[i % 2] = __vmaxu2(largest[i % 2], words[i / 8][i % 8] & 0x7fff7fff);
  const int exponent = scale_exponent(top_of_row(larger(0, unpack_operand(__vmaxu2(largest[0], largest[1])))));
  const float inverse = power_of_two(-exponent);
#pragma unroll
  for (int piece = 0; piece < 4 * GROUPS; piece++)
    codes[2 * piece + r] =
        word_of_codes(piece % 4, inverse, [&](int i) { return unpack_operand(words[piece / 4][i]); });
  const auto rope = [&](int i) {
    const float2 pair = unpack_operand(words[GROUPS][i]);
    return pack_bf16(pair.x * inverse, pair.y * inverse);
  };
#pragma unroll
  for (int i = 0; i < 2; i++)
    *reinterpret_cast<uint4*>(rope_slab + swizzled(own_head(r), lane_id() % 4 * 2 + i)) = {
        rope(4 * i), rope(4 * i + 1), rope(4 * i + 2), rope(4 * i + 3)};
  return power_of_two(exponent);
}

// A weight includes its token's scale, so that it multiplies codes. Peaks are those of such weights, and totals are of
// the weights without it. This and the next give logits and weights so, for a thread's dot product `i`.
struct OwnScales {
  float scales[TILE / 4];

  DEVICE explicit OwnScales(const float* of_tile) {
#pragma unroll
    for (int i = 0; i < TILE / 8; i++) {
      const float2 two = reinterpret_cast<const float2*>(of_tile)[4 * i + lane_id() % 4];
      scales[2 * i] = two.x, scales[2 * i + 1] = two.y;
    }
  }

  // This comes before the rest. A token that is not there has a scale of 0.
  DEVICE void apply(float (&dots)[TILE / 2], bool has_gaps) const {
#pragma unroll
    for (int i = 0; i < TILE / 2; i++) dots[i] *= of(i);
    if (!has_gaps) return;
#pragma unroll
    for (int i = 0; i < TILE / 2; i++) dots[i] = of(i) ? dots[i] : minus_infinity();
  }

  DEVICE float of(int i) const { return scales[i / 4 * 2 + i % 2]; }
  DEVICE float top(const float (&dots)[TILE / 2], int r, float outer) const {
    float own = minus_infinity();
#pragma unroll
    for (int i = 0; i < TILE / 2; i++)
      if (row_of(i) == r) own = fmaxf(own, fmaf(dots[i], outer, exponent_of(of(i))));
    return own;
  }
  DEVICE float weight(int i, float dot, float outer, float peak, float& total) const {
    const float bare = fast_exp2(fmaf(dot, outer, -peak));
    total += bare;
    return bare * of(i);
  }
  DEVICE float bare(float total) const { return total; }
};

// Where all tokens of a tile share their scale, a weight takes two multiplications fewer.
struct SharedScale {
  float scale;

  DEVICE float top(const float (&dots)[TILE / 2], int r, float outer) const {
    return fmaf(own_top(dots, r), outer * scale, exponent_of(scale));
  }
  DEVICE float weight(int, float dot, float outer, float peak, float& total) const {
    const float scaled = fast_exp2(fmaf(dot, outer * scale, exponent_of(scale) - peak));
    total += scaled;
    return scaled;
  }
  DEVICE float bare(float total) const { return total * power_of_two(-exponent_of(scale)); }
};

struct Weigher {
  float outer[2];
  Softmax softmax;
  float dots[TILE / 2];

  // Writes the weights under the present peaks, and gives whether one reached the end of e4m3's range. A word holds
  // tokens 2c, 2c + 1, 2c + 8 and 2c + 9 of 16, as those of the transposed codes do.
  template <class Scales>
  DEVICE bool write(const Scales& scales, u8* slab, float (&totals)[2]) const {
    const int matrix_row = swizzled(warp_id() % 4 * 16 + lane_id() % 16, lane_id() / 16);
    u32 words[4], carries = 0;
    totals[0] = totals[1] = 0;
#pragma unroll
    for (int word = 0; word < TILE / 8; word++) {
      const int r = word % 2;
      float four[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int i = word / 2 * 8 + j / 2 * 4 + 2 * r + j % 2;
        four[j] = scales.weight(i, dots[i], outer[r], softmax.peak[r], totals[r]);
      }
      words[word % 4] = pack_e4m3(four), carries |= words[word % 4] + 0x02020202;
      if (word % 4 == 3) store_matrices(slab + (matrix_row ^ word / 4 * 32), words);
    }
    pin(totals);  // or they are added up later, and the weights spill
    return __any_sync(ALL_LANES, carries & 0x80808080);
  }

  template <class Scales>
  DEVICE float raise(const Scales& scales, int r) {
    const float own = scales.top(dots, r, outer[r]);
    const float top = top_of_row(own), least = -top_of_row(-own), before = softmax.peak[r];
    if (top > before + MOST_WEIGHT) softmax.peak[r] = top - (least > top - FLAT ? FLAT_HEADROOM : HEADROOM);
    return fast_exp2(before - softmax.peak[r]);
  }

  // Peaks seldom move after a row's first tile, so they are looked for only if the weights do not fit.
  template <class Scales>
  DEVICE void weigh(const Scales& scales, u8* slab, float* decays, bool is_first) {
    float totals[2], decay[] = {1, 1};
    if (is_first || write(scales, slab, totals))
      decay[0] = raise(scales, 0), decay[1] = raise(scales, 1), write(scales, slab, totals);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      softmax.total[r] = fmaf(softmax.total[r], decay[r], scales.bare(totals[r]));
      if (lane_id() % 4 == 0) decays[own_head(r)] = decay[r];
    }
  }
};
