// The host's version of keysift/device/wgmma.cuh. A product runs when its warp waits for it, and fails if its operands
// in shared memory have changed since it was issued.
#pragma once
#include "device/tiles.cuh"

namespace emu {

// An operand in shared memory, with the 128-byte swizzle or none, addressed as the PTX manual defines.
struct Matrix {
  Descriptor descriptor;
  bool transposed;

  const u8* piece(int outer, int inner) const {
    const u32 start = (descriptor.low & 0x3fff) << 4, leading = (descriptor.low >> 16 & 0x3fff) << 4;
    const u32 stride = (descriptor.high & 0x3fff) << 4;
    const u32 swizzle = descriptor.high >> 30, width = swizzle ? 8 : 1;  // of a row, in pieces
    const u32 at = start + outer / 8 * stride + (outer % 8 * width + inner % width) * 16 + inner / width * leading;
    if (swizzle > 1 || (transposed && !swizzle) || at >= launch.shared_bytes) fail("a descriptor is not supported");
    return self->shared + (swizzle ? at ^ (at >> 3 & 0x70) : at);
  }

  // Calls visit(bytes, row, k) on each 16 bytes of these rows. They run along the rows if transposed.
  template <class Visit>
  void pieces(int first, int rows, Visit visit) const {
    for (int i = 0; i < 2 * rows; ++i)
      if (transposed) visit(piece(i % 16, first / 8 + i / 16), i / 16 * 8, i % 16);
      else visit(piece(first + i / 2, i % 2), i / 2, i % 2);
  }
};

inline float element(Operand type, const void* at, int i) {
  if (type == Operand::e4m3) return from_e4m3(static_cast<const u8*>(at)[i]);
  const u16 bits = static_cast<const u16*>(at)[i];
  return type == Operand::f16 ? from_half(bits) : from_bfloat(bits);
}

// One warp's 16 rows of one instruction.
struct Product {
  Operand type;
  int columns;
  bool accumulate, a_in_registers;
  Matrix a, b;
  u64 hash_at_issue;
  float* sums[32];
  u32 words[32][4];

  static int first_row() { return self->thread.x / 32 % 4 * 16; }

  u64 hash() const {
    u64 value = 0;
    const auto mix = [&](const u8* at, int, int) { value = (value * 31 + *(const u64*)at) * 31 + *(const u64*)(at + 8); };
    b.pieces(0, columns, mix);
    if (!a_in_registers) a.pieces(first_row(), 16, mix);
    return value;
  }

  __attribute__((optimize("O3"), no_sanitize("alignment", "bounds", "thread"))) void run() const {
    if (hash() != hash_at_issue) fail("an operand changed while wgmma was reading it");
    races::Unwatched unwatched;  // the hash has read the same
    const int per_piece = type == Operand::e4m3 ? 16 : 8, per_word = per_piece / 4;
    static float left[32][256], right[32][256], row[256];
    const auto decode = [&](const Matrix& matrix, int first, int rows, auto& to) {
      matrix.pieces(first, rows, [&](const u8* at, int n, int k) {
        for (int i = 0; i < per_piece; ++i)
          (matrix.transposed ? to[k][n + i] : to[k * per_piece + i][n]) = element(type, at, i);
      });
    };
    decode(b, 0, columns, right);
    if (!a_in_registers) decode(a, first_row(), 16, left);
    for (int i = 0; a_in_registers && i < 128 * per_word; ++i) {
      const int lane = i % 32, word = i / 32 % 4, k = word / 2 * per_piece + lane % 4 * per_word + i / 128;
      left[k][lane / 4 + word % 2 * 8] = element(type, &words[lane][word], i / 128);
    }
    for (int m = 0; m < 16; ++m) {
      const auto sum = [&](int n) -> float& { return sums[m % 8 * 4 + n / 2 % 4][n / 8 * 4 + m / 8 * 2 + n % 2]; };
      for (int n = 0; n < columns; ++n) row[n] = 0;
      for (int k = 0; k < 2 * per_piece; ++k)
        for (int n = 0; n < columns; ++n) row[n] += left[k][m] * right[k][n];
      for (int n = 0; n < columns; ++n) sum(n) = accumulate ? sum(n) + row[n] : row[n];
    }
  }
};

struct Products {
  static constexpr int MOST = 64;
  Product ring[MOST];
  int finished;
  struct Lane {
    int issued, batches, batch_ends[MOST];
    bool fenced;
  } lanes[32];

  static Products& of_warp() {
    struct All {
      Products warps[20];
    };
    return block_state<All>().warps[self->thread.x / 32];
  }
};

inline void issue(Operand type, float* sums, int columns, const u32* words, Matrix a, Matrix b, bool accumulate) {
  Products& products = Products::of_warp();
  Products::Lane& mine = products.lanes[lane()];
  if (!mine.fenced || mine.issued - products.finished == products.MOST) fail("wgmma lacks a fence or a wait");
  if (type == Operand::e4m3 && (a.transposed || b.transposed)) fail("e4m3 cannot be transposed");
  Product& product = products.ring[mine.issued++ % products.MOST];
  product.sums[lane()] = sums;
  if (words) __builtin_memcpy(product.words[lane()], words, 16);
  if (lane()) return;
  product.type = type, product.columns = columns, product.accumulate = accumulate, product.a_in_registers = words;
  product.a = a, product.b = b, product.hash_at_issue = product.hash();
}

}  // namespace emu

DEVICE void wgmma_fence() {
  __syncwarp();
  emu::Products::of_warp().lanes[emu::lane()].fenced = true;
}

DEVICE void wgmma_commit() {
  emu::Products::Lane& mine = emu::Products::of_warp().lanes[emu::lane()];
  mine.batch_ends[mine.batches++ % emu::Products::MOST] = mine.issued;
}

template <int PENDING>
DEVICE void wgmma_wait() {
  emu::Products& products = emu::Products::of_warp();
  emu::Products::Lane& mine = products.lanes[emu::lane()];
  emu::pause();
  __syncwarp();
  if (emu::lane() == 0 && mine.batches > PENDING)
    while (products.finished < mine.batch_ends[(mine.batches - PENDING - 1) % products.MOST])
      products.ring[products.finished++ % products.MOST].run();
  mine.fenced &= PENDING > 0;
  __syncwarp();
}

template <class T, int COUNT>
DEVICE void pin(T (&)[COUNT]) {}

template <Operand TYPE, bool TRANSPOSE_B = false, bool TRANSPOSE_A = false, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], Descriptor a, Descriptor b, bool accumulate = true) {
  emu::issue(TYPE, d, 2 * COUNT, nullptr, {a, TRANSPOSE_A}, {b, TRANSPOSE_B}, accumulate);
}

template <Operand TYPE, bool TRANSPOSE_B = false, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], const u32* a, Descriptor b, bool accumulate = true) {
  emu::issue(TYPE, d, 2 * COUNT, a, {}, {b, TRANSPOSE_B}, accumulate);
}
