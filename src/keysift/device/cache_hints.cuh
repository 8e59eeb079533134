// Prefetches, and accesses that tell the caches what will be read again.
#pragma once
#include "device/async.cuh"

// Asks for the line that holds `at`, which must be inside a tensor, to be brought into L2.
DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// As copy_box, but only as far as L2.
DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y), "r"(z));
}

// The policy for data that is read once: L2 drops it first, and keeps what other kernels will read.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE u64 evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// The XOR changes nothing, as `from` is aligned. It keeps ptxas 13.0 from splitting a uniform register off the address,
// which together with a cache hint it encodes as an illegal instruction.
DEVICE u32 hinted_address(void* to, const void* from) { return shared_address(to) ^ u32(u64(from)) % 4; }

// As copy_async of 4 or 16 bytes, for data that is read once.
template <int BYTES>
DEVICE void copy_once(void* to, const void* from) {
  const u32 address = hinted_address(to, from);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "l"(evict_first())
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 4, %2;" ::"r"(address), "l"(from),
                 "l"(evict_first())
                 : "memory");
}

// Under either policy, for 16 bytes that become zeros unless they are `present`.
DEVICE void copy_with(u64 policy, void* to, const void* from, bool present) {
  const u32 address = hinted_address(to, from);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(from),
               "r"(present ? 16 : 0), "l"(policy)
               : "memory");
}

DEVICE void copy_once(void* to, const void* from, bool present) { copy_with(evict_first(), to, from, present); }

// For data that is read once, by requests that each take part of a line. The first brings all of that into L2.
DEVICE uint4 load_once(const uint4* from) {
  uint4 x;
  asm volatile("ld.global.cs.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

// A store that L2 holds on to while other data streams through. Its reader must discard the line, as loads
// do not always release it.
DEVICE void store_held(float& to, float value) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.f32 [%0], %1, %2;" ::"l"(&to), "f"(value), "l"(policy));
}

// Tells L2 that nothing will read the aligned line at `at` again, so that it need not be written back.
DEVICE void discard_line(const void* at) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(at) : "memory"); }

// As copy_box, for data that is read once.
DEVICE void copy_box_once(void* to, const TensorMap& map, int x, int y, int z, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed)), "l"(evict_first())
      : "memory");
}
