// For batch-invariant kernels in which a block sums one slice of the dimensions of 64 heads, over a whole row.
// Their grids are slices x blocks of heads x rows.
#pragma once
#include "attention/mla/wide.cuh"
#include "device/lanes.cuh"

static_assert(INVARIANT && !EXTRA && !MIXED && !BALANCED);

template <int R, int COUNT>
DEVICE void write_query(const Result& result, const Softmax& softmax, float (&sums)[COUNT]) {
  const Destination to = Destination::of(result, blockIdx.z, blockIdx.y * HEADS, R);
  const float factor = to.finish(softmax.peak[R], softmax.total[R], blockIdx.x == 0);
  store_sums<R>(result, sums, to.row, to.head, blockIdx.x * 2 * COUNT, factor, to.exists);
}

template <int COUNT>
DEVICE void write_slice(const Result& result, Softmax softmax, float (&sums)[COUNT]) {
  softmax.gather();
  write_query<0>(result, softmax, sums), write_query<1>(result, softmax, sums);
}
