// Blocks beyond one for each row are helpers. They are dealt to the long rows by length, sift a slice each, and post
// their lists to the row's owner through global memory. Helpers come first in the grid, so that a block
// only ever depends on earlier ones.
#pragma once
#include "ranking/sieve.cuh"

constexpr int LONGEST_ALONE = 20 << 10;  // a post takes as long as sifting about this many scores
constexpr int LEAST_SLICE = 8192;
constexpr int LEAST_WITH_STAND_IN = 6;  // helpers
constexpr int STOOD_IN_FOR = -1;        // the size of a team, for a row's own block if a helper has taken its place

// A helper first fills so many entries with blanks. The size of a list that fits in them may then arrive before it.
constexpr int BLANKED = 1024;
static_assert(BLANKED <= 2 * THREADS);

constexpr bool RELEASES_EARLY = DISCARD && !VALUES;  // writing those reads the row

// A helper's room in the scratch, which nothing clears beforehand. So its size comes in two words, each under a stamp
// that the owner wipes. Their 96 bits are NaNs, which no arithmetic yields in any float format.
struct alignas(128) Post {
  static constexpr u64 STAMP = 0xffa5ffa7ffa9;
  static constexpr u64 SPENT = 1;  // the owner's answer, if no block will read the row again

  u64 stamped_sizes[16];  // two of them, on a line of their own
  u64 entries[CAPACITY];  // a score, and its slot above it
};

DEVICE bool wants_help(int end) { return end > LONGEST_ALONE; }

// A whole block asks, if it has a thread for each row. The vote shows that it is uniform, which spares registers.
DEVICE bool any_wants_help(const Job& job, u32 rows) {
  return __any_sync(ALL_LANES, __syncthreads_or(threadIdx.x < rows && wants_help(wanted_end(job, threadIdx.x))));
}

// A whole block finds its team. Each thread stands for the longest of every THREADS-th row, which alone may get help.
// A row past the `early` ones would keep its helpers waiting, so with enough of them the last becomes its owner.
DEVICE Team find_team(Shared& shared, Counter& count, const Job& job, u32 helpers, u32 early) {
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
  const u32 before_lane = sum_before_lane(own);
  const Counts weights = count(own);
  // Helpers for each unit of weight, in units of 2^-22. The quarter takes up the division's error.
  const u32 rate = __fdividef((helpers + .25f) * 0x1p22f, max(u32(weights.in_block), 1u));
  const int given = min(min(weight_of(end) * rate >> 22, u32(end - 1) / LEAST_SLICE), MOST_BLOCKS - 1u);
  const int first = (weights.before_warp + before_lane) * rate >> 22, helper = blockIdx.x - first;
  const bool stands_in = row >= early && given >= LEAST_WITH_STAND_IN;
  const int size = given + !stands_in, rank = helper + 1 < size ? helper + 1 : 0;
  if (blockIdx.x == helpers + row) shared.team = {int(row), 0, stands_in ? STOOD_IN_FOR : size, first};
  if (helper >= 0 && helper < given) shared.team = {int(row), rank, size, first};
  __syncthreads();
  const auto uniform = [](int x) { return __shfl_sync(ALL_LANES, x, 0); };  // which spares registers
  const Team& team = shared.team;
  return {uniform(team.row), uniform(team.rank), uniform(team.size), uniform(team.first_helper)};
}

// While a helper's scores are on the way.
DEVICE void prepare_post(Post& post) {
  if (threadIdx.x == 0) prefetch_line(post.stamped_sizes);
  if (threadIdx.x < BLANKED / 2) reinterpret_cast<int4*>(post.entries)[threadIdx.x] = {-1, -1, -1, -1};
}

// The last warp posts the size. Where the owner can tell entries from blanks, that need not wait for them.
DEVICE void post_list(const Sieve& sieve, Post& post) {
  const u32* list = sieve.shared.list;
  const int size = sieve.reported_size();
  const bool tells = __any_sync(ALL_LANES, warp_id() == WARPS - 1);
  tells ? arrive_named(POSTERS, THREADS) : sync_named(POSTERS, THREADS);
#pragma unroll 1
  for (int i = threadIdx.x; !tells && i < sieve.size; i += THREADS - 32)
    store_relaxed(post.entries + i, u64(list[CAPACITY + i]) << 32 | list[i]);
  if (size > BLANKED) __syncthreads();
  if (tells && lane_id() < 2) store_release(post.stamped_sizes + lane_id(), Post::STAMP << 16 | size);
}

// A helper releases its own slice, as a whole row takes the owner over 1 us. It gives up on an owner that is late.
DEVICE void release_if_spent(const Row& row, const Post& post, int first, int stop) {
  constexpr int MOST_TRIES = 32;
  bool is_spent = false;
#pragma unroll 1
  for (int tries = 0; threadIdx.x == THREADS - 32 && !is_spent && tries < MOST_TRIES; tries++)
    is_spent = load_relaxed(post.stamped_sizes) == Post::SPENT;
  if (__syncthreads_or(is_spent)) row.release(first, stop);
}

// Appends the helpers' lists to the owner's, unless one is unfinished or they do not fit. Gives whether they have been
// told to release their slices.
DEVICE bool collect_lists(Sieve& sieve, Post* posts, int helpers) {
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
  const int before = sum_before_lane(size), posted = __shfl_sync(ALL_LANES, before, 31);
  if (sieve.reported_size() + posted > CAPACITY) return false;
  const bool is_spent = RELEASES_EARLY && sieve.size + posted >= sieve.row.job.k;
  if (is_spent && threadIdx.x < 2 * helpers && threadIdx.x % 2 == 0)
    store_relaxed(posts[threadIdx.x / 2].stamped_sizes, Post::SPENT);

  // Warps are dealt to the helpers round-robin. A batch's loads wait for memory together.
  constexpr int BATCH = 4;
  const int turn = __fdividef(warp_id() + .5f, helpers), helper = warp_id() - turn * helpers;
  const int step = 64 * int(__fdividef(WARPS - helper - .5f, helpers) + 1);
  const int count = __shfl_sync(ALL_LANES, size, helper);
  const u64* from = posts[helper].entries;
  u32* to = shared.list + sieve.size + __shfl_sync(ALL_LANES, before, helper);
#pragma unroll 1
  for (int first = 64 * turn + 2 * lane_id(); __any_sync(ALL_LANES, first < count); first += BATCH * step) {
    uint4 pairs[BATCH] = {};
    u32 slots;  // a blank one has its top bit set
    do {
      slots = 0;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const int at = first + i * step; at < count) pairs[i] = load_relaxed_pair(from + at);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) slots |= pairs[i].y | (first + i * step + 1 < count ? pairs[i].w : 0);
    } while (__any_sync(ALL_LANES, slots >> 31));
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int at = first + i * step;
      if (at < count) to[at] = pairs[i].x, to[CAPACITY + at] = pairs[i].y;
      if (at + 1 < count) to[at + 1] = pairs[i].z, to[CAPACITY + at + 1] = pairs[i].w;
    }
  }
  sieve.size += posted, sieve.at = sieve.row.end;
  return is_spent;
}
