// Hopper's copies and additions of contiguous bytes. Addresses and sizes are multiples of 16.
#pragma once
#include "device/cache_hints.cuh"

// From global to shared memory.
DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&landed))
               : "memory");
}

// The same for data that is read once.
DEVICE void copy_bulk_once(void* to, const void* from, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(evict_first())
      : "memory");
}

// From shared to global memory. Its writers call fence_async_proxy().
DEVICE void store_bulk(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)),
               "r"(bytes)
               : "memory");
}

// Adds integers in shared memory to those in global memory, each atomically. Their writers call fence_async_proxy().
DEVICE void add_bulk(int* to, const int* from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

DEVICE void commit_bulk() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups still read shared memory. None may when it ends.
template <int PENDING>
DEVICE void wait_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
