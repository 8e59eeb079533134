// Page lookup for CUDA kernels. paging.py packs these structs.
#pragma once
#include "device/basics.cuh"

// What one row sees. All three are 0 if that is nothing.
struct Range {
  int start, end, sequence;
};

// A token's place in a store: `slot` of `page`, or token `page` of a packed store. `page` is -1 if it is not there.
struct Place {
  i64 page;
  int slot;

  DEVICE bool present() const { return page >= 0; }
};

struct Rows {
  Ints ends, starts, sequences, page_table, offsets;
  i64 count, limit, sequence_count, one_per_sequence, table_stride;
  i64 page_size, page_magic, page_shift;
  i64 store_size;  // pages, or the tokens of a packed store

  DEVICE Range range(i64 row) const {
    i64 end = ends[row], start = starts ? starts[row] : 0;
    i64 sequence = sequences ? sequences[row] : one_per_sequence ? row : 0;
    end = end < limit ? end : limit;
    start = start > 0 ? start : 0;
    if (start >= end || sequence < 0 || sequence >= sequence_count) return {0, 0, 0};
    return {int(start), int(end), int(sequence)};
  }

  // position / page_size, exactly, for any position below 2^31.
  DEVICE int page_column(int position) const { return int(u64(u32(position)) * u32(page_magic) >> page_shift); }

  // Where the table or the offsets put an entry of BLOCK tokens, which may be outside the store. An entry lies with
  // its last token, and some row of the sequence must see a token of it.
  template <int BLOCK = 1>
  DEVICE Place address(int sequence, int entry) const {
    if (!page_size) {
      const i64 offset = offsets ? offsets[sequence] : 0;
      return {(offset < 0 ? offset - (BLOCK - 1) : offset) / BLOCK + entry, 0};
    }
    const int position = entry * BLOCK + (BLOCK - 1), column = page_column(position);
    if (BLOCK > 1 && position >= limit) return {-1, 0};
    return {page_table[sequence * table_stride + column], int(u32(position - column * int(page_size)) / BLOCK)};
  }

  template <int BLOCK = 1>
  DEVICE Place locate(int sequence, int entry) const {
    const Place place = address<BLOCK>(sequence, entry);
    return {u64(place.page) < u64(store_size) ? place.page : -1, place.slot};
  }
};

// A store's data or its scales. Strides are in bytes.
struct Strided {
  const u8* base;
  i64 page_stride, slot_stride, head_stride;

  DEVICE const u8* at(Place place, int head) const {
    return base + place.page * page_stride + place.slot * slot_stride + head * head_stride;
  }
};
