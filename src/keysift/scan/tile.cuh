// A tile of a row in registers: reading it, scanning it within each warp, and writing it.
#pragma once
#include "device/lanes.cuh"
#include "device/numbers.cuh"

enum Format { FLOAT32, BFLOAT16, FLOAT16, INT32, INT64 };

// Stored as ELEMENT, and added as SUM.
using Element = ELEMENT;
using Sum = SUM;

constexpr int WARPS = THREADS / 32, WIDTH = 16 / sizeof(Element), TILE = THREADS * ITEMS;

struct alignas(16) Vector {
  Element elements[WIDTH];
};

DEVICE Sum to_sum(Element x) {
  if constexpr (FORMAT == BFLOAT16) return unpack_bf16(x).x;
  if constexpr (FORMAT == FLOAT16) return unpack_f16(x).x;
  return x;
}

DEVICE Element to_element(Sum x) {
  if constexpr (FORMAT == BFLOAT16) return pack_bf16(x, 0);
  if constexpr (FORMAT == FLOAT16) return pack_f16(x, 0);
  return x;
}

// A warp has adjacent elements, dealt to its lanes a vector at a time. Item `i` lies this far after a thread's first.
DEVICE constexpr int distance(int i) { return i / WIDTH * WIDTH * 32 + i % WIDTH; }

// `left` elements of the row lie at or after `x`.
DEVICE void load(Sum (&items)[ITEMS], const Element* x, int left) {
  if (left > distance(ITEMS - 1) && u64(x) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < ITEMS; i += WIDTH) {
      const Vector vector = __builtin_bit_cast(Vector, __ldcs(reinterpret_cast<const uint4*>(x + distance(i))));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) items[i + j] = to_sum(vector.elements[j]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[i] = distance(i) < left ? to_sum(x[distance(i)]) : 0;
  }
}

DEVICE void store(const Sum (&items)[ITEMS], Sum before, Element* out, int left) {
  if (left > distance(ITEMS - 1) && u64(out) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < ITEMS; i += WIDTH) {
      Vector vector;
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) vector.elements[j] = to_element(before + items[i + j]);
      __stcs(reinterpret_cast<uint4*>(out + distance(i)), __builtin_bit_cast(uint4, vector));
    }
  } else {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (distance(i) < left) out[distance(i)] = to_element(before + items[i]);
  }
}

// Replaces a warp's items with their prefix sums, and returns their total. Nothing is subtracted, as inf - inf is NaN.
DEVICE Sum scan_warp(Sum (&items)[ITEMS], bool exclusive) {
  Sum total = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; i += WIDTH) {
    Sum own = 0;
#pragma unroll
    for (int j = i; j < i + WIDTH; ++j) {
      const Sum next = own + items[j];
      items[j] = exclusive ? own : next;
      own = next;
    }
    const Sum through = sum_through_lane(own), earlier = __shfl_up_sync(ALL_LANES, through, 1);
    const Sum before = lane_id() ? total + earlier : total;
#pragma unroll
    for (int j = i; j < i + WIDTH; ++j) items[j] += before;
    total += __shfl_sync(ALL_LANES, through, 31);
  }
  return total;
}
