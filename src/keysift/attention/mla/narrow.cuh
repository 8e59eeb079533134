// The softmax of the MLA kernels in which HEADS heads are wgmma's columns, and tokens and then dimensions its rows.
// A block's first ATTENDERS warpgroups each take some of a row's tiles. With the macro ADDS_PARTS, a block takes all
// of a row's fixed parts, and adds them as a merge does.
#pragma once
#include "attention/in_order.cuh"
#include "attention/mla/latents.cuh"
#include "device/fragments.cuh"

static_assert(!BALANCED && (!PART_TILES || ATTENDERS == 1));
constexpr int WARPS = WARPGROUP / 32;  // of one role
constexpr int HEAD_SLAB_BYTES = HEADS * TILE_ROW_BYTES;
constexpr int OWN = HEADS / 4;  // the heads of which a thread has a share

// What a block attends to.
struct Task {
  u32 row, heads;
  int first_head;
  Segment segment;

  DEVICE Task(const Latents& latents, u32 heads) : heads(heads) {
    const u32 head_blocks = ceil_div(heads, u32(HEADS)), parts = latents.parts;
    const u32 part = blockIdx.x / head_blocks % parts;
    row = blockIdx.x / head_blocks / parts, first_head = blockIdx.x % head_blocks * HEADS;
    segment = latents.part_of(row, part, part);
  }
};

struct alignas(16) Exchange {
  float by_warp[ATTENDERS][HEADS][WARPS], factors[ATTENDERS][HEADS];
  float2 ends[ATTENDERS > 1 ? ATTENDERS * HEADS : 1];  // peaks and totals
};
using StagedSums = float[ATTENDERS][HEADS][LATENT_DIM + 4];  // in the stages' place; padded against bank conflicts

constexpr int ALL_ATTENDERS = 1;  // a named barrier. If there are several attenders, each has one more.

DEVICE u32 attender() { return ATTENDERS > 1 ? threadIdx.x / WARPGROUP : 0; }
DEVICE u32 own_warp() { return ATTENDERS > 1 ? threadIdx.x / 32 % WARPS : threadIdx.x / 32; }
DEVICE int own_barrier() { return ATTENDERS > 1 ? 2 + attender() : ALL_ATTENDERS; }

// Which of the thread's heads an accumulator belongs to, and that head's number in the block.
DEVICE constexpr int own_of(int i) { return i / 4 * 2 + i % 2; }
DEVICE int head_of(int own) { return own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2; }
DEVICE int first_row() { return own_warp() * 16 + threadIdx.x % 32 / 4; }

// Reduces each of the thread's values over the warpgroup's threads that share its head.
template <class Combine>
DEVICE void reduce_by_head(float (&values)[OWN], Exchange& exchange, Combine combine) {
  auto& by_warp = exchange.by_warp[attender()];
#pragma unroll
  for (int own = 0; own < OWN; own++) {
#pragma unroll
    for (int step = 4; step < 32; step *= 2)
      values[own] = combine(values[own], __shfl_xor_sync(ALL_LANES, values[own], step));
    if (threadIdx.x % 32 < 4) by_warp[head_of(own)][own_warp()] = values[own];
  }
  sync_named(own_barrier(), WARPGROUP);
#pragma unroll
  for (int own = 0; own < OWN; own++) {
    const float4 x = *reinterpret_cast<float4*>(by_warp[head_of(own)]);
    values[own] = combine(combine(x.x, x.y), combine(x.z, x.w));
  }
}

DEVICE void own_tops(float (&tops)[OWN], const float (&dots)[HEADS / 2]) {
#pragma unroll
  for (int i = 0; i < HEADS / 2; i++) tops[own_of(i)] = row_of(i) ? fmaxf(tops[own_of(i)], dots[i]) : dots[i];
}

DEVICE void find_tops(float (&tops)[OWN], Exchange& exchange) {
  reduce_by_head(tops, exchange, [](float a, float b) { return fmaxf(a, b); });
}

// Transposed, with heads as rows. Word i has accumulators 2i and 2i + 1. Eight heads have two matrices, which are
// stored twice.
DEVICE void put_weights(u8* slab, const u32 (&words)[OWN]) {
#pragma unroll
  for (int first = 0; first < OWN; first += 4) {
    const u32 four[] = {words[first], words[first + 1], words[(first + 2) % OWN], words[(first + 3) % OWN]};
    const int matrix = (first + threadIdx.x % 32 / 8) % OWN, head = matrix / 2 * 8 + threadIdx.x % 8;
    store_matrices<true>(slab + swizzled(head, own_warp() * 2 + matrix % 2), four);
  }
}

struct Sums {
  float values[ROPE_SLAB][HEADS / 2] = {};
  float peak[OWN], total[OWN] = {};

  DEVICE Sums() {
#pragma unroll
    for (float& each : peak) each = NO_PEAK;
  }

