// A place in a ring of stages, for loops in which dividing a count would cost too many instructions.
#pragma once
#include "device/basics.cuh"

template <u32 COUNT>
struct RingStep {
  u32 stage = 0, parity = 0;  // the latter is of the stage's barriers

  static DEVICE RingStep at(u32 number) { return {number % COUNT, number / COUNT % 2}; }
  DEVICE RingStep next() const { return stage + 1 == COUNT ? RingStep{0, parity ^ 1} : RingStep{stage + 1, parity}; }
};
