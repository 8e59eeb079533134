// Copies the latents that a prefill's sequences hold into the form that its kernel multiplies. A warp takes a token.
// With TO_CODES that is mla_fp8.cu's, and otherwise 16-bit values. See staging.py.
#include "attention/mla/codes.cuh"
#include "attention/softmax.cuh"
#include "device/lanes.cuh"
#include "device/rows.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, RESIDENT = 6;
constexpr int CODED_LANES = 28;  // of a MIXED latent. A lane has 16 values.

struct Args {
  Rows rows;
  Strided k, scale, rope;
  i64 tokens, positions;   // of the copy; of one sequence in its table
  const int* first_pages;  // from allot_pages.cu. Without them, each sequence has `positions`.
  u32* vectors;            // a latent, and then any rope
  float* scales;
  int* table;  // missing if the whole store is copied
};

// Where a token of the copy comes from. A page's first token enters it in the table.
DEVICE Place origin_of(const Args& args, u32 token) {
  if (PAGE_SIZE == 0 || !args.table) return {int(token / PAGE_DIVISOR), int(token % PAGE_DIVISOR)};
  const int page = token / PAGE_DIVISOR;
  u32 sequence = 0, position;
  if (args.first_pages) {
    for (int later = 1 + lane_id(); later < args.rows.sequence_count; later += 32)
      sequence += args.first_pages[later] <= page;
    sequence = __reduce_add_sync(ALL_LANES, sequence), position = token - args.first_pages[sequence] * PAGE_DIVISOR;
  } else {
    sequence = token / u32(args.positions), position = token % u32(args.positions);
  }
  const Place place = args.rows.locate(sequence, position, position < args.rows.limit);
  if (place.slot == 0 && lane_id() == 0)
    args.table[sequence * (u32(args.positions) / PAGE_DIVISOR) + position / PAGE_DIVISOR] = place.present() ? page : -1;
  return place;
}

using Pairs = float2[8];  // a lane's values

DEVICE void read(Pairs& pairs, const Args& args, Place place) {
  const u32 lane = lane_id();
  const uint4* source = reinterpret_cast<const uint4*>(args.k.at(place, 0));
  const bool is_rotated = MIXED && lane >= CODED_LANES;
  if (is_rotated) source = reinterpret_cast<const uint4*>(args.rope.at(place, 0)) - 2 * CODED_LANES;
  if (QUANTISED && !is_rotated) {
    const uint4 x = __ldcs(source + lane);
    const u32 words[] = {x.x, x.y, x.z, x.w};
    const u8* scales = args.scale.at(place, 0);
    const float scale = MIXED ? unpack_e8m0(scales[lane / 4]) : reinterpret_cast<const float*>(scales)[lane / 8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const uint2 halves = e4m3_to_f16(words[i / 2]);
      const float2 pair = unpack_f16(i % 2 ? halves.y : halves.x);
      pairs[i] = {pair.x * scale, pair.y * scale};
    }
  } else {
    const uint4 x = __ldcs(source + 2 * lane), y = __ldcs(source + 2 * lane + 1);
    const u32 words[] = {x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w};
#pragma unroll
    for (int i = 0; i < 8; i++) pairs[i] = unpack_operand(words[i]);
  }
}

DEVICE int scale_exponent(const Pairs& pairs) {
  float largest = 0;
#pragma unroll
  for (float2 pair : pairs) largest = larger(largest, pair);
  return __reduce_max_sync(ALL_LANES, scale_exponent(largest));
}

// Latents are normalised, and so mostly about as large as any one of them: here the last that the middle row sees.
DEVICE int usual_exponent(const Args& args) {
  const Range range = args.rows.range(u32(args.rows.count) / 2);
  const Place place = args.rows.locate(range.sequence, range.end - 1, range.end);
  if (!place.present()) return 0;
  Pairs pairs;
  read(pairs, args, place);
  return scale_exponent(pairs);
}

DEVICE void convert(const Args& args, Place place, u32 token, int usual) {
  const u32 lane = lane_id(), rope = ROPE_DIM ? reinterpret_cast<const u32*>(args.rope.at(place, 0))[lane] : 0;
  Pairs pairs;
  read(pairs, args, place);

  constexpr int LATENT_WORDS = TO_CODES ? 128 : 256;
  u32* vector = args.vectors + token * (LATENT_WORDS + ROPE_DIM / 2);
  if constexpr (TO_CODES) {
    // mla_fp8.cu is faster on tokens that share their scale.
    const int own = scale_exponent(pairs), exponent = (u32(own - usual + 1) <= 2 ? usual : own) + 1;
    const float inverse = power_of_two(-exponent);
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = word_of_codes(i, inverse, [&](int at) { return pairs[at]; });
    reinterpret_cast<uint4*>(vector)[lane] = transpose_in_quad(words);
    vector[LATENT_WORDS + lane] = pack_bf16(unpack_operand(rope).x * inverse, unpack_operand(rope).y * inverse);
    if (lane == 0) args.scales[token] = power_of_two(exponent);
  } else {
    // Two lanes swap halves, so that each store fills whole sectors.
    u32 first[4], second[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 low = pack_operand(pairs[i].x, pairs[i].y), high = pack_operand(pairs[4 + i].x, pairs[4 + i].y);
      const u32 other = __shfl_xor_sync(ALL_LANES, lane % 2 ? low : high, 1);
      first[i] = lane % 2 ? other : low, second[i] = lane % 2 ? high : other;
    }
    uint4* to = reinterpret_cast<uint4*>(vector) + 2 * lane - lane % 2;
    to[0] = {first[0], first[1], first[2], first[3]}, to[2] = {second[0], second[1], second[2], second[3]};
    if (ROPE_DIM) vector[LATENT_WORDS + lane] = rope;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void stage_latents(const __grid_constant__ Args args) {
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const u32 tokens = args.first_pages ? args.first_pages[args.rows.sequence_count] * PAGE_DIVISOR : args.tokens;
  const int usual = TO_CODES ? usual_exponent(args) : 0;
  for (u32 token = blockIdx.x * WARPS + warp_id(); token < tokens; token += gridDim.x * WARPS)
    if (const Place place = origin_of(args, token); place.present()) convert(args, place, token, usual);
}
