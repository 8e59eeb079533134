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

DEVICE void send(int rank, void* to, float2 x, Barrier& landed) {
  send(rank, to, __float_as_uint(x.x), landed), send(rank, static_cast<float*>(to) + 1, __float_as_uint(x.y), landed);
}

DEVICE void send(int rank, void* to, float4 x, Barrier& landed) {
  send(rank, to, float2{x.x, x.y}, landed), send(rank, static_cast<float2*>(to) + 1, float2{x.z, x.w}, landed);
}
