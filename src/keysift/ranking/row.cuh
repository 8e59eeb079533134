// A row of scores: where its candidates lie, how they are read, and how its result is written.
#pragma once
#include "device/cache_hints.cuh"
#include "device/numbers.cuh"
#include "ranking/tile.cuh"

// A tensor of int32 or int64, which may be missing. Its width is no macro, as a call has up to six of them.
struct Ints {
  const void* data;
  i64 wide;

  DEVICE explicit operator bool() const { return data != nullptr; }
  DEVICE i64 operator[](i64 at) const {
    return wide ? static_cast<const i64*>(data)[at] : static_cast<const int*>(data)[at];
  }
};

// tuned.py packs this. Strides are in elements.
struct Job {
  const u8* scores;
  i64 score_stride, score_bytes, width;
  int* indices;
  i64 index_stride, k;
  float* values;
  i64 value_stride;
  Ints lengths, starts, offsets, sequences, table;
  i64 table_stride, table_rows, table_columns, page_size;  // all 0 with no table
  Ints out_rows;
  i64 index_rows;
  i64 absent;  // the NaN that marks a column as no candidate, or 0
};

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

// Starts reading `ints[at]` with no branch, so that several such reads wait for memory together.
struct PendingInt {
  int low, high;
  bool wide;

  PendingInt() = default;
  DEVICE PendingInt(Ints ints, i64 at) : PendingInt(ints, at, bool(ints), 0) {}
  DEVICE PendingInt(Ints ints, i64 at, bool present, int otherwise) : low(otherwise), high(otherwise), wide(ints.wide) {
    const int* words = static_cast<const int*>(ints.data) + (at << ints.wide);
    if (present) low = words[0];
    if (present && wide) high = words[1];
  }
  DEVICE i64 value() const { return wide ? i64(u64(high) << 32 | u32(low)) : low; }
};

constexpr int LARGEST_INT = 0x7fffffff, OVERFLOWED = -LARGEST_INT - 1;

// Slots count from `base`, which is the first candidate rounded down to a whole vector.
struct Row {
  const Job& job;
  i64 row, sequence;
  const Score* base;
  int begin, end;            // the candidates' slots
  int safe_begin, safe_end;  // vectors that start in here hold a candidate and lie wholly inside the tensor
  int offset;

  DEVICE Row(const Job& job, i64 row) : job(job), row(row) {
    const PendingInt start(job.starts, row), length(job.lengths, row);
    const PendingInt added(job.offsets, row), listed(job.sequences, row);
    const i64 low = clamp<i64>(start.value(), 0, job.width);
    const i64 high = job.lengths ? clamp<i64>(start.value() + length.value(), low, job.width) : job.width;
    const Score* first = reinterpret_cast<const Score*>(job.scores) + row * job.score_stride + low;
    begin = high > low ? u64(first) / sizeof(Score) % 4 : 0;
    end = begin + int(high - low);
    base = first - begin;
    safe_begin = u64(base) < u64(job.scores) ? 4 : 0;
    safe_end = u64(base + (end + 3 & ~3)) > u64(job.scores + job.score_bytes) ? end & ~3 : end;
    offset = added.value() == added.low ? added.low : OVERFLOWED;
    sequence = job.sequences ? listed.value() : row;
  }

  // The float32 bits of the scores from slot `at`, a multiple of 4. Items that are no candidates hold anything.
  template <int COUNT>
  DEVICE void load(Tile<COUNT>& tile, int at, int stop) const {
    const int first = at + tile.slot(0), left = min(stop, safe_end) - first;
#pragma unroll
    for (int i = 0; i < tile.VECTORS; ++i) {
      Vector x = {};
      if (128 * i < left && (i || first >= safe_begin))
        x = __ldcs(reinterpret_cast<const Vector*>(base + first) + 32 * i);
      tile.set_vector(i, widen(x));
    }
    if (safe_begin == 0 && safe_end == end) return;
    if (first < safe_begin) tile.set_vector(0, load_part(0));
    const uint4 tail = load_part(safe_end);
#pragma unroll
    for (int i = 0; i < tile.VECTORS; ++i)
      if (128 * i == safe_end - first) tile.set_vector(i, tail);
  }

  // For a vector that sticks out of the tensor.
  DEVICE uint4 load_part(int at) const {
    const auto bits = [&](int slot) { return slot >= begin && slot < end ? __float_as_uint(widen(base[slot])) : 0; };
    return {bits(at), bits(at + 1), bits(at + 2), bits(at + 3)};
  }

  // Which items of a tile at slot `at` are candidates below slot `stop`.
  template <int COUNT>
  DEVICE u32 candidates(int at, int stop) const {
    return Tile<COUNT>::before(stop - at) & ~Tile<COUNT>::before(begin - at);
  }

  // Keeps L2 from writing back the lines that hold candidates. This is one of several `blocks` that share them.
  DEVICE void discard(int block, int blocks) const {
    const u64 first = (u64(base) & ~127ull) + (block * THREADS + threadIdx.x) * 128;
    for (u64 line = first; line < u64(base + end); line += blocks * THREADS * 128)
      discard_line(reinterpret_cast<const void*>(line));
  }

  // The last thing that a block does with a row that no other block still reads.
  DEVICE void release() const {
    if constexpr (DISCARD) {
      if (job.values) __syncthreads();  // writing them reads the row
      discard(0, 1);
    }
  }

  // Writes the result: the slots `slot_of(0)` to `slot_of(found - 1)`, and then padding.
  template <class SlotOf>
  DEVICE void write(int found, SlotOf slot_of) const {
    constexpr int BATCH = THREADS > 512 ? 2 : 4;  // a batch's lookups wait for memory together
    const int k = job.k;
    const u32 page_size = job.page_size;
    const int columns = u64(sequence) < u64(job.table_rows) ? job.table_columns : 0;
    const i64 target = job.out_rows ? job.out_rows[row] : row;
    if (job.out_rows && (end == 0 || u64(target) >= u64(job.index_rows))) return;
    // A number that would pass int32 is written as -1.
    const int largest = offset == OVERFLOWED ? -1 : LARGEST_INT - max(offset, 0);
    int* indices = job.indices + target * job.index_stride;
#pragma unroll 1
    for (int first = threadIdx.x; first < k; first += BATCH * THREADS) {
      int numbers[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int at = first + i * THREADS;
        numbers[i] = at < found ? int(u32(slot_of(at)) + (u32(offset) - begin)) : -1;
      }
      if (end > largest) {
#pragma unroll
        for (int& number : numbers) number = int(u32(number) - offset) > largest || largest < 0 ? -1 : number;
      }
      if (page_size) {
        PendingInt pages[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const u32 column = u32(numbers[i]) / page_size;
          const bool listed = numbers[i] >= 0 && column < columns;
          pages[i] = {job.table, sequence * job.table_stride + column, listed, -1};
          numbers[i] -= column * page_size;
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const u64 slot = u64(u32(pages[i].low)) * page_size + u32(numbers[i]);
          numbers[i] = (u64(pages[i].value()) | slot) >> 31 ? -1 : int(slot);
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * THREADS < k) indices[first + i * THREADS] = numbers[i];
    }
    if (!job.values) return;
    float* __restrict__ values = job.values + row * job.value_stride;
    for (int at = threadIdx.x; at < k; at += THREADS)
      values[at] = at < found ? widen(base[slot_of(at)]) : __uint_as_float(0xff800000);
  }
};
