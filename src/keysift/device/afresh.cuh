// Keeps the compiler from working out addresses in shared memory ahead of an outer loop, where they would crowd the
// descriptors of an inner loop's wgmma out of the uniform registers.
#pragma once
#include "device/async.cuh"
#include "device/warp.cuh"

template <class T>
DEVICE T& afresh(T& shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(&shared), 0)));
}
