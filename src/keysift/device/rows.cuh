// Page lookup for CUDA kernels. struct_args.py packs these structs, and gives their form as macros.
#pragma once
#include "device/integers.cuh"

// What one row sees. All three are 0 if that is nothing.
struct Range {
  int start, end, sequence;

  template <class Integer>
  DEVICE bool holds(Integer position) const {
    return position >= start && position < end;
  }
};

// A token's place in a store: `slot` of `page`, or token `page` of a packed store. `page` is -1 if it is not there.
struct alignas(8) Place {
  int page, slot;

  DEVICE bool present() const { return page >= 0; }
};

constexpr u32 PAGE_DIVISOR = PAGE_SIZE ? PAGE_SIZE : 1;

// The parameters are the macros of `Rows`. Only a kernel that reads two caches needs others.
template <int ENDS, int STARTS, int SEQUENCES, int LOCATOR, u32 PAGE, bool UNSETTLED = false>
struct RowsOf {
  static constexpr u32 SIZE = PAGE, DIVISOR = PAGE ? PAGE : 1;

  Integers<ENDS, UNSETTLED> ends;
  Integers<STARTS, UNSETTLED> starts;
  Integers<SEQUENCES, UNSETTLED> sequences;
  Integers<LOCATOR, UNSETTLED> locator;  // the page table or, if PAGE is 0, the offsets
  i64 count, limit, sequence_count, table_stride;
  i64 store_size;  // pages, or the tokens of a packed store

  // For prefetches, before the wait for the kernel ahead.
  DEVICE RowsOf<ENDS, STARTS, SEQUENCES, LOCATOR, PAGE, true> unsettled() const {
    return {{ends.data}, {starts.data}, {sequences.data}, {locator.data}, count, limit, sequence_count, table_stride,
            store_size};
  }

  DEVICE Range range(int row) const {
    const auto end = min(ends.load(row), decltype(ends.load(0))(limit));
    const auto start = max(starts.load(row), decltype(starts.load(0))(0));
    const auto sequence = sequences.load(row, LOCATOR ? row : 0);
    const bool live = start < end && sequence >= 0 && sequence < int(sequence_count);
    return {live ? int(start) : 0, live ? int(end) : 0, live ? int(sequence) : 0};
  }

  DEVICE auto table_row(int sequence) const { return locator.data + u64(u32(sequence)) * u32(table_stride); }

  // The entry of a packed store at which a sequence starts, if each entry stands for BLOCK tokens.
  template <int BLOCK = 1>
  DEVICE i64 first_entry(int sequence) const {
    const i64 offset = locator.load(sequence);
    return (offset < 0 ? offset - (BLOCK - 1) : offset) / BLOCK;
  }

  // An entry lies with its last token. It is `wanted` only if some row of the sequence sees a token of it.
  template <int BLOCK = 1>
  DEVICE Place locate(int sequence, int entry, bool wanted) const {
    if constexpr (PAGE == 0) {
      const i64 token = first_entry<BLOCK>(sequence) + entry;
      return {wanted && u64(token) < u64(store_size) ? int(token) : -1, 0};
    } else {
      const u32 position = u32(entry) * BLOCK + (BLOCK - 1);
      wanted = wanted && (BLOCK == 1 || position < u32(limit));
      const auto page = locator.read(table_row(sequence) + (wanted ? position / DIVISOR : 0));
      return {wanted && page >= 0 && page < int(store_size) ? int(page) : -1, int(position % DIVISOR / BLOCK)};
    }
  }
};
using Rows = RowsOf<ENDS_BYTES, STARTS_BYTES, SEQUENCES_BYTES, LOCATOR_BYTES, PAGE_SIZE>;

// A store's data or its scales. Strides are in bytes.
struct Strided {
  const u8* base;
  i64 page_stride, slot_stride, head_stride;

  // A place that is not there gives an address in the first page.
  template <u32 PAGE = PAGE_SIZE>
  DEVICE const u8* at(Place place, int head) const {
    const u8* page = base + head * head_stride + u64(u32(max(place.page, 0))) * u32(page_stride);
    return PAGE > 1 ? page + u64(u32(place.slot)) * u32(slot_stride) : page;
  }
};
