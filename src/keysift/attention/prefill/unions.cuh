// What unite.cu hands to prefill.cu in a sparse call: all that the rows of a stretch have chosen. sharing.py packs it.
#pragma once
#include "device/basics.cuh"

struct alignas(8) Chosen {
  int index;
  u32 rows;  // a bit for each row of the stretch that lists it
};

// A union lists what only the rows of the first attending warpgroup chose, then what both need, and then what only the
// second's chose. Entries from its two ends make the wings of its first tiles, each of which only one warpgroup reads.
struct alignas(8) Size {
  int entries;  // -1 where the rows share too little, or do not share a sequence
  int winged_tiles;
};

struct Unions {
  Chosen* chosen;  // [stretches, lists, capacity]
  Size* sizes;     // [stretches, lists]
  int* done;       // [stretches, KV heads]: whether prefill.cu takes it. decode.cu takes the others.
  i64 lists, capacity;
};
