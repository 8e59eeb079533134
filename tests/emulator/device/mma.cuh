// The host's version of keysift/device/mma.cuh.
#pragma once
#include "device/tiles.cuh"

template <Operand TYPE>
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Held {
    float a[4][2], b[2][2];
  } mine;
  const auto widen = [](u16 bits) { return TYPE == Operand::f16 ? emu::from_half(bits) : emu::from_bfloat(bits); };
  for (int half = 0; half < 2; half++) {
    for (int i = 0; i < 4; i++) mine.a[i][half] = widen(a[i] >> 16 * half);
    mine.b[0][half] = widen(b0 >> 16 * half), mine.b[1][half] = widen(b1 >> 16 * half);
  }
  const Held* lanes = emu::exchange(mine);
  for (int i = 0; i < 4; i++) {
    const int row = emu::lane() / 4, column = emu::lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++)
      d[i] += lanes[4 * row + k % 8 / 2].a[k / 8 * 2 + i / 2][k % 2] * lanes[4 * column + k % 8 / 2].b[k / 8][k % 2];
  }
}

DEVICE void mma_bytes(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Held {
    u32 a[4], b[2];
  };
  const Held* lanes = emu::exchange(Held{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  for (int i = 0; i < 4; i++) {
    const int row = emu::lane() / 4, column = emu::lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 32; k++)
      d[i] += u8(lanes[4 * row + k % 16 / 4].a[k / 16 * 2 + i / 2] >> k % 4 * 8) *
              (signed char)(lanes[4 * column + k % 16 / 4].b[k / 16] >> k % 4 * 8);
  }
}

DEVICE u32 even_int8_to_f16(u32 codes) {
  return emu::to_half((signed char)codes) | u32(emu::to_half((signed char)(codes >> 16))) << 16;
}

DEVICE float max_keeping_nan(float a, float b) { return a != a ? a : b != b ? b : fmaxf(a, b); }
