// How a summing warp's results leave: through a patch of shared memory, in whole lines and in the background.
#pragma once
#include "attention/mla/latents.cuh"
#include "device/bulk.cuh"
#include "device/fragments.cuh"

constexpr int HALF_DIM = LATENT_DIM / 2;

// A thread's share of one half of the dimensions, for two queries. R, below, chooses one of those.
using Sums = float[HALF_DIM / 2];

// That half for a warp's eight queries. The gap spreads them over the banks.
template <class Element>
using Patch = Element[8][HALF_DIM + 8];

// Undoes the shuffle that widening codes makes.
DEVICE void put_in_order(Sums& ordered, const Sums& sums, int half) {
#pragma unroll
  for (int i = 0; i < LATENT_DIM / 4; i++)
    ordered[i] = MIXED && half ? sums[4 * (held_piece(32 + i / 4) - 32) + i % 4] : sums[4 * held_piece(i / 4) + i % 4];
}

// Multiplies the query's sums by a power of two that suits float16, and gives its inverse.
template <int R>
DEVICE float fit_to_f16(Sums& sums) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 2 * R; i < HALF_DIM / 2; i += 4)
    even = fmaxf(even, fabsf(sums[i])), odd = fmaxf(odd, fabsf(sums[i + 1]));
  float largest = fmaxf(even, odd);
  for (int step = 1; step < 4; step *= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, step));
  const u32 exponent = max(__float_as_uint(largest) >> 23, 15u) - 14;
  const float factor = __uint_as_float(254 - exponent << 23);
#pragma unroll
  for (int i = 2 * R; i < HALF_DIM / 2; i += 4) sums[i] *= factor, sums[i + 1] *= factor;
  return __uint_as_float(exponent << 23);
}

template <int R, class Pack>
DEVICE void fill(Patch<u16>& patch, const Sums& sums, Pack pack) {
#pragma unroll
  for (int i = 2 * R; i < HALF_DIM / 2; i += 16) {
    u32 words[4];
#pragma unroll
    for (int j = 0; j < 4; j++) words[j] = pack(sums[i + 4 * j], sums[i + 4 * j + 1]);
    store_matrices(patch[threadIdx.x % 8] + column_of(i) + threadIdx.x % 32 / 8 * 8, words);
  }
}

// Where one of a thread's queries goes.
struct Destination {
  const Result& result;
  u32 row, head;
  bool exists;

  // Of query `r`, in a block that has heads of one row.
  DEVICE static Destination of(const Result& result, u32 row, u32 first_head, int r) {
    const u32 head = first_head + own_query() + 8 * r;
    return {result, row, head, head < u32(result.heads)};
  }

  // Writes the log-sum-exp, and gives the factor that finishes the sums.
  DEVICE float finish(float peak, float total, bool writes_lse = true) const {
    if (exists && writes_lse && threadIdx.x % 4 == 0) result.store_lse(row, head, peak, total);
    return exists ? result.factor(head, peak, total) : 0;
  }

  // Follow these with wait_bulk_reads. The first is as store_sums.
  template <int R, class Element>
  DEVICE void store(Sums& sums, int half, float factor, Patch<Element>& patch) const {
    finish_sums<R>(result, sums, row, head, half * HALF_DIM, factor, exists);
    if constexpr (sizeof(Element) == 2) {
      fill<R>(patch, sums, [](float x, float y) { return pack_operand(x, y); });
    } else {
      float2* pairs = reinterpret_cast<float2*>(patch[threadIdx.x % 32 / 4]) + threadIdx.x % 4;
#pragma unroll
      for (int i = 2 * R; i < HALF_DIM / 2; i += 4) pairs[column_of(i) / 2] = {sums[i], sums[i + 1]};
    }
    send_off(patch, half * HALF_DIM);
  }

  // A partial result, as merge.cuh reads it with HALF_PARTS.
  template <int R>
  DEVICE void store_with_scale(Sums& sums, int half, float factor, Patch<u16>& patch) const {
    const float scale = fit_to_f16<R>(sums) * factor;
    const int first = half * (HALF_DIM + 64);
    // It fills a sector, so that L2 need not read the rest of that.
    if (exists) reinterpret_cast<float2*>(at<u16>(first + HALF_DIM))[threadIdx.x % 4] = {scale, scale};
    fill<R>(patch, sums, [](float x, float y) { return pack_f16(x, y); });
    send_off(patch, first);
  }

  template <class Element>
  DEVICE Element* at(int element) const {
    return static_cast<Element*>(result.out.data) + result.out.offset(row, head) + element;
  }

  template <class Element>
  DEVICE void send_off(const Patch<Element>& patch, int first) const {
    fence_async_proxy();
    __syncwarp();
    Element* out = at<Element>(first);
    if (exists && threadIdx.x % 4 == 0) store_bulk(out, patch[threadIdx.x % 32 / 4], sizeof(Element) * HALF_DIM);
    commit_bulk();
  }
};
