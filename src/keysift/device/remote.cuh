// Messages between the blocks of a cluster. Unlike cluster_sync, they wait for no fence.
#pragma once
#include "device/async.cuh"
#include "device/warp.cuh"

// Between the init of barriers that other blocks use and cluster_arrive_relaxed.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Writes `word` to the place of `to` in block `rank`, where it counts as 4 bytes towards `landed`.
DEVICE void send(int rank, void* to, u32 word, Barrier& landed) {
  asm volatile(
      "{.reg .b32 to, landed; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 landed, %3, %0;"
      " st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [landed];}" ::"r"(rank),
      "r"(shared_address(to)), "r"(word), "r"(shared_address(&landed))
      : "memory");
}
