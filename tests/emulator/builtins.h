// The host's version of what NVRTC declares without any header.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition)

#define threadIdx (emu::self->thread)
#define blockIdx (emu::self->block)
#define blockDim (emu::launch.block)
#define gridDim (emu::launch.grid)

#define VECTORS(name, T)                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)
#undef VECTORS

extern "C" int printf(const char*, ...);
[[noreturn]] inline void __trap() { emu::fail("trap"); }
inline void __nanosleep(unsigned) { emu::pause(); }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline void __syncthreads() { emu::block_barrier(0, 0, true, false); }
inline int __syncthreads_count(int vote) { return emu::block_barrier(0, 0, true, vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emu::exchange('\0', mask); }

// A shared address is an offset into the block's shared memory.
inline unsigned long __cvta_generic_to_shared(const void* at) {
  const unsigned long offset = static_cast<const unsigned char*>(at) - emu::self->shared;
  if (offset > emu::launch.shared_bytes) emu::fail("a pointer is outside shared memory");
  return offset;
}
inline void* __cvta_shared_to_generic(unsigned long offset) { return emu::self->shared + offset; }

template <class T>
T __shfl_sync(unsigned mask, T x, int from, int width = 32) {
  return emu::exchange(x, mask)[(emu::lane() & -width) + (from & (width - 1))];
}
template <class T>
T __shfl_xor_sync(unsigned mask, T x, int flip, int = 32) {
  return emu::exchange(x, mask)[emu::lane() ^ flip];
}
template <class T>
T __shfl_up_sync(unsigned mask, T x, int by, int width = 32) {
  return emu::exchange(x, mask)[emu::lane() - (emu::lane() % width >= by ? by : 0)];
}
template <class T>
T __shfl_down_sync(unsigned mask, T x, int by, int width = 32) {
  return emu::exchange(x, mask)[emu::lane() + (emu::lane() % width + by < width ? by : 0)];
}

#define REDUCTION(name, step)                                      \
  template <class T>                                               \
  T __reduce_##name##_sync(unsigned mask, T x) {                   \
    const T* all = emu::exchange(x, mask);                         \
    for (int lane = 0; lane < 32; ++lane)                          \
      if (const T y = all[lane]; mask >> lane & 1 && lane != emu::lane()) x = step; \
    return x;                                                      \
  }
REDUCTION(add, x + y)
REDUCTION(min, y < x ? y : x)
REDUCTION(max, y > x ? y : x)
REDUCTION(and, x & y)
REDUCTION(or, x | y)
#undef REDUCTION

inline unsigned __ballot_sync(unsigned mask, int vote) { return __reduce_or_sync(mask, unsigned(!!vote) << emu::lane()); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// Fibers switch only where they wait, so every update is atomic. It races as a read does: only with plain writes.
#define ATOMIC(name, step)           \
  template <class T, class U>        \
  T atomic##name(T* at, U operand) { \
    const T x = *at, y = operand;    \
    emu::races::Unwatched unwatched; \
    *at = step;                      \
    return x;                        \
  }
ATOMIC(Add, x + y)
ATOMIC(Sub, x - y)
ATOMIC(Min, y < x ? y : x)
ATOMIC(Max, y > x ? y : x)
ATOMIC(And, x & y)
ATOMIC(Or, x | y)
ATOMIC(Exch, y)
ATOMIC(Inc, x >= y ? 0 : x + 1)
#undef ATOMIC

template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldca(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> T __ldcs(const T* at) { return *at; }
template <class T> void __stcg(T* at, T x) { *at = x; }
template <class T> void __stcs(T* at, T x) { *at = x; }

template <class A, class B> auto min(A a, B b) { return decltype(a + b)(b < a ? b : a); }
template <class A, class B> auto max(A a, B b) { return decltype(a + b)(b > a ? b : a); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long>(a) * b >> 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (static_cast<unsigned long>(high) << 32 | low) << by % 32 >> 32;
}
inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  const unsigned long bytes = static_cast<unsigned long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline float __uint_as_float(unsigned x) { return emu::bits_as<float>(x); }
inline float __int_as_float(int x) { return emu::bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return emu::bits_as<unsigned>(x); }
inline int __float_as_int(float x) { return emu::bits_as<int>(x); }
inline int __float2int_rn(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(__builtin_rintf(x));
}

extern "C" {
float fabsf(float), sqrtf(float), expf(float), exp2f(float), logf(float), log2f(float), tanhf(float), rintf(float),
    ceilf(float);
float fmaxf(float, float), fminf(float, float), copysignf(float, float), fmaf(float, float, float);
}
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __fmaf_rn fmaf
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fmaf_rz(float a, float b, float c) {
  const unsigned mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode | 0x6000);
  volatile float factor = a, result = fmaf(factor, b, c);
  __builtin_ia32_ldmxcsr(mode);
  return result;
}
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
