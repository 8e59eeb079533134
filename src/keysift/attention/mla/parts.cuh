// What a block of mla_wide.cu does with the parts of sections.cuh.
#pragma once
#include "attention/mla/patches.cuh"
#include "attention/mla/sections.cuh"

// Those of a block's span, which begins with one.
struct Parts {
  u32 tiles, first, count;  // in each; the number of the span's first; those of the whole run

  DEVICE explicit Parts(const Span& span) {
    const u32 length = span.range.end - span.range.start;
    tiles = part_tiles(length);
    first = u32(span.first - span.range.start) / TILE / tiles, count = ceil_div(length, tiles * TILE);
  }

  // Whether the span is all of a run that has at most one part. Its result is then written directly.
  DEVICE static bool is_whole(const Span& span) {
    const u32 length = span.range.end - span.range.start;
    return span.count == length && length <= PART_TILES * TILE;
  }

  DEVICE u32 number(u32 tile) const { return first + tile / tiles; }

  DEVICE static Record* records(const Sections& sections, const Destination& to) {
    return sections.records_of(to.row * u32(to.result.heads) + to.head);
  }

  // By the scorer, before it hands over the part's last `tile`.
  DEVICE void record(const Sections& sections, const Destination& to, u32 rows, u32 tile, float peak, float total) const {
    const u32 part = number(tile), within = part % SECTION_PARTS, each = sections.each;
    const bool has_section = part - within >= first;
    const u32 single = (blockIdx.y * (SECTION_PARTS - 1) + within - 1) * RUN_ROWS + to.row % RUN_ROWS;
    const u32 slot = has_section ? to.row * each + part / SECTION_PARTS : rows * each + single;
    if (to.exists && threadIdx.x % 4 == 0)
      records(sections, to)[part] = {peak, total, slot * u32(to.result.heads) + to.head, has_section && within, u16(count)};
  }
};

// A summing thread's query R, whose `peak` is that of its section.
template <int R>
DEVICE void put_away(const Sections& sections, const Record& record, const Sums& sums, int half, float& peak) {
  float4* const slot = sections.slot(record.slot) + half * HALF_DIM / 4 + threadIdx.x % 4;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 2 * R; i < HALF_DIM / 2; i += 8) visit(slot[i / 8 * 4], float4{sums[i], sums[i + 1], sums[i + 4], sums[i + 5]});
  };
  if (!record.is_folded) {
    peak = record.peak;
    each([](float4& to, float4 own) { __stcg(&to, own); });
  } else if (record.total != 0) {
    const Fold fold(peak, record.peak);
#pragma unroll 1
    for (int i = 0; fold.decay != 1 && i < HALF_DIM / 4; i += 4) __stcg(slot + i, Fold::times(__ldcg(slot + i), fold.decay));
    each([&](float4& to, float4 own) { add_in_memory(to, Fold::times(own, fold.weight)); });
  }
}
