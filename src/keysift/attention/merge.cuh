// The sum of partial softmaxes, for one vector of 16 bytes. A merge is short, and bound by its instructions: so every
// load is unconditional, and all are in flight at once.
#pragma once
#include "attention/in_order.cuh"
#include "device/cache_hints.cuh"

constexpr int DIMS = HALF_PARTS ? 8 : 4;  // in a vector

// With HALF_PARTS, 256 float16 values are followed by their float32 scale, in a line of its own.
constexpr u32 LINE_VECTORS = 8, SCALED_VECTORS = 32;
constexpr u32 STORED_VECTORS = VECTORS_PER_HEAD + HALF_PARTS * VECTORS_PER_HEAD / SCALED_VECTORS * LINE_VECTORS;

// One whose lse is infinite is empty, and its values may be anything.
struct Part {
  uint4 bits;
  float scale, lse;

  DEVICE float value(int i) const {
    const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
    if constexpr (!HALF_PARTS) return __uint_as_float(words[i]);
    return i % 2 ? unpack_f16(words[i / 2]).y : unpack_f16(words[i / 2]).x;
  }
};

// Plans bound the partial results, so 32 bits can number them.
struct Partials {
  const uint4* outs;  // [softmaxes, STORED_VECTORS]
  const float* lses;

  // The vectors of a head that share a scale.
  DEVICE const uint4* group_of(u32 softmax, u32 vector) const {
    const u32 first = HALF_PARTS ? vector / SCALED_VECTORS * (SCALED_VECTORS + LINE_VECTORS) : 0;
    return outs + (softmax * STORED_VECTORS + first);
  }
  DEVICE static u32 in_group(u32 vector) { return HALF_PARTS ? vector % SCALED_VECTORS : vector; }

  DEVICE Part load(u32 softmax, u32 vector, bool exists) const {
    const uint4* group = group_of(softmax, vector);
    const float scale = HALF_PARTS ? *reinterpret_cast<const float*>(group + SCALED_VECTORS) : 1, lse = lses[softmax];
    return {group[in_group(vector)], scale, exists ? lse : minus_infinity()};
  }

  // Once the line that holds `vector` has been read, keeps L2 from writing it back.
  DEVICE void discard(u32 softmax, u32 vector) const {
    if (VECTORS_PER_HEAD % LINE_VECTORS == 0)
      discard_line(group_of(softmax, vector) + in_group(vector & -LINE_VECTORS));
  }
};

struct alignas(16) Sum {
  float values[DIMS] = {};
  float peak = NO_PEAK, total = 0;

  template <int COUNT>
  DEVICE static Sum of(const Part (&parts)[COUNT]) {
    Sum sum;
    float logs[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      logs[i] = in_log2(parts[i].lse);
      sum.peak = fmaxf(sum.peak, logs[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float weight = fast_exp2(logs[i] - sum.peak), scaled = weight * parts[i].scale;
      sum.total += weight;
#pragma unroll
      for (int dim = 0; dim < DIMS; dim++) {
        const float more = fmaf(scaled, parts[i].value(dim), sum.values[dim]);
        sum.values[dim] = logs[i] == minus_infinity() ? sum.values[dim] : more;
      }
    }
    return sum;
  }

  template <int COUNT>
  DEVICE static Sum of(const Sum (&terms)[COUNT]) {
    Sum sum;
#pragma unroll
    for (const Sum& term : terms) sum.peak = fmaxf(sum.peak, term.peak);
#pragma unroll
    for (const Sum& term : terms) {
      const float weight = fast_exp2(term.peak - sum.peak);
      sum.total = fmaf(weight, term.total, sum.total);
#pragma unroll
      for (int dim = 0; dim < DIMS; dim++) sum.values[dim] = fmaf(weight, term.values[dim], sum.values[dim]);
    }
    return sum;
  }

  DEVICE void add_in_order(const Part& part) {
    const NextPart next(peak, total, part.lse);
#pragma unroll
    for (int dim = 0; dim < DIMS; dim++) values[dim] = next.add(values[dim], part.value(dim));
  }

  DEVICE Sum plus(const Sum& other) const {
    const Sum terms[] = {*this, other};
    return of(terms);
  }

  DEVICE void store(const Result& result, u32 row, u32 head, u32 vector) const {
    const float factor = result.factor(head, peak, total);
#pragma unroll
    for (int at = 0; at < DIMS; at += 4)
      result.store(row, head, DIMS * vector + at, {values[at], values[at + 1], values[at + 2], values[at + 3]}, factor);
    if (vector == 0) result.store_lse(row, head, peak, total);
  }
};
