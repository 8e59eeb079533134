// The host's version of keysift/device/warp.cuh.
#pragma once
#include "device/basics.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

template <class T>
DEVICE T& shared_memory() {
  if (sizeof(T) > emu::launch.shared_bytes) emu::fail("the launch has fewer than %zu bytes of shared memory", sizeof(T));
  return *reinterpret_cast<T*>(emu::self->shared);
}

DEVICE int add_earlier_lane(int x, int step) {
  const u32 earlier = __shfl_up_sync(ALL_LANES, x, step);
  return threadIdx.x % 32 >= step ? x + earlier : x;
}

#define IN_CLUSTERS(always)

DEVICE int cluster_rank() { return emu::self->rank; }
DEVICE int cluster_size() { return emu::launch.cluster; }
DEVICE void cluster_arrive() { emu::cluster_arrive(); }
DEVICE void cluster_arrive_relaxed() { emu::cluster_arrive(); }
DEVICE void cluster_wait() { emu::cluster_wait(); }
DEVICE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

template <class T>
DEVICE T* in_block(T* local, int rank) {
  return reinterpret_cast<T*>(emu::shared_of(rank) + __cvta_generic_to_shared(local));
}

DEVICE void wait_for_earlier_kernel() { emu::launch.waited = true; }
DEVICE void let_next_kernel_start() {}

DEVICE void prefetch_to_l2(const void* at, u32 bytes) {
  if ((u64(at) | bytes) % 16) emu::fail("a prefetch is not aligned to 16 bytes");
}

DEVICE u64 load_relaxed(const u64* at) {
  emu::pause();
  return *at;
}
DEVICE uint4 load_relaxed_pair(const u64* at) {
  emu::pause();
  return *reinterpret_cast<const uint4*>(at);
}
DEVICE void store_relaxed(u64* at, u64 x) { *at = x; }
DEVICE u64 load_acquire(const u64* at) { return load_relaxed(at); }
DEVICE void store_release(u64* at, u64 x) { *at = x; }
