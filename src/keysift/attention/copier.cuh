// Copies keys and values to shared memory. With the macro READ_ONCE, one block reads a sequence's for all its queries.
// L2 is then told to drop them first, and so keeps the results, unless dense sequences turn out to share their pages.
#pragma once
#include "attention/positions.cuh"
#include "device/cache_hints.cuh"
#include "device/lanes.cuh"

struct Copier {
  u64 policy = !READ_ONCE ? 0 : SPARSE ? evict_first() : evict_normal();

  // For the tokens from `position` on. A whole warp compares its page with those of the 31 sequences around. That waits
  // for memory, so it should follow the first copies.
  DEVICE void choose_policy(const Rows& rows, int sequence, u32 position) {
    if (!READ_ONCE || SPARSE || position >= u32(rows.limit)) return;
    const int other = min(max(sequence - 16, 0) + lane_id(), int(rows.sequence_count) - 1);
    const auto page_of = [&](int owner) { return rows.table_row(owner)[position / PAGE_DIVISOR]; };
    const bool is_shared = page_of(other) == page_of(sequence) && other != sequence;
    policy = __any_sync(ALL_LANES, is_shared) ? evict_normal() : evict_first();
  }

  // As copy_async, of 16 bytes.
  DEVICE void operator()(void* to, const void* from, bool present) const {
    if constexpr (READ_ONCE) copy_with(policy, to, from, present);
    else copy_async(to, from, present);
  }
};
