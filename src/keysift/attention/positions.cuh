// The entries of a sparse call's lists of positions. A dense call has none, and its INDEX_BYTES is 0.
#pragma once
#include "device/rows.cuh"

constexpr bool SPARSE = INDEX_BYTES > 0;
using Position = Integers<INDEX_BYTES>::Type;
