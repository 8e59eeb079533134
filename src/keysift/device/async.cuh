// Hopper's asynchronous copies, and the barriers and register budgets of kernels whose warps have roles.
#pragma once
#include "device/basics.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// An mbarrier in shared memory. A phase ends once `arrivals` arrivals and all expected bytes have come.
struct Barrier {
  u64 state;

  // Follow with fence_async_proxy() and __syncthreads().
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // Before its memory is used for anything else, a new barrier included.
  DEVICE void invalidate() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  // One arrival for the whole warp, after what all its lanes have done.
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  // One arrival, which also makes the phase wait for `bytes` of box copies or messages.
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // One arrival, made when this thread's earlier copy_async calls have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Whether the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  DEVICE bool has_passed(int parity) {
    u32 passed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return passed;
  }
  DEVICE void wait(int parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
#else
    while (!has_passed(parity)) __nanosleep(20);
#endif
  }
};

// Copies 4, 8 or 16 aligned bytes from global to shared memory. If `present` is 0, it writes zeros and reads nothing.
template <int BYTES = 16>
DEVICE void copy_async(void* to, const void* from, u32 present = 1) {
  const u32 address = shared_address(to);
  if constexpr (BYTES == 16)
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(address),
                 "l"(from), "r"(present)
                 : "memory");
  else
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}" ::"r"(address),
                 "l"(from), "r"(present), "n"(BYTES)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are in flight.
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// From tensor_map.py. Put it first in an `Args` that the kernel takes as `const __grid_constant__`.
struct alignas(64) TensorMap {
  u64 words[16];
};

// Copies the box whose first element is at `x, y, z`, innermost first. What lies outside the tensor reads as zeros, and
// counts towards the barrier's bytes all the same.
DEVICE void copy_box(void* to, const TensorMap& map, int x, int y, int z, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed))
      : "memory");
}

// Orders ordinary accesses to shared memory, copy_async among them, with those of wgmma and of box copies.
DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Named barriers, for whole warps. `id` is 1 to 15, and `threads` counts those that sync and those that only arrive.
DEVICE void sync_named(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void arrive_named(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// As sync_named, and gives whether any of the threads votes for it.
DEVICE bool any_named(int id, int threads, bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(u32(vote))
               : "memory");
  return any;
}

// A whole warpgroup changes its registers per thread, to a multiple of 8. It needs __launch_bounds__(threads, 1).
template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