  // Turns logits into weights. Those of row r include `added[r]`, which counts only towards the peaks. It starts with
  // the warpgroup's barrier.
  DEVICE void weigh(Exchange& exchange, float (&logits)[HEADS / 2], const float (&added)[2], bool is_first) {
    float tops[OWN];
    own_tops(tops, logits);
    bool passes = false;
#pragma unroll
    for (int own = 0; own < OWN; own++) passes |= tops[own] > peak[own] + PEAK_SLACK;
    if (is_first || any_named(own_barrier(), WARPGROUP, passes)) {
      float decays[OWN];
      find_tops(tops, exchange);
#pragma unroll
      for (int own = 0; own < OWN; own++) total[own] *= decays[own] = raise_peak(peak[own], tops[own]);
      shrink([&](int own) { return decays[own]; });
    }
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++)
      total[own_of(i)] += logits[i] = fast_exp2(logits[i] - peak[own_of(i)] - added[row_of(i)]);
  }

  template <class Decay>
  DEVICE void shrink(Decay decay) {
#pragma unroll
    for (auto& slab : values)
#pragma unroll
      for (int i = 0; i < HEADS / 2; i++) slab[i] *= decay(own_of(i));
  }

  DEVICE void gather(Exchange& exchange) {
    reduce_by_head(total, exchange, [](float a, float b) { return a + b; });
  }

  // Adds a part that has been gathered, as if that had been written out and merged.
  DEVICE void add_in_order(const Sums& part) {
#pragma unroll
    for (int own = 0; own < OWN; own++) {
      const float factor = Result{}.factor(0, part.peak[own], part.total[own]);
      const NextPart next(peak[own], total[own], lse_of(part.peak[own], part.total[own]));
#pragma unroll
      for (int i = 0; i < 2 * ROPE_SLAB; i++) {
        const int slab = i / 2, at = own / 2 * 4 + own % 2 + i % 2 * 2;
        values[slab][at] = next.add(values[slab][at], factor == 0 ? 0 : __fmul_rn(part.values[slab][at], factor));
      }
    }
  }

  // After each of a row's `tiles`. At the end of a part, these sums move to the `earlier` ones.
  DEVICE void end_part(Sums& earlier, Exchange& exchange, const Columns& columns, u32 tile, u32 tiles) {
    if (tile + 1 < tiles && ((tile + 1) % max(PART_TILES, 1) || !columns.may_cut(tile + 1))) return;
    gather(exchange), earlier.add_in_order(*this), *this = {};
  }

  // One thread finishes each head, after the barrier that all attenders pass once they have read their last tile.
  DEVICE void find_factors(Exchange& exchange, const Result& result, i64 row, int first_head) {
    const int own = own_warp() * 8 + threadIdx.x % 32 / 4, local = head_of(own), head = first_head + local;
    // Indexing the arrays would put them in local memory.
    float own_peak = peak[0], own_total = total[0], share = 1;
#pragma unroll
    for (int i = 1; i < OWN; i++) own_peak = i == own ? peak[i] : own_peak, own_total = i == own ? total[i] : own_total;
    if constexpr (ATTENDERS > 1) {
      if (own < OWN) exchange.ends[2 * local + attender()] = {own_peak, own_total};
      sync_named(ALL_ATTENDERS, ATTENDERS * WARPGROUP);
      const auto [peak_0, total_0, peak_1, total_1] = reinterpret_cast<float4*>(exchange.ends)[local % HEADS];
      const float top = fmaxf(peak_0, peak_1);
      share = fast_exp2(own_peak - top), own_peak = top;
      own_total = fmaf(total_0, fast_exp2(peak_0 - top), total_1 * fast_exp2(peak_1 - top));
    }
    if (own < OWN && head < result.heads) {
      exchange.factors[attender()][local] = share * result.factor(head, own_peak, own_total);
      if (attender() == 0) result.store_lse(row, head, own_peak, own_total);
    }
  }

  // The sums go through shared memory, which puts a head's dimensions side by side. `put(dims, slab, x, y)` stores the
  // thread's two rows of a slab among those of their head.
  template <class Put>
  DEVICE void write(Exchange& exchange, StagedSums& staged, Result result, const Task& task, Put put) {
    result.out.format = OUT_FORMAT;  // so that the stores need no branch
    if (!GATE_BYTES) result.gate = {};
    find_factors(exchange, result, task.segment.target, task.first_head);
#pragma unroll
    for (int slab = 0; slab < ROPE_SLAB; slab++)
#pragma unroll
      for (int own = 0; own < OWN; own++) {
        const float* pair = values[slab] + own / 2 * 4 + own % 2;
        put(staged[attender()][head_of(own)], slab, pair[0], pair[2]);
      }
    constexpr u32 THREADS = ATTENDERS * WARPGROUP, VECTORS = LATENT_DIM / 4, STEP = THREADS / VECTORS, BATCH = 8 / STEP;
    sync_named(ALL_ATTENDERS, THREADS);
    const u32 heads = min(HEADS, int(task.heads) - task.first_head), vector = threadIdx.x % VECTORS;
#pragma unroll 1
    for (u32 first = threadIdx.x % THREADS / VECTORS; first < heads; first += BATCH * STEP) {
      float4 sums[BATCH];
      float factors[BATCH];
#pragma unroll
      for (u32 i = 0, head = first; i < BATCH; i++, head += STEP) {
        sums[i] = reinterpret_cast<float4*>(staged[0][head])[vector], factors[i] = exchange.factors[0][head];
        if constexpr (ATTENDERS > 1) {
          const float4 x = sums[i], y = reinterpret_cast<float4*>(staged[ATTENDERS - 1][head])[vector];
          const float f = factors[i], g = exchange.factors[ATTENDERS - 1][head];
          sums[i] = {x.x * f + y.x * g, x.y * f + y.y * g, x.z * f + y.z * g, x.w * f + y.w * g};
          factors[i] = f != 0 || g != 0;
        }
      }
#pragma unroll
      for (u32 i = 0, head = first; i < BATCH; i++, head += STEP)
        if (head < heads) result.store(task.segment.target, task.first_head + head, 4 * vector, sums[i], factors[i]);
    }
  }
};
