// Blocks beyond one for each row are helpers. They are dealt to the long rows by length, sift a slice each, and post
// their lists to the row's owner through global memory. Helpers come first in the grid and wait for nothing.
#pragma once
#include "ranking/sieve.cuh"

constexpr int LONGEST_ALONE = 20 << 10;  // a post takes as long as sifting about this many scores
constexpr int LEAST_SLICE = 8192;

// A helper's room in the scratch, which nothing clears beforehand. So its size comes in two words, each under a stamp
// that the owner wipes. Their 96 bits are NaNs, which no arithmetic yields in any float format.
struct alignas(128) Post {
  static constexpr u64 STAMP = 0xffa5ffa7ffa9;

  u64 stamped_sizes[16];  // two of them, on a line of their own
  uint2 entries[CAPACITY];
};

DEVICE bool wants_help(int end) { return end > LONGEST_ALONE; }

// A whole block finds its team. Each thread stands for the longest of every THREADS-th row, which alone may get help.
DEVICE Team find_team(Shared& shared, Counter& count, const Job& job, u32 helpers) {
  const auto weight_of = [](int end) { return wants_help(end) ? u32(end) >> 10 : 0; };
  int end = threadIdx.x < gridDim.x - helpers ? wanted_end(job, threadIdx.x) : 0;
  if (threadIdx.x == 0) shared.team = {};
  u32 row = threadIdx.x, own = weight_of(end);
#pragma unroll 4
  for (u32 later = row + THREADS; later < gridDim.x - helpers; later += THREADS) {
    const int other = wanted_end(job, later);
    own += weight_of(other);
    if (other > end) end = other, row = later;
  }
  const u32 share = weight_of(end) * helpers / max(u32(count(own).in_block), 1u);
  const int given = min(min(share, u32(end - 1) / LEAST_SLICE), MOST_BLOCKS - 1u);
  const int first = count(given).before(given), helper = blockIdx.x - first;
  if (blockIdx.x == helpers + row) shared.team = {int(row), 0, given + 1, first};
  if (helper >= 0 && helper < given) shared.team = {int(row), helper + 1, given + 1, first};
  __syncthreads();
  return shared.team;
}

DEVICE void post_list(const Sieve& sieve, Post& post) {
  const u32* list = sieve.shared.list;
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < sieve.size; i += THREADS) post.entries[i] = {list[i], list[CAPACITY + i]};
  __syncthreads();
  if (threadIdx.x < 2) store_release(post.stamped_sizes + threadIdx.x, Post::STAMP << 16 | sieve.reported_size());
}

// Appends the helpers' lists to the owner's, unless one is unfinished or they do not fit.
DEVICE void collect_lists(Sieve& sieve, Post* posts, int helpers) {
  Shared& shared = sieve.shared;
  if (threadIdx.x < 2 * helpers) {
    u64* word = posts[threadIdx.x / 2].stamped_sizes + threadIdx.x % 2;
    u64 stamped;
    while ((stamped = load_acquire(word)) >> 16 != Post::STAMP) {}
    store_relaxed(word, 0);
    if (threadIdx.x % 2) shared.sizes[threadIdx.x / 2] = u16(stamped);
  }
  __syncthreads();
  const int size = lane_id() < helpers ? shared.sizes[lane_id()] : 0;
  const int before = sum_through_lane(size) - size, posted = __shfl_sync(ALL_LANES, before, 31);
  if (sieve.reported_size() + posted > CAPACITY) return;

  // Warps are dealt to the helpers round-robin. A batch's loads wait for memory together.
  constexpr int BATCH = 4096 / THREADS;
  const int turn = __fdividef(warp_id() + .5f, helpers), helper = warp_id() - turn * helpers;
  const int step = 32 * int(__fdividef(WARPS - helper - .5f, helpers) + 1);
  const int count = __shfl_sync(ALL_LANES, size, helper);
  const uint2* from = posts[helper].entries;
  u32* to = shared.list + sieve.size + __shfl_sync(ALL_LANES, before, helper);
#pragma unroll 1
  for (int first = 32 * turn + lane_id(); first < count; first += BATCH * step) {
    uint2 entries[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) entries[i] = __ldcg(from + min(first + i * step, count - 1));
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (const int at = first + i * step; at < count) to[at] = entries[i].x, to[CAPACITY + at] = entries[i].y;
  }
  sieve.size += posted, sieve.at = sieve.row.end;
}
