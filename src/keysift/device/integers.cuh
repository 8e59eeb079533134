// Tensors of lengths and positions. Their width is a macro: short kernels are bound by the latency of these loads,
// which go out together only if no run-time branch lies between them.
#pragma once
#include "device/basics.cuh"

template <int BYTES>
struct IntegerOf {
  using Type = int;
};
template <>
struct IntegerOf<8> {
  using Type = i64;
};

// A tensor of int32 or int64. With no BYTES it is missing. One that is UNSETTLED may still be written by the kernel
// ahead, so its values are only hints, and must not stay in L1.
template <int BYTES, bool UNSETTLED = false>
struct Integers {
  using Type = typename IntegerOf<BYTES>::Type;
  const Type* data;

  DEVICE static Type read(const Type* from) { return UNSETTLED ? __ldcg(from) : *from; }
  DEVICE Type load(i64 at, Type if_missing = 0) const { return BYTES ? read(data + at) : if_missing; }
};
