// The host's version of keysift/device/prefetch.cuh.
#pragma once
#include "device/basics.cuh"

DEVICE void prefetch_line(const void*) {}
