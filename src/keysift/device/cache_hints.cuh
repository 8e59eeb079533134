// Prefetches, and copies that tell the caches what will not be read again.
#pragma once
#include "device/async.cuh"

// Asks for the line that holds `at`, which must be inside a tensor, to be brought into L2.
DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// As copy_box, for data that is read once: L2 drops it first, and keeps what the next kernel will read.
DEVICE void copy_box_once(void* to, const TensorMap& map, int x, int y, int z, Barrier& landed) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], policy;}" ::"r"(shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed))
      : "memory");
}
