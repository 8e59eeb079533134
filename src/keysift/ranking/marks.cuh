// Two NaNs that no arithmetic yields, by which scoring tells top-k about a row.
#pragma once
#include "device/basics.cuh"

constexpr u32 ABSENT_BITS = 0xffffffff;    // a column that is no candidate, as in job.py
constexpr u32 UNSCORED_BITS = 0xfffffffe;  // all of a row that has no such column, and at most k
