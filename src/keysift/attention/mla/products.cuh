// The products of mla_codes.cu: a warpgroup's 64 x 64 values in registers, by a slab that has a row for each of HEADS.
#pragma once
#include "device/fragments.cuh"
#include "device/mma.cuh"
#include "device/wgmma.cuh"

// With 8 columns, mma.sync is faster.
constexpr bool USES_WGMMA = HEADS > 8;

// Touch `d` and `a` only after wait_for_products() and hold().
template <Operand KIND>
DEVICE void start_product(float (&d)[HEADS / 2], const u32 (&a)[16], const u8* slab, bool accumulate = true) {
  if constexpr (USES_WGMMA) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; step++) wgmma<KIND>(d, a + 4 * step, describe(slab) + 32 * step, accumulate || step);
    wgmma_commit();
  } else {
    u32 b[8];
    const int first = swizzled(threadIdx.x % 8, threadIdx.x % 32 / 8);
    load_matrices(b, slab + first), load_matrices(b + 4, slab + (first ^ 64));
#pragma unroll
    for (float& sum : d) sum = accumulate ? sum : 0;
#pragma unroll
    for (int step = 0; step < 4; step++)
      mma<KIND>(reinterpret_cast<float(&)[4]>(d), reinterpret_cast<const u32(&)[4]>(a[4 * step]), b[2 * step],
                b[2 * step + 1]);
  }
}

// The same with `a` in shared memory.
template <Operand KIND>
DEVICE void start_product(float (&d)[HEADS / 2], const u8* a, const u8* slab) {
  if constexpr (USES_WGMMA) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; step++) wgmma<KIND>(d, describe(a) + 32 * step, describe(slab) + 32 * step);
    wgmma_commit();
  } else {
    u32 words[16];
    const int first = swizzled(threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
#pragma unroll
    for (int step = 0; step < 4; step++) load_matrices(words + 4 * step, a + (first ^ 32 * step));
    start_product<KIND>(d, words, slab);
  }
}

template <int PENDING>
DEVICE void wait_for_products() {
  if constexpr (USES_WGMMA) wgmma_wait<PENDING>();
}

template <class Registers>
DEVICE void hold(Registers& registers) {
  if constexpr (USES_WGMMA) pin(registers);
}
