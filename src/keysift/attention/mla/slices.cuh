// For batch-invariant kernels in which a block sums one slice of the dimensions of 64 heads, over a whole row.
// Their grids are slices x blocks of heads x rows. With up to 32 heads, the macro OWN_QUERIES is 1 and not 2. They are
// then spread over all four warps, which halves what each does between its products.
#pragma once
#include "attention/mla/wide.cuh"
#include "device/lanes.cuh"

static_assert(INVARIANT && !BALANCED);

using OwnWeights = Weights<OWN_QUERIES>;

// A warpgroup starts copying the block's queries, as `Scorer::await_queries` expects.
template <int FIRST_OF_ROPE = LATENT_DIM, int STAGES>
DEVICE void request_queries(const Floats& q, int heads, RingOf<STAGES>& ring) {
  copy_queries<HEADS, false, FIRST_OF_ROPE, OWN_QUERIES == 1>(q, blockIdx.z, blockIdx.y * HEADS, heads, heads,
                                                              ring.stages[STAGES - 1][0], ring.query_rope);
  commit_copies();
}

template <int R, int COUNT>
DEVICE void write_query(const Result& result, const Softmax& softmax, float (&sums)[COUNT]) {
  const u32 head = OWN_QUERIES == 1 ? own_pair() : blockIdx.y * HEADS + own_query() + 8 * R;
  const Destination to{result, blockIdx.z, head, head < u32(result.heads)};
  const float factor = to.finish(softmax.peak[R], softmax.total[R], blockIdx.x == 0);
  store_sums<R>(result, sums, to.row, to.head, blockIdx.x * 2 * COUNT, factor, to.exists);
}

template <int COUNT>
DEVICE void write_slice(const Result& result, Softmax softmax, float (&sums)[COUNT]) {
  softmax.gather();
  write_query<0>(result, softmax, sums);
  // The heads are never more with one query. But if ptxas saw that half of the sums are unused, it would spill them.
  if (OWN_QUERIES > 1 || result.heads > HEADS / 2) write_query<1>(result, softmax, sums);
}
