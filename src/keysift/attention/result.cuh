// Where a softmax's result goes, and the sink and gate that apply on the way. splits.py packs these structs.
#pragma once
#include "device/numbers.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// The peak of a softmax that has met nothing. It is finite, so that a logit of -inf gets weight 0 and not NaN.
constexpr float NO_PEAK = -3.402823466e38f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE float lse_of(float peak, float total) { return total == 0 ? minus_infinity() : (peak + log2f(total)) * LN_2; }
// Of a part's lse. Either infinity means that it is empty.
DEVICE float in_log2(float lse) { return lse == -minus_infinity() ? minus_infinity() : __fmul_rn(lse, LOG2_E); }
DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + fast_exp2(-LOG2_E * x)); }

// A [rows, heads, dim] tensor, which may be missing. Its vectors start at multiples of 16 bytes.
struct Floats {
  enum Format { f32, f16, bf16 };

  void* data;
  i64 format, row_stride, head_stride;

  DEVICE explicit operator bool() const { return data != nullptr; }
  DEVICE i64 offset(i64 row, int head) const { return row * row_stride + head * head_stride; }
  DEVICE u32 pack(float x, float y) const { return format == f16 ? pack_f16(x, y) : pack_bf16(x, y); }
  DEVICE float2 unpack(u32 pair) const { return format == f16 ? unpack_f16(pair) : unpack_bf16(pair); }

  DEVICE const u8* at(i64 element) const { return static_cast<u8*>(data) + element * (format == f32 ? 4 : 2); }
  DEVICE float load(i64 at) const {
    return format == f32 ? static_cast<float*>(data)[at] : unpack(static_cast<u16*>(data)[at]).x;
  }
  DEVICE float2 load2(i64 at) const {
    return format == f32 ? static_cast<float2*>(data)[at >> 1] : unpack(static_cast<u32*>(data)[at >> 1]);
  }
  DEVICE void store4(i64 at, float4 x) const {
    if (format == f32) static_cast<float4*>(data)[at >> 2] = x;
    else __stcs(static_cast<uint2*>(data) + (at >> 2), uint2{pack(x.x, x.y), pack(x.z, x.w)});
  }
};

// A kernel that splits its rows is given the partials as its Result, and writes part p of row t as row p * T + t.
struct Result {
  Floats out, gate, sink;
  float* lse;
  i64 heads;

  // `total` is the sum of exp2(logit - peak), with logits in units of log2. The factor normalises the weighted sum of
  // values. It is 0 for an empty row.
  DEVICE float factor(int head, float peak, float total) const {
    if (total == 0) return 0;
    return __fdividef(1.f, sink ? total + fast_exp2(sink.load(head) * LOG2_E - peak) : total);
  }

  DEVICE void store_lse(i64 row, int head, float peak, float total) const {
    if (lse) lse[row * heads + head] = lse_of(peak, total);
  }

  // Finishes and writes four dimensions, from a multiple of 4. An empty row gives zeros, whatever its gate holds.
  DEVICE void store(i64 row, int head, int dim, float4 sum, float factor) const {
    float4 x = factor == 0 ? float4{} : float4{sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
    if (gate && factor != 0) {
      const float2 low = gate.load2(gate.offset(row, head) + dim), high = gate.load2(gate.offset(row, head) + dim + 2);
      x = {x.x * sigmoid(low.x), x.y * sigmoid(low.y), x.z * sigmoid(high.x), x.w * sigmoid(high.y)};
    }
    out.store4(out.offset(row, head) + dim, x);
  }
};
