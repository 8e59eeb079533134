// Between two launches of mla_backward.cu: moves one piece's integer sums into the float32 ones, and chooses the next
// piece's scales. Half a warp takes a token.
#include "device/warp.cuh"
#include "training/mla/fixed_point.cuh"

constexpr int LANES = 16, LATENT_STEPS = 8, STEPS = 9;

struct Args {
  FixedPoint fixed;
  float4 *k_sums, *rope_sums;
};

DEVICE void drain(const Args& args, i64 token, float unit) {
  const int lane = threadIdx.x % LANES;
  const auto integers = [&](int step) {
    const int dim = 4 * (step % LATENT_STEPS * LANES + lane), is_rope = step == LATENT_STEPS;
    const int each = is_rope ? SLICE_ROPE_DIM : SLICE_LATENT_DIM;
    return reinterpret_cast<int4*>(args.fixed.slice_of(token, dim / each) + is_rope * SLICE_LATENT_DIM + dim % each);
  };
  const auto floats = [&](int step) {
    if (step == LATENT_STEPS) return args.rope_sums ? args.rope_sums + token * LANES + lane : nullptr;
    return args.k_sums ? args.k_sums + (token * LATENT_STEPS + step) * LANES + lane : nullptr;
  };
  float4 totals[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    const int4 x = *integers(step);
    const float4 y = floats(step) ? __ldcs(floats(step)) : float4{};
    totals[step] = {fmaf(x.x, unit, y.x), fmaf(x.y, unit, y.y), fmaf(x.z, unit, y.z), fmaf(x.w, unit, y.w)};
  }
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    *integers(step) = {};
    if (floats(step)) __stcs(floats(step), totals[step]);
  }
}

extern "C" __global__ void renew_units(const __grid_constant__ Args args) {
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const i64 token = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
  const bool exists = token < args.fixed.tokens;
  const float scale = exists ? args.fixed.scales[token] : 0;
  __syncwarp();
  if (exists && threadIdx.x % LANES == 0) args.fixed.scales[token] = args.fixed.take_scale(token);
  if (scale != 0) drain(args, token, 1 / scale);
}
