// The host's version of keysift/device/cache_hints.cuh.
#pragma once
#include "device/async.cuh"

DEVICE void prefetch_line(const void*) {}
DEVICE void prefetch_map(const TensorMap&) {}
DEVICE void prefetch_box(const TensorMap&, int, int, int) {}
DEVICE uint4 load_once(const uint4* from) { return *from; }
DEVICE void store_held(float& to, float value) { to = value; }
DEVICE void discard_line(const void* at) { __builtin_memset(const_cast<void*>(at), 0x7f, 128); }
template <int BYTES>
DEVICE void copy_once(void* to, const void* from) {
  copy_async<BYTES>(to, from);
}
DEVICE u64 evict_first() { return 1; }
DEVICE u64 evict_normal() { return 2; }
DEVICE void copy_with(u64, void* to, const void* from, bool present) { copy_async(to, from, present); }
DEVICE void copy_once(void* to, const void* from, bool present) { copy_async(to, from, present); }
DEVICE void copy_box_once(void* to, const TensorMap& map, int x, int y, int z, Barrier& landed) {
  copy_box(to, map, x, y, z, landed);
}
