// Messages between the blocks of a cluster. Unlike cluster_sync, they wait for no fence.
#pragma once
#include "device/async.cuh"
#include "device/warp.cuh"

// Between the init of barriers that other blocks use and cluster_arrive_relaxed.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// The place of `local` in the shared memory of the cluster's block `rank`.
DEVICE u32 remote_address(const void* local, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

// Writes a value to the place of `to` in block `rank`, where its bytes count towards `landed`.
DEVICE void send(int rank, void* to, u32 word, Barrier& landed) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(remote_address(to, rank)),
      "r"(word), "r"(remote_address(&landed, rank))
      : "memory");
}

DEVICE void send(int rank, void* to, float2 x, Barrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   remote_address(to, rank)),
               "f"(x.x), "f"(x.y), "r"(remote_address(&landed, rank))
               : "memory");
}

DEVICE void send(int rank, void* to, float4 x, Barrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   remote_address(to, rank)),
               "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(remote_address(&landed, rank))
               : "memory");
}
