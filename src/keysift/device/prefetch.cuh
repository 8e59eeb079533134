// Asks for the line that holds `at`, which must be inside a tensor, to be brought into L2.
#pragma once
#include "device/basics.cuh"

DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
