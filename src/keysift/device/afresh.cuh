// An address in shared memory that the compiler cannot see through, and so works out here and nowhere else:
// - not ahead of an outer loop, where it would crowd an inner loop's wgmma descriptors out of the uniform registers;
// - and not anew after each barrier, from a special register whose slow reads cost a brief kernel 0.3 us.
#pragma once
#include "device/async.cuh"
#include "device/warp.cuh"

template <class T>
DEVICE T& afresh(T& shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(&shared), 0)));
}

// The same in a uniform register, where ptxas would see through a shuffle and keep it in each thread's own.
template <class T>
DEVICE T& uniformly(T& shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(__reduce_min_sync(ALL_LANES, shared_address(&shared))));
}
