// A row of scores: where its candidates lie, how they are read, and how its result is written.
//
// Up to 32 warps each run all of this, so on a short row an instruction costs about 10 cycles. That is why macros say
// which arguments a call has. ALIGNED means that every row's candidates start at a whole vector. With KNOWN_LENGTHS,
// only the scores come from the kernel ahead, and a row is empty unless its sequence is one of `table_rows`.
#pragma once
#include "device/cache_hints.cuh"
#include "device/integers.cuh"
#include "device/numbers.cuh"
#include "device/packing.cuh"
#include "ranking/marks.cuh"
#include "ranking/tile.cuh"

enum Format { FLOAT32, BFLOAT16, FLOAT16 };

#if SCORE_BYTES == 4
using Score = u32;
using Vector = uint4;
DEVICE uint4 widen(uint4 x) { return x; }
DEVICE float widen(u32 x) { return __uint_as_float(x); }
#else
using Score = u16;
using Vector = uint2;
DEVICE float2 widen_pair(u32 x) { return FORMAT == BFLOAT16 ? unpack_bf16(x) : unpack_f16(x); }
DEVICE float widen(u16 x) { return widen_pair(x).x; }
DEVICE uint4 widen(uint2 x) {
  const float2 a = widen_pair(x.x), b = widen_pair(x.y);
  return {__float_as_uint(a.x), __float_as_uint(a.y), __float_as_uint(b.x), __float_as_uint(b.y)};
}
#endif

// tuned.py packs this. Strides are in elements.
struct Job {
  const Score* scores;
  i64 score_stride, width;
  int* indices;
  i64 index_stride, k;
  float* values;
  i64 value_stride;
  Integers<LENGTHS_BYTES> lengths;
  Integers<STARTS_BYTES> starts;
  Integers<OFFSETS_BYTES> offsets;
  Integers<SEQUENCES_BYTES> sequences;
  Integers<TABLE_BYTES> table;
  i64 table_stride, table_rows, table_columns, page_size;
  Integers<OUT_ROWS_BYTES> out_rows;
  i64 index_rows;
  Integers<WANTED_BYTES> wanted;  // a row that has 0 here is left as it is
  Packing packing;

  DEVICE const Score* row(u32 number) const {
    return scores + (PACKED ? packing.origin(number) : number * score_stride);
  }

  // With ASKS_EARLY, the last warps ask L2 for a row's first scores, while the others read its length. In a wide matrix
  // loads gain little more, and hold up the rows that need none.
  DEVICE void prefetch(u32 number) const {
    const int at = (THREADS - 1 - threadIdx.x) * (128 / sizeof(Score));
    if (ASKS_EARLY && at < min(4096, int(width))) prefetch_line(row(number) + at);
  }
};

enum NamedBarrier { WRITERS = 1, POSTERS, UPPER_HALF };

// More threads than these spend longer on issuing a short row's instructions than they save.
constexpr int SHORT_BLOCK = THREADS < 512 ? THREADS : 512;

constexpr bool IS_PADDED = DISCARD || KNOWN_LENGTHS;  // rows then end at whole vectors
constexpr bool IS_PLAIN = WRITES_VECTORS && !TABLE_BYTES && !VALUES && !OUT_ROWS_BYTES;  // of the result
constexpr int LARGEST_INT = 0x7fffffff;

// Where a row's candidates lie. Slots count from `base`, which is the first of them rounded down to a whole vector.
struct Extent {
  const Score* base;
  int begin, end;            // the candidates' slots
  int safe_begin, safe_end;  // vectors that start in here hold a candidate and lie wholly inside the row

  DEVICE Extent(const Job& job, u32 row) {
    using Column = Integers<STARTS_BYTES ? 8 : LENGTHS_BYTES>::Type;
    const Column start = job.starts.load(row), given = job.lengths.load(row), width = job.width;
    const Column length = KNOWN_LENGTHS && u64(job.sequences.load(row)) >= u64(job.table_rows) ? 0 : given;
    const int low = STARTS_BYTES ? clamp<Column>(start, 0, width) : 0;
    const int high = LENGTHS_BYTES ? max(min(start + length, width), Column(low)) : width;
    const Score* first = job.row(row) + low;
    begin = !ALIGNED && high > low ? u64(first) / sizeof(Score) % 4 : 0;
    end = begin + high - low;
    base = first - begin;
    safe_begin = begin > low ? 4 : 0;
    // The minimum changes nothing, but spares the sifting loop a register.
    safe_end = IS_PADDED ? end : min((-end & 3) > int(width) - high ? end & ~3 : end, end);
  }

