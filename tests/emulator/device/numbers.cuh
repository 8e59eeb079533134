// The host's version of keysift/device/numbers.cuh.
#pragma once
#include "device/basics.cuh"

DEVICE u32 pack_bf16(float first, float second) { return emu::to_bfloat(first) | u32(emu::to_bfloat(second)) << 16; }
DEVICE u32 pack_f16(float first, float second) { return emu::to_half(first) | u32(emu::to_half(second)) << 16; }
// To the nearest finite code, and of two to the even one.
DEVICE u32 pack_e4m3(const float (&x)[4]) {
  u32 codes = 0;
  for (int i = 0; i < 4; i++) {
    const float size = fabsf(x[i]);
    u32 code = 0;
    for (u32 step = 64; step; step /= 2)
      if (code + step < 0x7f && emu::from_e4m3(code + step) <= size) code += step;
    const float middle = (emu::from_e4m3(code) + emu::from_e4m3(code + 1)) / 2;  // NaN after the largest
    code = size != size ? 0x7f : code + (size > middle || (size == middle && code % 2));
    codes |= (code | __float_as_uint(x[i]) >> 31 << 7) << 8 * i;
  }
  return codes;
}
DEVICE float2 unpack_bf16(u32 pair) { return {emu::from_bfloat(pair), emu::from_bfloat(pair >> 16)}; }
DEVICE float unpack_e8m0(u32 byte) { return byte == 255 ? __uint_as_float(0x7fc00000) : exp2f(int(byte) - 127); }
DEVICE float2 unpack_f16(u32 pair) { return {emu::from_half(pair), emu::from_half(pair >> 16)}; }
DEVICE u32 multiply_bf16(u32 pair, u32 factors) {
  const float2 x = unpack_bf16(pair), y = unpack_bf16(factors);
  return pack_bf16(x.x * y.x, x.y * y.y);
}
DEVICE uint2 e4m3_to_f16(u32 codes, float factor = 1) {
  const auto value = [=](int i) { return emu::from_e4m3(codes >> 8 * i) * factor; };
  return {pack_f16(value(0), value(1)), pack_f16(value(2), value(3))};
}
DEVICE uint2 e4m3_to_small_f16(u32 codes) { return e4m3_to_f16(codes, 1.f / 256); }
DEVICE float add_flushing(float x, float y) {
  const auto flushed = [](float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; };
  return flushed(flushed(x) + flushed(y));
}
DEVICE void add_in_memory(float4& to, float4 x) {
  to = {add_flushing(to.x, x.x), add_flushing(to.y, x.y), add_flushing(to.z, x.z), add_flushing(to.w, x.w)};
}
DEVICE float fast_inverse(float x) { return 1 / x; }
DEVICE float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
