// Thin wrappers of the PTX for shared memory, clusters, dependent launches and cache hints.
#pragma once
#include "device/basics.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

// The block's dynamic shared memory.
template <class T>
DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared_bytes[];
  return *reinterpret_cast<T*>(dynamic_shared_bytes);
}

// Adds the `x` of the lane that is `step` earlier, if there is one. The shuffle itself tells whether there is.
DEVICE int add_earlier_lane(int x, int step) {
  asm volatile("{.reg .pred p; .reg .b32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1; @p add.s32 %0, %0, y;}"
               : "+r"(x)
               : "r"(step));
  return x;
}

// Tells the compiler, by a macro's 0 or 1, whether a kernel is launched in clusters. It would otherwise find that out
// at each of their barriers, from a constant whose first read takes about 0.15 us.
#define IN_CLUSTERS(always) IN_CLUSTERS_IF(always)
#define IN_CLUSTERS_IF(always) IN_CLUSTERS_##always
#define IN_CLUSTERS_0
#define IN_CLUSTERS_1 __cluster_dims__()

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// Every thread of the cluster arrives and then waits. Only the relaxed arrival does not publish earlier writes.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
DEVICE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// The same place in the shared memory of the cluster's block `rank`, which must have started and not yet ended.
template <class T>
DEVICE T* in_block(T* local, int rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}

#if __CUDA_ARCH__ >= 900
// A dependent launch calls this before it touches global memory.
DEVICE void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// `at` and `bytes` are multiples of 16.
DEVICE void prefetch_to_l2(const void* at, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes));
}
#else
// Older GPUs launch in order, and lose only a hint.
DEVICE void wait_for_earlier_kernel() {}
DEVICE void let_next_kernel_start() {}
DEVICE void prefetch_to_l2(const void*, u32) {}
#endif

// A word of global memory that another block writes or polls. They order nothing else.
DEVICE u64 load_relaxed(const u64* at) {
  u64 x;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(at) : "memory");
  return x;
}

// Two of them, from an aligned address. Each may be of a different moment.
DEVICE uint4 load_relaxed_pair(const u64* at) {
  u64 a, b;
  asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(at) : "memory");
  return {u32(a), u32(a >> 32), u32(b), u32(b >> 32)};
}

DEVICE void store_relaxed(u64* at, u64 x) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(at), "l"(x) : "memory");
}

// A thread that reads what `store_release` wrote also sees whatever the writer had seen by then.
DEVICE u64 load_acquire(const u64* at) {
  u64 x;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(at) : "memory");
  return x;
}

DEVICE void store_release(u64* at, u64 x) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(at), "l"(x) : "memory");
}
