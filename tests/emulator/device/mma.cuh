// The host's version of keysift/device/mma.cuh.
#pragma once
#include "device/tiles.cuh"

template <Operand TYPE>
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  constexpr int IN_WORD = TYPE == Operand::e4m3 ? 4 : 2;
  struct Held {
    float a[4][IN_WORD], b[2][IN_WORD];
  } mine;
  const auto widen = [](u32 word, int at) {
    if (TYPE == Operand::e4m3) return emu::from_e4m3(word >> 8 * at);
    return TYPE == Operand::f16 ? emu::from_half(word >> 16 * at) : emu::from_bfloat(word >> 16 * at);
  };
  for (int at = 0; at < IN_WORD; at++) {
    for (int i = 0; i < 4; i++) mine.a[i][at] = widen(a[i], at);
    mine.b[0][at] = widen(b0, at), mine.b[1][at] = widen(b1, at);
  }
  const Held* lanes = emu::exchange(mine);
  for (int i = 0; i < 4; i++) {
    const int row = emu::lane() / 4, column = emu::lane() % 4 * 2 + i % 2;
    float step = 0;  // rounded as the emulated wgmma rounds, since Hopper gives both the same bits
    for (int k = 0; k < 8 * IN_WORD; k++) {
      const int word = k / IN_WORD, at = k % IN_WORD;
      step += lanes[4 * row + word % 4].a[word / 4 * 2 + i / 2][at] * lanes[4 * column + word % 4].b[word / 4][at];
    }
    d[i] += step;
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