  DEVICE bool is_written(const Job& job) const { return LEAVES_SHORT && end && end - begin <= int(job.k); }

  // Whether all candidates win, so that no score need be read.
  DEVICE bool keeps_all(const Job& job) const {
    return end - begin <= int(job.k) && (!SKIPS_ABSENT || LEAVES_SHORT || !end);
  }
};

// Without KNOWN_LENGTHS, a block has waited before it read its length.
DEVICE void wait_for_scores() {
  if (KNOWN_LENGTHS) wait_for_earlier_kernel();
}

DEVICE int wanted_end(const Job& job, u32 row) { return job.wanted.load(row, 1) ? Extent(job, row).end : 0; }

// What a whole warp reads of a row ahead of its extent.
struct Header {
  decltype(Job::sequences)::Type sequence;
  decltype(Job::offsets)::Type added;

  DEVICE Header(const Job& job, u32 row) : sequence(job.sequences.load(row, row)), added(job.offsets.load(row)) {
    __syncwarp();  // or ptxas starts these loads only once the extent has come
  }
};

struct Row : Header, Extent {
  const Job& job;
  u32 row;

  DEVICE Row(const Job& job, u32 row) : Header(job, row), Extent(job, row), job(job), row(row) {}

  // The float32 bits of the scores from slot `at`, a multiple of 4. Items that are no candidates hold anything. If it
  // WAITS for the scores, it does so with its addresses ready.
  template <bool WAITS = false, class Items>
  DEVICE void load(Items& tile, int at, int stop) const {
    const int first = at + tile.slot(0), left = min(min(stop, safe_end) - first, tile.warp_slots());
    const Vector* from = reinterpret_cast<const Vector*>(base + first);
    if constexpr (WAITS && KNOWN_LENGTHS) {
      asm volatile("" : "+l"(from));
      __syncwarp();
      wait_for_scores();
    }
#pragma unroll
    for (int i = 0; i < tile.VECTORS; ++i) {
      Vector x = {};
      if (128 * i < left && (i || ALIGNED || first >= safe_begin)) x = __ldcs(from + 32 * i);
      tile.set_vector(i, widen(x));
    }
    if (!ALIGNED && first < safe_begin) tile.set_vector(0, load_part(0));
    if (safe_end == end || u32(safe_end - first) >= tile.warp_slots()) return;
    const uint4 tail = load_part(safe_end);
#pragma unroll
    for (int i = 0; i < tile.VECTORS; ++i)
      if (128 * i == safe_end - first) tile.set_vector(i, tail);
  }

  // For a vector that sticks out of the row. Unrolled, it would be predicated, and every load would pay for it.
  DEVICE uint4 load_part(int at) const {
    uint4 x = {};
#pragma unroll 1
    for (int slot = at; slot < at + 4; ++slot)
      x = {x.y, x.z, x.w, slot >= begin && slot < end ? __float_as_uint(widen(base[slot])) : 0};
    return x;
  }

  // Which items of a tile at slot `at` are candidates below slot `stop`.
  template <class Items>
  DEVICE u32 candidates(const Items& tile, int at, int stop) const {
    const int end = stop - at;
    return tile.between(begin - at, end);
  }

  // With the offset, a later column's number would pass int32. It is written as -1.
  DEVICE int largest_column() const { return added == int(added) ? LARGEST_INT - max(int(added), 0) : -1; }

  // All `k` numbers of a result that IS_PLAIN.
  template <int BLOCK, class NumberAt>
  DEVICE void write_plainly(NumberAt number_at) const {
    int4* vectors = reinterpret_cast<int4*>(job.indices + row * job.index_stride);
#pragma unroll 1
    for (int i = threadIdx.x; 4 * i < int(job.k); i += BLOCK)
      vectors[i] = {number_at(4 * i), number_at(4 * i + 1), number_at(4 * i + 2), number_at(4 * i + 3)};
  }

