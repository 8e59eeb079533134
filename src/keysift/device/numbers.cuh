// Conversions between number formats, and the fast exponential. A pair's first value is in its low bits.
#pragma once
#include "device/basics.cuh"

DEVICE u32 pack_bf16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE u32 pack_f16(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE u32 pack_e4m3(const float (&x)[4]) {
  u32 codes;
  asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
      " mov.b32 %0, {a, b};}"
      : "=r"(codes)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return codes;
}

DEVICE float2 unpack_bf16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

// The least e8m0 number is subnormal, and the last is NaN.
DEVICE float unpack_e8m0(u32 byte) { return __uint_as_float(byte << 23 | u32((byte + 1 & 0xfe) == 0) << 22); }

DEVICE float2 unpack_f16(u32 pair) {
  float2 values;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

DEVICE u32 multiply_bf16(u32 pair, u32 factors) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x80008000));
  return pair;
}

// Four codes to two pairs that are exactly 256 times smaller, with integers alone.
DEVICE uint2 e4m3_to_small_f16(u32 codes) {
  const auto pair = [=](u32 bytes_and_signs) {
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(bytes_and_signs));
    const u32 finite = extended << 7 & 0xbf80bf80;
    return finite | finite + 0x00800080 & 0x40004000;  // only NaN's code carries into the exponent's top bit
  };
  return {pair(0x9180), pair(0xb3a2)};
}

// Four codes to two pairs, exactly.
DEVICE uint2 e4m3_to_f16(u32 codes) {
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
#else
  uint2 pairs = e4m3_to_small_f16(codes);
  asm("mul.f16x2 %0, %0, %2; mul.f16x2 %1, %1, %2;" : "+r"(pairs.x), "+r"(pairs.y) : "r"(0x5c005c00));
#endif
  return pairs;
}

// Subnormal terms and results are taken as zeros.
DEVICE float add_flushing(float x, float y) {
  asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// L2 adds as `add_flushing` does, and nothing waits for it. From Hopper on.
DEVICE void add_in_memory(float4& to, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}

// One instruction, within 1 ulp, for a normal `x`.
DEVICE float fast_inverse(float x) {
  asm volatile("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction, within 2 ulp. It gives exactly 1 at 0, and 0 for a result below 2^-126.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
