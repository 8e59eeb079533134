// Copies 8-bit keys and values into 16 bits for prefill.cu, unless it has no stretch to take. With a table, the copy
// has `positions` tokens for each sequence, and otherwise those of the store. A thread widens two pieces of 8 codes,
// half a vector apart, so that each store of a warp fills whole sectors.
#include "attention/prefill/unions.cuh"
#include "attention/softmax.cuh"
#include "device/rows.cuh"

constexpr int THREADS = 256, PIECES = DIM / 16;  // in half a vector

struct Source {
  Strided data, scales;
};

struct Args {
  Rows rows;
  Source k, v;
  i64 heads, positions, tokens;
  const Size* sizes;
  i64 unions;
  uint4* copies;  // [2, tokens, heads, DIM]
  int* table;
};

DEVICE uint4 widen(uint2 codes, float scale) {
  const u32 words[] = {codes.x, codes.y};
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 word = words[i / 2];
    const auto integer = [&](int byte) { return float(int(word << 24 - 8 * byte) >> 24); };
    const float2 pair = INTEGER_CODES ? float2{integer(i % 2 * 2), integer(i % 2 * 2 + 1)}
                                      : unpack_f16(i % 2 ? e4m3_to_f16(word).y : e4m3_to_f16(word).x);
    pairs[i] = pack_operand(pair.x * scale, pair.y * scale);
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

DEVICE float scale_of(const Source& source, Place place, u32 head, u32 piece) {
  if (!GROUPS) return 1;
  const u8* scales = source.scales.at(place, head);
  const u32 group = piece * GROUPS / (2 * PIECES);
  if (HALF_SCALES) return unpack_f16(reinterpret_cast<const u16*>(scales)[group]).x;
  return reinterpret_cast<const float*>(scales)[group];
}

extern "C" __global__ __launch_bounds__(THREADS) void widen_kv(const __grid_constant__ Args args) {
  wait_for_earlier_kernel();
  let_next_kernel_start();
  bool is_needed = false;
  for (u32 at = threadIdx.x; at < args.unions; at += THREADS) is_needed |= args.sizes[at].entries > 0;
  if (!__syncthreads_or(is_needed)) return;
  const u32 heads = args.heads, count = u32(args.tokens) * heads * PIECES;
#pragma unroll 2
  for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
    const u32 piece = at % PIECES, token = at / PIECES / heads, head = at / PIECES - token * heads;
    Place place{int(token), 0};
    if constexpr (PAGE_SIZE > 0) {
      const u32 sequence = token / u32(args.positions), position = token - sequence * u32(args.positions);
      place = args.rows.locate(sequence, position, position < args.rows.limit);
      if (!(place.slot | head | piece)) args.table[token / PAGE_DIVISOR] = place.present() ? token / PAGE_DIVISOR : -1;
    }
    if (!place.present()) continue;
    uint2 codes[4];
    float scales[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Source& source = i < 2 ? args.k : args.v;
      codes[i] = __ldcs(reinterpret_cast<const uint2*>(source.data.at(place, head)) + piece + i % 2 * PIECES);
      scales[i] = scale_of(source, place, head, piece + i % 2 * PIECES);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      args.copies[2 * (i / 2 * count + at) - piece + i % 2 * PIECES] = widen(codes[i], scales[i]);
  }
}
