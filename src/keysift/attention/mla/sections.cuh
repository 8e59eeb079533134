// Dense rows that give the same bits however they are shared out. A row's own length cuts it into parts, each with its
// own softmax. Eight make a *section*. Those are added in order, and then the sections are. The block that has a
// section's first part *folds* its later ones into that in memory. merge_sections.cu adds the rest. See sections.py.
#pragma once
#include "attention/result.cuh"
#include "device/cache_hints.cuh"

constexpr u32 SECTION_PARTS = 8;

// Of one query and part.
struct alignas(16) Record {
  float peak, total;
  u32 slot;  // of its sums
  u16 is_folded;
  u16 parts;  // of its run, or 0 if the result has been written

  DEVICE static Record none() { return {NO_PEAK, 0, 0, true}; }
};

// How a part or a section joins the earlier ones, whose peak this updates. That seldom moves, so `decay` is mostly 1.
// An empty one must be left out: a run's other rows may have more of them.
struct Fold {
  static constexpr float SLACK = 16;

  float decay, weight;

  DEVICE Fold(float& peak, float own) {
    const float before = peak;
    peak = own > __fadd_rn(before, SLACK) ? own : before;
    decay = fast_exp2(__fadd_rn(before, -peak)), weight = fast_exp2(__fadd_rn(own, -peak));
  }

  DEVICE static float4 times(float4 x, float factor) {
    return {__fmul_rn(x.x, factor), __fmul_rn(x.y, factor), __fmul_rn(x.z, factor), __fmul_rn(x.w, factor)};
  }

  // It rounds as `add_in_memory` does.
  DEVICE float add(float earlier, float own) const {
    return add_flushing(__fmul_rn(earlier, decay), __fmul_rn(own, weight));
  }
  DEVICE float4 add(float4 earlier, float4 own) const {
    return {add(earlier.x, own.x), add(earlier.y, own.y), add(earlier.z, own.z), add(earlier.w, own.w)};
  }
};

// Of 16 dimensions, vector `c` of a slot has 2c, 2c + 1, 2c + 8 and 2c + 9, as a thread of wgmma does.
struct Sections {
  static constexpr u32 SLOT_VECTORS = 128;

  Record* records;  // [rows, heads, each x SECTION_PARTS]
  float4* slots;    // [rows, each, heads], and then [shares, SECTION_PARTS - 1, RUN_ROWS, heads] for single parts
  i64 each;         // the most sections of a row

  DEVICE Record* records_of(u32 softmax) const { return records + softmax * u32(each) * SECTION_PARTS; }
  DEVICE float4* slot(u32 number) const { return slots + number * SLOT_VECTORS; }
};
