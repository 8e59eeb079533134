// How the warps of mla_wide.cu go through the parts of sections.cuh. `to(r)` is where a thread's query `r` goes.
#pragma once
#include "attention/mla/patches.cuh"
#include "attention/mla/sections.cuh"

// A summing thread's query R, whose `peak` is that of its section.
template <int R>
DEVICE void put_query_away(const Sections& sections, const Record& record, const Sums& sums, int half, float& peak) {
  float4* const slot = sections.slot(record.slot) + half * HALF_DIM / 4 + threadIdx.x % 4;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 2 * R; i < HALF_DIM / 2; i += 8)
      visit(slot[i / 8 * 4], float4{sums[i], sums[i + 1], sums[i + 4], sums[i + 5]});
  };
  if (!record.is_folded) {
    peak = record.peak;
    each([](float4& to, float4 own) { __stcg(&to, own); });
  } else if (record.total != 0) {
    const Fold fold(peak, record.peak);
#pragma unroll 1
    for (int i = 0; fold.decay != 1 && i < HALF_DIM / 4; i += 4)
      __stcg(slot + i, Fold::times(__ldcg(slot + i), fold.decay));
    each([&](float4& to, float4 own) { add_in_memory(to, Fold::times(own, fold.weight)); });
  }
}

// Those of a span, which begins with one. It is in shared memory, as registers have no room for what follows from it.
struct Parts {
  const Span& span;
  const int tiles;
  int stop = 0;         // the tile after the current part
  float peaks[2] = {};  // of a summing thread's queries, in the current section

  DEVICE Parts(const Span& span, int tiles) : span(span), tiles(tiles) {
    if (!is_whole()) pass();
  }

  DEVICE u32 length() const { return span.range.end - span.range.start; }
  DEVICE u32 each() const { return part_tiles(length()); }
  DEVICE u32 first() const { return u32(span.first - span.range.start) / TILE / each(); }
  DEVICE u32 current() const { return first() + (stop - 1) / each(); }

  // Whether the span is all of a run that has at most one part. Its result is then written directly.
  DEVICE bool is_whole() const {
    return !SECTIONED || __all_sync(ALL_LANES, span.count == length() && length() <= PART_TILES * TILE);
  }
  DEVICE bool ends_with(int tile) const { return SECTIONED && tile + 1 == stop; }
  DEVICE void pass() { stop = __shfl_sync(ALL_LANES, min(stop + int(each()), tiles), 0); }

  DEVICE static Record* records(const Sections& sections, const Destination& to) {
    return sections.records_of(to.row * u32(to.result.heads) + to.head);
  }

  DEVICE static void record_none(const Sections& sections, const Destination& to) {
    if (to.exists && threadIdx.x % 4 == 0) records(sections, to)->parts = 0;
  }

  // The scorer ends a part, before it hands its last tile over.
  template <class To>
  DEVICE void record(const Sections& sections, u32 rows, Softmax& softmax, To to) {
    const u32 part = current(), within = part % SECTION_PARTS, per_row = sections.each;
    const u16 count = ceil_div(length(), each() * TILE);
    const bool has_section = part - within >= first();
    softmax.gather();
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const Destination own = to(r);
      const u32 single = (blockIdx.y * (SECTION_PARTS - 1) + within - 1) * RUN_ROWS + own.row % RUN_ROWS;
      const u32 place = has_section ? own.row * per_row + part / SECTION_PARTS : rows * per_row + single;
      const u32 slot = place * u32(own.result.heads) + own.head;
      if (own.exists && threadIdx.x % 4 == 0)
        records(sections, own)[part] = {softmax.peak[r], softmax.total[r], slot, has_section && within, count};
    }
    softmax = {}, pass();
  }

  // A summing warp ends it.
  template <class To>
  DEVICE void put_away(const Sections& sections, Sums& sums, int half, To to) {
    const u32 part = current();
    const auto record_of = [&](Destination own) { return own.exists ? records(sections, own)[part] : Record::none(); };
    const Record low = record_of(to(0)), high = record_of(to(1));
    Sums ordered;
    put_in_order(ordered, sums, half);
    put_query_away<0>(sections, low, ordered, half, peaks[0]);
    put_query_away<1>(sections, high, ordered, half, peaks[1]);
    __syncwarp();
#pragma unroll
    for (float& sum : sums) sum = 0;
    pass();
  }
};
