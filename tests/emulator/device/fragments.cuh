// The host's version of keysift/device/fragments.cuh.
#pragma once
#include "device/async.cuh"

namespace emu {
inline u8* const* matrix_rows(const void* row) {
  if (shared_address(row) % 16) fail("a matrix's row is not aligned to 16 bytes");
  return exchange(static_cast<u8*>(const_cast<void*>(row)));
}
}  // namespace emu

template <bool TRANSPOSE = false>
DEVICE void load_matrices(u32* words, const void* row, int offset = 0) {
  u8* const* rows = emu::matrix_rows(static_cast<const u8*>(row) + offset);
  const int major = emu::lane() / 4, minor = emu::lane() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int r, int c) -> u32 { return reinterpret_cast<u16*>(rows[8 * i + r])[c]; };
    words[i] = TRANSPOSE ? at(minor, major) | at(minor + 1, major) << 16 : at(major, minor) | at(major, minor + 1) << 16;
  }
  __syncwarp();
}

template <bool TRANSPOSE = false>
DEVICE void store_matrices(void* row, const u32* words) {
  u8* const* rows = emu::matrix_rows(row);
  for (int i = 0; i < 8; ++i) {
    const int major = emu::lane() / 4, minor = emu::lane() % 4 * 2 + i % 2;
    u16* to = reinterpret_cast<u16*>(rows[i / 2 * 8 + (TRANSPOSE ? minor : major)]);
    to[TRANSPOSE ? major : minor] = words[i / 2] >> i % 2 * 16;
  }
  __syncwarp();
}
