// The job of block_maxima.cu and decode_maxima.cu: `Maxima` of job.py, without its rows. tuned.py packs it.
#pragma once
#include "device/rows.cuh"

constexpr int BLOCK = 128;

struct Maxima {
  Strided keys, scales;
  const u8* q;
  i64 row_bytes, head_bytes, group;
  i64 first_blocks, last_blocks;
  float* out;
  i64 width;
  int* ranges;
};

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
