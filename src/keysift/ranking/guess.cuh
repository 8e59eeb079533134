// Guesses, from a sample of a row, a threshold that somewhat more than k of its scores clear. Only speed depends on it.
#pragma once
#include "ranking/select.cuh"

// Keys above `key` clear the threshold, and so does `key` itself in slots before `ties_end`.
struct Threshold {
  u32 key = NO_KEY;
  int ties_end = 0;

  DEVICE u32 lowest_key_at(int slot) const { return key + (slot >= ties_end); }
};

struct Sampler {
  static constexpr int GROUPS = 16, SAMPLERS = 32 * GROUPS, RUN = 8, STRIDE = 256, LAST_SLOT = 0x7fffffff;
  static constexpr u32 GOLDEN = 0x9e3779b1;  // 2^32 / the golden ratio, whose multiples fall in step with no period

  struct alignas(8) Sample {
    u32 key = NO_KEY;
    int slot = 0;
  };

  Sample bests[SAMPLERS], picks[GROUPS], median;

  static DEVICE bool draws() { return THREADS == SAMPLERS || threadIdx.x < SAMPLERS; }

  // Some of a thread's samples. In a round, the block reads a run of candidates out of each of RUNS strides.
  struct Batch {
    static constexpr int ROUNDS = 10, RUNS = SAMPLERS / RUN, ROUND_SLOTS = RUNS * STRIDE;

    float scores[ROUNDS];  // NaN past the end

    DEVICE explicit Batch(const Row& row) {
      if (draws()) load(row, 0);
    }

    static DEVICE int number(u32 round) {
      const u32 run = threadIdx.x / RUN, jitter = run * GOLDEN >> 24 & ~(RUN - 1u);
      // The pattern turns between rounds, and so do a run's threads, so that a periodic row's peaks do not all
      // reach the same few threads.
      const u32 turn = round * GOLDEN >> 18 & ~(RUN - 1u);
      return round * ROUND_SLOTS + ((run * STRIDE + jitter + threadIdx.x % RUN + turn) % ROUND_SLOTS ^ round % RUN);
    }

    DEVICE void load(const Row& row, int first_round) {
      const Score* candidates = row.base + row.begin;
      asm("" : "+l"(candidates));  // or each sample's address is worked out from the tensor's
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) {
        const u32 at = number(first_round + i);
        scores[i] = at < row.end - row.begin ? widen(__ldcg(candidates + at)) : __uint_as_float(~0u);
      }
    }
  };

  // The best of this thread's samples, of which `batch` holds the first.
  static DEVICE Sample draw(Batch batch, const Row& row) {
    float best = __uint_as_float(~0u);
    int best_round = 0;
    for (int round = 0;; batch.load(row, round)) {
#pragma unroll
      for (const float score : batch.scores) {
        if (score == score && !(score <= best)) best = score, best_round = round;
        ++round;
      }
      if (round * Batch::ROUND_SLOTS >= row.end) break;
    }
    return {best == best ? key_of_number(__float_as_uint(best)) : NO_KEY, row.begin + Batch::number(best_round)};
  }

  // Deals the threads' bests into groups, and gives the median over groups of the `depth`th best in each.
  DEVICE Threshold choose(Sample best, int depth) {
    const int group = warp_id(), lane = lane_id();
    const bool warp_draws = __any_sync(ALL_LANES, draws());
    if (warp_draws) bests[threadIdx.x] = best;
    __syncthreads();
    Sample pick;
    if (warp_draws) {
      Sample own = bests[GROUPS * lane + (group + lane) % GROUPS];
      // The `depth`th best key, which is then the `place`th of its ties.
      int place = 0;
      u32 key = own.key;
#pragma unroll 4
      for (int i = 0, left = depth; i < depth; ++i) {
        const u32 top = __reduce_max_sync(ALL_LANES, key);
        if (left > 0) pick.key = top, place = left;
        left -= __popc(__ballot_sync(ALL_LANES, key == top));
        if (key == top) key = NO_KEY;
      }
#pragma unroll 1
      for (; place; --place) {
        pick.slot = __reduce_min_sync(ALL_LANES, own.key == pick.key ? own.slot : LAST_SLOT);
        if (own.slot == pick.slot) own.slot = LAST_SLOT;
      }
      if (lane == 0) picks[group] = pick;
    }
    __syncthreads();
    if (warp_draws) {
      const Sample other = picks[lane % GROUPS];
      const bool better = other.key != pick.key     ? other.key > pick.key
                          : other.slot != pick.slot ? other.slot < pick.slot
                                                    : lane < group;
      if (__popc(__ballot_sync(ALL_LANES, lane < GROUPS && better)) == GROUPS / 2 && lane == 0) median = pick;
    }
    __syncthreads();
    return median.key == NO_KEY ? Threshold{} : Threshold{median.key, median.slot + 1};
  }

  // Where the `k`th key of a list that cleared the threshold probably is, judging by how far the groups disagreed.
  DEVICE Window window() const {
    const u32 spread = __reduce_max_sync(ALL_LANES, picks[lane_id() % GROUPS].key) - median.key;
    const int shift = max(34 - __clz(spread) - DIGIT_BITS, ZERO_BITS);
    const u64 end = median.key + (u64(1) << (shift + DIGIT_BITS));
    return end >> 32 ? Window{} : Window{u32(end) - 1, shift};
  }
};
