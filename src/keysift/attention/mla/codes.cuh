// How mla_fp8.cu wants a vector of 512 values: as e4m3 codes with one scale, which is a power of two.
//
// Four lanes hold 16 values each of a group of 64. Word i of each goes to piece i of the group, so that the transposed
// loads of mla_fp8.cu leave a thread with eight adjacent dimensions.
#pragma once
#include "device/numbers.cuh"

// It puts the `largest` magnitude between 128 and 256. The floor keeps what is divided by it finite.
DEVICE int scale_exponent(float largest) { return clamp(exponent_of(largest) - 7, -40, 120); }

// `pair(i)` gives values 2i and 2i + 1 of a lane's 16.
template <class Pair>
DEVICE u32 word_of_codes(int word, float inverse, Pair pair) {
  const float2 low = pair(word), high = pair(4 + word);
  return pack_e4m3({low.x * inverse, low.y * inverse, high.x * inverse, high.y * inverse});
}

DEVICE float larger(float largest, float2 pair) { return fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y))); }
