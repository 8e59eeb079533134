// block_maxima.cu's job for rows that share no keys, with up to 8 queries on each key head. Keys go from memory
// straight to the tensor cores' registers, 32 of a block to each warp. See docs/kernels/select.md.
#include "device/cache_hints.cuh"
#include "device/lanes.cuh"
#include "device/mma.cuh"
#include "device/numbers.cuh"
#include "selection/msa/maxima.cuh"

constexpr int WARPS = BLOCK / 32, QUERIES = 8;
constexpr int PIECES = KEY_BYTES / 64;  // of 16 bytes, that a lane holds of a vector
constexpr bool WIDENS = OPERAND == Operand::e4m3;

struct Args {
  Rows rows;
  Maxima job;
};

// Four lanes share a vector. Queries and keys are dealt alike, so the order of their dimensions does not matter.
struct Vector {
  uint4 pieces[PIECES];

  // The lane's share of the tensor cores' step `at`.
  static constexpr int STEPS = 2 * PIECES * (1 + WIDENS);
  DEVICE uint2 operand(int at) const {
    const auto word = [&](int i) { return reinterpret_cast<const u32*>(pieces)[i]; };
    return WIDENS ? e4m3_to_f16(word(at)) : uint2{word(2 * at), word(2 * at + 1)};
  }
};

// The largest products of queries 2c and 2c + 1, for lane c of each four, with the tokens at the lanes' places.
DEVICE float2 maxima(const Args& args, const uint2 (&query)[Vector::STEPS], Place place, int kv_head) {
  const u64 own = u64(args.job.keys.at(place, kv_head));
  const u32 present = __ballot_sync(ALL_LANES, place.present()) >> lane_id() / 4;
  const float scale =
      SCALED && place.present() ? *reinterpret_cast<const float*>(args.job.scales.at(place, kv_head)) : 1;
  Vector keys[4] = {};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint4* from = reinterpret_cast<const uint4*>(__shfl_sync(ALL_LANES, own, 8 * i + lane_id() / 4));
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++)
      if (present >> 8 * i & 1) keys[i].pieces[piece] = load_once(from + 4 * piece + lane_id() % 4);
  }
  float dots[2][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * Vector::STEPS; i++) {
    const int half = i / Vector::STEPS, step = i % Vector::STEPS;
    const uint2 low = keys[2 * half].operand(step), high = keys[2 * half + 1].operand(step);
    mma<WIDENS ? Operand::f16 : OPERAND>(dots[half], {low.x, high.x, low.y, high.y}, query[step].x, query[step].y);
  }
  float2 best = {-infinity(), -infinity()};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float factor = SCALED ? __shfl_sync(ALL_LANES, scale, 8 * i + lane_id() / 4) : 1;
    const float* pair = dots[i / 2] + i % 2 * 2;
    if (present >> 8 * i & 1) best = {fmaxf(best.x, pair[0] * factor), fmaxf(best.y, pair[1] * factor)};
  }
#pragma unroll
  for (int step = 4; step < 32; step *= 2)
    best = {fmaxf(best.x, __shfl_xor_sync(ALL_LANES, best.x, step)),
            fmaxf(best.y, __shfl_xor_sync(ALL_LANES, best.y, step))};
  return best;
}

// The grid is parts x key heads x rows. Parts take a row's blocks round-robin.
extern "C" __global__ __launch_bounds__(BLOCK, RESIDENT) void decode_maxima(const __grid_constant__ Args args) {
  auto& by_warp = shared_memory<float2[2][WARPS][QUERIES / 2]>();
  const Rows& rows = args.rows;
  const u32 kv_head = blockIdx.y, row = blockIdx.z, group = args.job.group, heads = gridDim.y * group;
  wait_for_earlier_kernel();
  let_next_kernel_start();

  // The first page is looked up beside the row's end, and not after it.
  const Range range = rows.range(row);
  const int sequence = clamp<i64>(rows.sequences.load(row, LOCATOR_BYTES ? row : 0), 0, rows.sequence_count - 1);
  const u32 first = STARTS_BYTES ? range.start / BLOCK : 0, stop = ceil_div(range.end, BLOCK);
  const auto look_up = [&](u32 block) {
    const u32 position = block * BLOCK + threadIdx.x;
    return rows.locate(sequence, position, position < u32(rows.limit));
  };
  Place place = look_up(first + blockIdx.x);

  const u32 head = kv_head * group + min(u32(lane_id() / 4), group - 1);
  const uint4* from =
      reinterpret_cast<const uint4*>(args.job.q + row * args.job.row_bytes + head * args.job.head_bytes);
  Vector loaded;
  uint2 query[Vector::STEPS];
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) loaded.pieces[piece] = from[4 * piece + lane_id() % 4];
#pragma unroll
  for (int step = 0; step < Vector::STEPS; step++) query[step] = loaded.operand(step);

  const i64 number = i64(row) * heads + kv_head * group + threadIdx.x;  // of the query whose scores this thread writes
  if (blockIdx.x == 0 && threadIdx.x < group)
    args.job.ranges[number] = first, args.job.ranges[rows.count * heads + number] = stop - first;
  for (u32 block = first + blockIdx.x, turn = 0; block < stop; block += gridDim.x, turn ^= 1) {
    if (!range.holds(int(block * BLOCK + threadIdx.x))) place.page = -1;
    const Place next = look_up(block + gridDim.x);
    const float2 best = maxima(args, query, place, kv_head);
    if (lane_id() < QUERIES / 2) by_warp[turn][warp_id()][lane_id()] = best;
    __syncthreads();
    place = next;
    if (threadIdx.x >= group) continue;
    float score =
        block - first < args.job.first_blocks || stop - block <= args.job.last_blocks ? infinity() : -infinity();
#pragma unroll
    for (const auto& pairs : by_warp[turn]) score = fmaxf(score, reinterpret_cast<const float*>(pairs)[threadIdx.x]);
    args.job.out[number * args.job.width + block] = score;
  }
}
