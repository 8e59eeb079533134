// Each token's mass: the sum of the probabilities that a key head's query heads give it. Units are rows x key heads.
#include "device/cache_hints.cuh"
#include "device/rows.cuh"
#include "device/shares.cuh"
#include "ranking/marks.cuh"
#include "selection/mass/logits.cuh"

struct Args {
  Rows rows;
  Balance balance;
  const uint4* logits;  // eights
  const PartialSum* partial_sums;
  const float* sink;
  Layout layout;
  i64 keep_first, keep_last;
  float* out;
  int* starts;
  int* lengths;
};

constexpr int WARPS = 16, THREADS = 32 * WARPS, STEP = 1024;
constexpr int BATCH = GROUP <= 4 ? 2 : 1;  // chunks whose loads a warp has in flight together
constexpr int HELD = GROUP <= 8 ? GROUP : 6;  // heads of each. More would spill.

struct Shared {
  Share share;
  int by_warp[WARPS];
  PartialSum totals[GROUP];  // with the reciprocal of each sum
};

// A row and one of its key heads.
struct Unit {
  Range range;
  u32 line;    // of `width` columns in the result. The logits have GROUP for each.
  int origin;  // the chunk of a line that would hold position 0

  DEVICE Unit(const Args& args, u32 number)
      : range(args.rows.range(number / KEY_HEADS)), line(PACKED ? number % KEY_HEADS : number),
        origin(args.layout.origin(number / KEY_HEADS)) {}

  DEVICE float* out(const Args& args) const {
    return args.out + i64(int(line * args.layout.chunks()) + origin) * CHUNK;
  }
  DEVICE u32 chunk(const Args& args, int head, int number) const {
    return (line * GROUP + head) * args.layout.chunks() + origin + number;
  }
  DEVICE const uint4* logits(const Args& args, int head, int number) const {
    return args.logits + u64(chunk(args, head, number)) * (CHUNK / 8);
  }
};

// A warp adds up one head's chunks, in an order that only the row's range decides.
DEVICE PartialSum denominator(const Args& args, const Unit& unit, int head) {
  const Range& range = unit.range;
  PartialSum total;
  if (HAS_SINK && lane_id() == 0) {
    const PartialSum sink[] = {{args.sink[unit.line % KEY_HEADS * GROUP + head] * LOG2_E, 1}};
    total.add(sink);
  }
  constexpr int AT_ONCE = 8;
  for (int first = range.start / CHUNK + lane_id(); first * CHUNK < range.end; first += 32 * AT_ONCE) {
    const PartialSum* next = args.partial_sums + unit.chunk(args, head, first);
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

// A lane's eight tokens of a chunk.
struct Masses {
  float values[8] = {};

  DEVICE void add(uint4 logits, PartialSum total) {
    const u32 pairs[4] = {logits.x, logits.y, logits.z, logits.w};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float logit = i % 2 ? unpack_f16(pairs[i / 2]).y : unpack_f16(pairs[i / 2]).x;
      values[i] = __fmaf_rn(fast_exp2(logit - total.peak), total.sum, values[i]);
    }
  }

  // The first head's logits show which tokens are not there.
  DEVICE void store(const Args& args, const Unit& unit, int first, uint4 logits) {
    const u32 pairs[4] = {logits.x, logits.y, logits.z, logits.w};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (first + i < unit.range.start + int(args.keep_first) || first + i >= unit.range.end - int(args.keep_last))
        values[i] = __uint_as_float(INFINITE_BITS);
      if (u16(pairs[i / 2] >> i % 2 * 16) == UNSEEN_HALF) values[i] = __uint_as_float(ABSENT_BITS);
    }
    float4* out = reinterpret_cast<float4*>(unit.out(args) + first);
    out[0] = {values[0], values[1], values[2], values[3]}, out[1] = {values[4], values[5], values[6], values[7]};
  }
};

// A warp takes every WARPS-th chunk from `chunk` on. Nothing reads their logits again, so L2 need not write them back.
DEVICE void sum_chunks(const Args& args, const Unit& unit, const PartialSum (&totals)[GROUP], int chunk, int stop) {
  const auto load = [&](int head, int own) { return __ldcg(unit.logits(args, head, own) + lane_id()); };
  uint4 logits[BATCH][HELD];
#pragma unroll
  for (int i = 0; i < BATCH * HELD; i++)
    if (const int own = chunk + i / HELD * WARPS; own < stop) logits[i / HELD][i % HELD] = load(i % HELD, own);
#pragma unroll
  for (int i = 0; i < BATCH; i++, chunk += WARPS) {
    if (chunk >= stop) return;
    const uint4 first_head = logits[i][0];
    Masses masses;
#pragma unroll
    for (int head = 0; head < GROUP; head++) {
      masses.add(logits[i][head % HELD], totals[head]);
      if (head + HELD < GROUP) logits[i][head % HELD] = load(head + HELD, chunk);
    }
    masses.store(args, unit, chunk * CHUNK + 8 * lane_id(), first_head);
    __syncwarp();
    for (int line = lane_id(); line < 4 * GROUP; line += 32)
      discard_line(unit.logits(args, line / 4, chunk) + line % 4 * 8);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) sum_heads(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  if (args.layout.packing.leaves_idle()) return;
  let_next_kernel_start();
  // sketch_logits.cu lets this start only once all before it have ended, so the rows can be read at once,
  // and the result written.
  const u32 units = args.rows.count * KEY_HEADS;
  args.balance.find(shared.share, shared.by_warp, blockIdx.x, units, [&](u32 unit) {
    const Range range = args.rows.range(unit / KEY_HEADS);
    return args.layout.unranked.covers(range) ? ALREADY_COUNTED : ceil_div(range.end, STEP) - range.start / STEP;
  });
  const Share& share = shared.share;  // a copy would spill
#pragma unroll 1
  for (u32 unit = warp_id() * gridDim.x + blockIdx.x; unit < units; unit += WARPS * gridDim.x)
    args.layout.unranked.write(unit, args.rows, args.rows.range(unit / KEY_HEADS));
  const auto is_ranked = [&](u32 unit) { return !args.layout.unranked.covers(args.rows.range(unit / KEY_HEADS)); };
  const u32 first_unit = share.next(share.begin.unit, is_ranked);
  wait_for_earlier_kernel();
  for (u32 unit = blockIdx.x * THREADS + threadIdx.x; unit < units; unit += gridDim.x * THREADS) {
    const Range range = args.rows.range(unit / KEY_HEADS);
    args.starts[unit] = range.start, args.lengths[unit] = range.end - range.start;
  }
  for (u32 number = first_unit; share.reaches(number); number = share.next(number + 1, is_ranked)) {
    const Unit unit(args, number);
    const Range& range = unit.range;
    for (int head = warp_id(); head < GROUP; head += WARPS) {
      const PartialSum total = denominator(args, unit, head);
      if (lane_id() == 0) shared.totals[head] = total;
    }
    __syncthreads();
    const int origin = range.start / STEP, begin = origin + (number == share.begin.unit ? share.begin.step : 0);
    const int stop = number == share.end.unit ? (origin + share.end.step) * (STEP / CHUNK) : ceil_div(range.end, CHUNK);
    for (int chunk = max(begin * STEP, range.start) / CHUNK + warp_id(); chunk < stop; chunk += BATCH * WARPS)
      sum_chunks(args, unit, shared.totals, chunk, stop);
    __syncthreads();
  }
}
