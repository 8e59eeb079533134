// Types that every CUDA kernel uses. NVRTC has no standard headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__

template <class T>
DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
DEVICE constexpr T clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }
DEVICE float power_of_two(int exponent) { return __uint_as_float(127 + exponent << 23); }
DEVICE int exponent_of(float magnitude) { return int(__float_as_uint(magnitude) >> 23) - 127; }
