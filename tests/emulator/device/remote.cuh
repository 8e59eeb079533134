// The host's version of keysift/device/remote.cuh.
#pragma once
#include "device/async.cuh"
#include "device/warp.cuh"

DEVICE void publish_barriers() {}

DEVICE void send(int rank, void* to, u32 word, Barrier& landed) {
  *in_block(static_cast<u32*>(to), rank) = word;
  Barrier& remote = *in_block(&landed, rank);
  ++remote.missing;  // bytes alone are no arrival
  remote.arrive_expecting(-4);
}
