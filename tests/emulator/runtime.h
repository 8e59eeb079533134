// What the host versions of CUDA's built-ins and of the PTX wrappers are made from.
#pragma once
#include "races.h"

namespace emu {

struct Dim {
  unsigned x, y, z;
};

struct Launch {
  Dim grid, block;
  unsigned long shared_bytes;
  int cluster;
  bool finds_races;
  bool waited;  // for the kernel before it
};

struct Thread {
  Dim thread, block;
  int rank;               // of its block, in the cluster
  unsigned char* shared;  // its block's
};

extern Launch launch;
extern Thread* self;

// Ends the launch; Python raises EmulationError with this message.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Runs other threads until `ready()`. If none can run, the launch fails, naming each warp's `what`.
void wait_until(bool (*ready)(void*), void* closure, const char* what);
template <class Ready>
void wait_until(Ready ready, const char* what) {
  wait_until([](void* closure) -> bool { return (*static_cast<Ready*>(closure))(); }, &ready, what);
}

// Lets every other warp run first. A polling loop needs one.
void pause();

// Waits for the lanes in `mask`, and returns their values by lane. Those last until this lane's next exchange.
constexpr unsigned long MAX_EXCHANGE_BYTES = 256;
const void* exchange(const void* value, unsigned long bytes, unsigned mask);
template <class T>
const T* exchange(const T& value, unsigned mask = ~0u) {
  static_assert(sizeof(T) <= MAX_EXCHANGE_BYTES);
  return static_cast<const T*>(exchange(&value, sizeof(T), mask));
}

// Returns how many threads voted true, if it waits. With `threads` 0, it is for all that have not ended.
int block_barrier(int id, int threads, bool wait, bool vote);
void cluster_arrive();
void cluster_wait();
unsigned char* shared_of(int rank);

// Zeroed memory that belongs to this thread, or to its block, for an emulated instruction's hidden state.
void* state(const void* tag, unsigned long bytes, bool per_block);
template <class T>
T& thread_state() {
  static char tag;
  return *static_cast<T*>(state(&tag, sizeof(T), false));
}
template <class T>
T& block_state() {
  static char tag;
  return *static_cast<T*>(state(&tag, sizeof(T), true));
}

inline int lane() { return self->thread.x % 32; }

template <class To, class From>
To bits_as(From x) {
  return __builtin_bit_cast(To, x);
}

inline float from_half(unsigned short bits) { return float(bits_as<_Float16>(bits)); }
inline unsigned short to_half(float x) { return bits_as<unsigned short>(_Float16(x)); }
inline float from_bfloat(unsigned short bits) { return bits_as<float>(unsigned(bits) << 16); }
inline unsigned short to_bfloat(float x) {
  const unsigned bits = bits_as<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_e4m3(unsigned char code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  const float size = exponent ? float((8 + fraction) << exponent) / 1024 : fraction / 512.0f;
  return (code & 127) == 127 ? __builtin_nanf("") : code & 128 ? -size : size;
}

}  // namespace emu
