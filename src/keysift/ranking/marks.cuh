// A NaN that no arithmetic yields, by which scoring tells top-k that a column is no candidate. job.py has it too.
#pragma once
#include "device/basics.cuh"

constexpr u32 ABSENT_BITS = 0xffffffff;
