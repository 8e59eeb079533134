// A weight of 0 does not cancel a NaN. So rows that read values together zero those that are not finite.
#pragma once
#include "device/tiles.cuh"

// Whether eight 16-bit values were all finite. If not, they are now zeros.
template <Operand TYPE>
DEVICE bool keep_if_finite(uint4& piece) {
  constexpr u32 EXPONENTS = TYPE == Operand::f16 ? 0x7c007c00 : 0x7f807f80, SIGNS = 0x80008000;
  const auto carries = [](u32 pair) { return (pair & EXPONENTS) + (SIGNS - EXPONENTS); };
  const uint4 x = piece;
  if (!((carries(x.x) | carries(x.y) | carries(x.z) | carries(x.w)) & SIGNS)) return true;
  piece = {0, 0, 0, 0};
  return false;
}
