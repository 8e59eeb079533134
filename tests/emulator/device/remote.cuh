// The host's version of keysift/device/remote.cuh.
#pragma once
#include "device/async.cuh"
#include "device/warp.cuh"

DEVICE void publish_barriers() {}

DEVICE void send(int rank, void* to, u32 word, Barrier& landed) {
  *in_block(static_cast<u32*>(to), rank) = word;
  emu::races::Unwatched unwatched;
  Barrier& remote = *in_block(&landed, rank);
  ++remote.missing;  // bytes alone are no arrival
  remote.arrive_expecting(-4);
}

DEVICE void send(int rank, void* to, float4 x, Barrier& landed) {
  const float values[] = {x.x, x.y, x.z, x.w};
  for (int i = 0; i < 4; i++) send(rank, static_cast<float*>(to) + i, __float_as_uint(values[i]), landed);
}
