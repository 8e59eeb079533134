// Finds accesses of two warps to their block's shared memory that no chain of barriers orders, whichever came first.
// Kernels that are built with -fsanitize=thread report to it. In any other, these calls are nothing.
#pragma once

namespace emu::races {

// A barrier is named by its address. Arrivals count once its phase has ended.
void arrive(const void* barrier);
void end_phase(const void* barrier);
void pass(const void* barrier);

void access(const void* at, unsigned long bytes, bool writes);
void begin_cluster();

// While one lives, the emulator's own accesses are not reported. Its thread must not wait.
struct Unwatched {
#ifdef __SANITIZE_THREAD__
  Unwatched() { count(1); }
  ~Unwatched() { count(-1); }
#endif
  static void count(int more);
};

}  // namespace emu::races