  DEVICE void write_all() const {
    if (threadIdx.x >= SHORT_BLOCK) return;
    if constexpr (!IS_PLAIN) {
      write<SHORT_BLOCK>(end - begin, [&](int at) { return begin + at; });
    } else {
      const int last = min(end - begin - 1, largest_column());
      write_plainly<SHORT_BLOCK>([&](int at) { return at <= last ? int(added) + at : -1; });
    }
    if (!SKIPS_ABSENT) release<SHORT_BLOCK>(0, end);  // any other is empty
  }

  // Once no other block reads the row, keeps L2 from writing back the lines that start in the slots `first` to `stop`.
  template <int BLOCK = THREADS>
  DEVICE void release(int first, int stop) const {
    if constexpr (DISCARD) {
      if (VALUES) sync_named(WRITERS, BLOCK);  // writing them reads the row
      const u64 from = u64(base + first) + (first ? 127 : 0) & ~127ull;
#pragma unroll 1
      for (u64 line = from + threadIdx.x * 128; line < u64(base + stop); line += BLOCK * 128)
        discard_line(reinterpret_cast<const void*>(line));
    }
  }

  // Writes the result: the slots `slot_of(0)` to `slot_of(found - 1)`, and then padding.
  template <int BLOCK = THREADS, class SlotOf>
  DEVICE void write(int found, SlotOf slot_of) const {
    write<BLOCK>(0, found, job.k, slot_of);
  }

  // The same for slots that lie side by side in shared memory, from a multiple of 8 bytes.
  template <int BLOCK>
  DEVICE void write_slots(int found, const u16* slots) const {
    slots = static_cast<const u16*>(__builtin_assume_aligned(slots, 8));
    if (IS_PLAIN && found == int(job.k) && end <= largest_column())
      write_plainly<BLOCK>([&](int at) { return slots[at] + (int(added) - begin); });
    else write<BLOCK>(found, [&](int at) { return slots[at]; });
  }

  // The same for only its places `from` to `stop`.
  template <int BLOCK = THREADS, class SlotOf>
  DEVICE void write(int from, int found, int stop, SlotOf slot_of) const {
    constexpr int BATCH = BLOCK > 512 ? 2 : 4;  // a batch's lookups wait for memory together
    const u32 page_size = job.page_size;
    const int columns = u64(sequence) < u64(job.table_rows) ? job.table_columns : 0;
    const i64 target = OUT_ROWS_BYTES ? job.out_rows.load(row) : i64(row);
    if (OUT_ROWS_BYTES && (end == 0 || u64(target) >= u64(job.index_rows))) return;
    const int offset = added, largest = largest_column();
    int* indices = job.indices + target * job.index_stride;
#pragma unroll 1
    for (int first = from + threadIdx.x; first < stop; first += BATCH * BLOCK) {
      int numbers[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int at = first + i * BLOCK;
        numbers[i] = at < found ? int(u32(slot_of(at)) + (u32(offset) - begin)) : -1;
      }
      if (OFFSETS_BYTES && end > largest) {
#pragma unroll
        for (int& number : numbers) number = int(u32(number) - offset) > largest || largest < 0 ? -1 : number;
      }
      if constexpr (TABLE_BYTES > 0) {
        Integers<TABLE_BYTES>::Type pages[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const u32 column = u32(numbers[i]) / page_size;
          const bool listed = numbers[i] >= 0 && column < columns;
          pages[i] = listed ? job.table.load(sequence * job.table_stride + column) : -1;
          numbers[i] -= column * page_size;
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const u64 slot = u64(u32(pages[i])) * page_size + u32(numbers[i]);
          numbers[i] = (u64(pages[i]) | slot) >> 31 ? -1 : int(slot);
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * BLOCK < stop) indices[first + i * BLOCK] = numbers[i];
    }
    if (!VALUES) return;
    float* __restrict__ values = job.values + row * job.value_stride;
    for (int at = from + threadIdx.x; at < stop; at += BLOCK)
      values[at] = at < found ? widen(base[slot_of(at)]) : __uint_as_float(0xff800000);
  }
};
