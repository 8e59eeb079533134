// The host's version of keysift/device/bulk.cuh. Shared memory is read only when the thread waits for that.
#pragma once
#include "device/cache_hints.cuh"

namespace emu {

struct BulkWrites {
  static constexpr int MOST = 16;
  struct {
    int* to;
    const int* from;
    int count, group;
    bool adds;
  } ring[MOST];
  int started, finished, groups;

  void start(void* to, const void* from, int bytes, bool adds) {
    if ((u64(to) | shared_address(from) | bytes) % 16) fail("a bulk write is not aligned to 16 bytes");
    if (started - finished == MOST) fail("nothing has waited for the bulk writes");
    ring[started++ % MOST] = {static_cast<int*>(to), static_cast<const int*>(from), bytes / 4, groups, adds};
  }
};

}  // namespace emu

DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& landed) {
  emu::start_copy(to, from, bytes, 16);
  landed.await({.barrier = &landed, .to = static_cast<u8*>(to), .from = from, .bytes = bytes});
}

DEVICE void copy_bulk_once(void* to, const void* from, int bytes, Barrier& landed) {
  copy_bulk(to, from, bytes, landed);
}

DEVICE void store_bulk(void* to, const void* from, int bytes) {
  emu::thread_state<emu::BulkWrites>().start(to, from, bytes, false);
}

DEVICE void add_bulk(int* to, const int* from, int bytes) {
  emu::thread_state<emu::BulkWrites>().start(to, from, bytes, true);
}

DEVICE void commit_bulk() { emu::thread_state<emu::BulkWrites>().groups++; }

template <int PENDING>
DEVICE void wait_bulk_reads() {
  for (auto& writes = emu::thread_state<emu::BulkWrites>(); writes.finished < writes.started;) {
    const auto [to, from, count, group, adds] = writes.ring[writes.finished % writes.MOST];
    if (group >= writes.groups - PENDING) return;
    for (int i = 0; i < count; ++i) to[i] = (adds ? to[i] : 0) + from[i];
    writes.finished++;
  }
}
