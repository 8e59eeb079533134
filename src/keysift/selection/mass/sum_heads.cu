// Each token's mass: the sum of the probabilities that a key head's query heads give it. Units are rows x key heads.
#include "device/cache_hints.cuh"
#include "device/rows.cuh"
#include "device/shares.cuh"
#include "ranking/marks.cuh"
#include "selection/mass/logits.cuh"

struct Args {
  Rows rows;
  Balance balance;
  const uint4* logits;  // eights, [T, HEADS, width / 8]
  const PartialSum* partial_sums;
  const float* sink;
  i64 width, keep_first, keep_last;
  float4* out;  // [T, KEY_HEADS, width / 4]
  int* starts;
  int* lengths;
};

constexpr int WARPS = 16, THREADS = 32 * WARPS, STEP = 1024;
constexpr int BATCH = GROUP <= 4 ? 2 : 1;  // chunks whose loads a warp has in flight together

struct Shared {
  Share share;
  int by_warp[WARPS];
  PartialSum totals[GROUP];  // with the reciprocal of each sum
};

// A warp adds up one head's chunks, in an order that only the row's range decides.
DEVICE PartialSum denominator(const Args& args, const Range& range, u32 head) {
  const PartialSum* own = args.partial_sums + head * (args.width / CHUNK);
  PartialSum total;
  if (HAS_SINK && lane_id() == 0) {
    const PartialSum sink[] = {{args.sink[head % HEADS] * LOG2_E, 1}};
    total.add(sink);
  }
  constexpr int AT_ONCE = 8;
  for (int first = range.start / CHUNK + lane_id(); first * CHUNK < range.end; first += 32 * AT_ONCE) {
    const PartialSum* next = own + first;
    const int left = ceil_div(u32(range.end), u32(CHUNK)) - first;
    PartialSum parts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (32 * i < left) parts[i] = next[32 * i];
    total.add(parts);
  }
  total.add_across_lanes(1);
  return {total.peak, __frcp_rn(total.sum)};
}

DEVICE const uint4* logits_at(const Args& args, u32 unit, int head, u32 first) {
  return args.logits + (u64(unit * GROUP + head) * u32(args.width) + first) / 8;
}

DEVICE void sum_eight(const Args& args, const Range& range, const PartialSum (&totals)[GROUP],
                      const uint4 (&logits)[GROUP], u32 unit, int first) {
  float mass[8] = {}, first_logits[8];
#pragma unroll
  for (int head = 0; head < GROUP; head++) {
    const uint4 eight = logits[head];
    const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
    const PartialSum total = totals[head];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float logit = i % 2 ? unpack_f16(pairs[i / 2]).y : unpack_f16(pairs[i / 2]).x;
      if (head == 0) first_logits[i] = logit;
      mass[i] = __fmaf_rn(fast_exp2(logit - total.peak), total.sum, mass[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; i++) {
    if (first + i < range.start + int(args.keep_first) || first + i >= range.end - int(args.keep_last))
      mass[i] = __uint_as_float(INFINITE_BITS);
    if (__float_as_uint(first_logits[i]) == UNSEEN_BITS) mass[i] = __uint_as_float(ABSENT_BITS);
  }
  float4* out = args.out + (unit * args.width + first) / 4;
  out[0] = make_float4(mass[0], mass[1], mass[2], mass[3]), out[1] = make_float4(mass[4], mass[5], mass[6], mass[7]);
}

// A warp takes every WARPS-th chunk from `chunk` on. Nothing reads their logits again, so L2 need not write them back.
DEVICE void sum_chunks(const Args& args, const Range& range, const PartialSum (&totals)[GROUP], u32 unit, int chunk,
                       int stop) {
  uint4 logits[BATCH][GROUP];
#pragma unroll
  for (int i = 0; i < BATCH * GROUP; i++)
    if (const int own = chunk + i / GROUP * WARPS; own < stop)
      logits[i / GROUP][i % GROUP] = __ldcg(logits_at(args, unit, i % GROUP, own * CHUNK + 8 * lane_id()));
#pragma unroll
  for (int i = 0; i < BATCH; i++, chunk += WARPS) {
    if (chunk >= stop) return;
    sum_eight(args, range, totals, logits[i], unit, chunk * CHUNK + 8 * lane_id());
    __syncwarp();
    for (int line = lane_id(); line < 4 * GROUP; line += 32)
      discard_line(logits_at(args, unit, line / 4, chunk * CHUNK + line % 4 * 64));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) sum_heads(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  let_next_kernel_start();
  // sketch_logits.cu lets this start only once all before it have ended, so the rows can be read at once.
  const u32 units = args.rows.count * KEY_HEADS;
  args.balance.find(shared.share, shared.by_warp, blockIdx.x, units, [&](u32 unit) {
    const Range range = args.rows.range(unit / KEY_HEADS);
    return ceil_div(range.end, STEP) - range.start / STEP;
  });
  const Share share = shared.share;
  wait_for_earlier_kernel();
  for (u32 unit = blockIdx.x * THREADS + threadIdx.x; unit < units; unit += gridDim.x * THREADS) {
    const Range range = args.rows.range(unit / KEY_HEADS);
    args.starts[unit] = range.start, args.lengths[unit] = range.end - range.start;
  }
  for (u32 unit = share.begin.unit; share.reaches(unit); unit++) {
    const Range range = args.rows.range(unit / KEY_HEADS);
    if (!range.end) continue;
    for (int head = warp_id(); head < GROUP; head += WARPS) {
      const PartialSum total = denominator(args, range, unit * GROUP + head);
      if (lane_id() == 0) shared.totals[head] = total;
    }
    __syncthreads();
    const int origin = range.start / STEP, begin = origin + (unit == share.begin.unit ? share.begin.step : 0);
    const int stop = unit == share.end.unit ? (origin + share.end.step) * (STEP / CHUNK) : ceil_div(range.end, CHUNK);
    for (int chunk = max(begin * STEP, range.start) / CHUNK + warp_id(); chunk < stop; chunk += BATCH * WARPS)
      sum_chunks(args, range, shared.totals, unit, chunk, stop);
    __syncthreads();
  }
}
