// How a summing warp of mla_fp8.cu adds tiles up. Dimensions are wgmma's rows: it cannot transpose e4m3, but ldmatrix
// can on the way to registers.
#pragma once
#include "attention/mla/latents.cuh"
#include "attention/mla/turns.cuh"
#include "device/fragments.cuh"
#include "device/lanes.cuh"

constexpr int HEADS = WIDE;

// For each of the four pieces of a warp's 64 dimensions.
using Sums = float[4][HEADS / 2];

// A piece of a warp's 64 dimensions, for 32 tokens. Its rows r and r + 8 are the two bytes of its pair r.
DEVICE void load_codes(u32 (&codes)[4], const u8* stage, int half, int piece) {
  const int first = warp_id() / 2 * SLAB_BYTES + swizzled(lane_id(), warp_id() % 2 * 4);
  u32 x[4];
  load_matrices<true>(x, stage + (first ^ piece * 16), half * 32 * TILE_ROW_BYTES);
#pragma unroll
  for (int i = 0; i < 4; i++) codes[i] = __byte_perm(x[i & 2], x[i | 1], i % 2 ? 0x7531 : 0x6420);
}

// There are registers for two pieces at a time.
DEVICE void add_tile(Sums& sums, const u8* stage, const u8* weight_slab) {
#pragma unroll
  for (int i = 0; i < 4 * TILE / 32; i += 2) {
    const int half = i / 4, piece = i % 4;
    u32 codes[2][4];
    load_codes(codes[0], stage, half, piece), load_codes(codes[1], stage, half, piece + 1);
    const Descriptor weights = describe(weight_slab) + 32 * half;
    const auto pin_both = [&] { pin(sums[piece]), pin(sums[piece + 1]), pin(codes[0]), pin(codes[1]); };
    pin_both();
    wgmma_fence();
    wgmma<Operand::e4m3>(sums[piece], codes[0], weights), wgmma<Operand::e4m3>(sums[piece + 1], codes[1], weights);
    wgmma_commit();
    wgmma_wait<0>();
    pin_both();
  }
}

DEVICE void rescale(Sums& sums, const float* decays) {
  const float2* pairs = reinterpret_cast<const float2*>(decays);
  const float2 own = pairs[lane_id()];
  const u32 changed = __ballot_sync(ALL_LANES, own.x != 1 || own.y != 1);
  if (!changed) return;
#pragma unroll
  for (int i = 0; i < HEADS / 2; i += 4) {
    const float2 decay = pairs[i + lane_id() % 4];
#pragma unroll
    for (auto& piece : sums)
      piece[i] *= decay.x, piece[i + 1] *= decay.y, piece[i + 2] *= decay.x, piece[i + 3] *= decay.y;
  }
}

DEVICE void write(const Result& result, u32 row, const float* factors, const Sums& sums) {
  const int dim = 64 * warp_id() + lane_id() / 4 * 8;
#pragma unroll
  for (int own = 0; own < HEADS / 4; own++) {
    const u32 local = own / 2 * 8 + lane_id() % 4 * 2 + own % 2, head = Turns::first_head() + local;
    if (head >= result.heads) continue;
    const float factor = factors[local];
    u32 words[4];
#pragma unroll
    for (int piece = 0; piece < 4; piece++) {
      const float* pair = sums[piece] + own / 2 * 4 + own % 2;
      words[piece] = pack_operand(pair[0] * factor, pair[2] * factor);
    }
    *reinterpret_cast<uint4*>(static_cast<u16*>(result.out.data) + result.out.offset(row, head) + dim) = {
        words[0], words[1], words[2], words[3]};
  }
}
