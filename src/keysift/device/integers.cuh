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

// A tensor of int32 or int64. With no BYTES it is missing.
template <int BYTES>
struct Integers {
  using Type = typename IntegerOf<BYTES>::Type;
  const Type* data;

  DEVICE Type load(i64 at, Type if_missing = 0) const { return BYTES ? data[at] : if_missing; }
};
