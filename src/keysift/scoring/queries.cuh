// The queries of one tile of rows, and the steps from their products with keys to scores.
//
// Keys are the product's rows and queries its columns. A thread holds two keys and a quarter of the columns, so the
// queries are laid out to give it every head of a row: the sum over heads then needs no shuffle.
#pragma once
#include "device/mma.cuh"
#include "device/numbers.cuh"
#include "scoring/stages.cuh"

constexpr int N = ROWS * HEADS;
constexpr int DIGITS = FOLDS ? 4 : 0, WIDTH = N + ROWS * DIGITS;  // see QueryTile::fold
static_assert(!FOLDS || (ROWS == 2 && N == 128 && KEY_BYTES == 128));
constexpr int LANES_PER_ROW = ROWS < 4 ? 4 / ROWS : 1;
constexpr int ROWS_PER_THREAD = ceil_div(ROWS, 4);
constexpr int KEYS_PER_THREAD = LANES_PER_ROW == 1 ? 2 : 1;  // that it writes; neighbours in a row take one each
constexpr int QUARTER = HEADS / 4, QUARTERS_PER_THREAD = 4 / LANES_PER_ROW;

enum Weights { NO_WEIGHTS, F32_WEIGHTS, F16_WEIGHTS, BF16_WEIGHTS };

struct Queries {
  const u8* q;
  i64 row_stride, head_stride;  // in bytes
  const void* weights;
  i64 weight_stride, heads;
};

// The row, in its tile, that a thread's `index`-th score is for.
DEVICE int own_row(int lane, int index) { return 4 * index + lane % 4 / LANES_PER_ROW; }

// The first key, of 64, that this thread writes scores for.
DEVICE int own_key() {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + (KEYS_PER_THREAD == 1 ? threadIdx.x % 2 * 8 : 0);
}

using Sums = float[ROWS_PER_THREAD][2];  // over the heads that a thread holds, for both its keys
using Scores = float[ROWS_PER_THREAD][KEYS_PER_THREAD];

// The query in one column of a tile.
struct Column {
  u32 row, member;  // in the tile, and among the heads of its key head
  u32 place;        // of its weight

  DEVICE explicit Column(u32 column) {
    const u32 lane = column / 2 % 4, held = column / 8 * 2 + column % 2;
    row = own_row(lane, held / HEADS), member = held % HEADS + lane % LANES_PER_ROW * (N / 4);
    place = lane * (N / 4) + held;
  }

  // Of this one, or of the one a `step` further on. Rows and members add up where columns have no bit in common.
  DEVICE bool is_real(const Queries& queries, int rows, Column step = Column(0)) const {
    return int(row + step.row) < rows && member + step.member < u32(queries.heads);
  }
  DEVICE u32 head(const Queries& queries, int group) const { return group * u32(queries.heads) + member; }
  DEVICE const u8* vector(const Queries& queries, u32 first_row, int group) const {
    return queries.q + (first_row + row) * queries.row_stride + head(queries, group) * queries.head_stride;
  }
};

struct alignas(1024) QueryTile {
  static constexpr int PIECES = KEY_BYTES / 16, LOADERS = CONSUMERS / SETS;

  u8 q[PANELS * (1 + WIDENS)][WIDTH * TILE_ROW_BYTES];  // widened, each word's second pair is in the second panel
  float weights[WIDTH];

  // All consumers of the tile call it. Follow with a wait for the copies, fence_async_proxy() and a barrier.
  DEVICE void load(const Queries& queries, u32 first_row, int rows, int group) {
    if constexpr (WIDENS) return widen(queries, first_row, rows, group);
    const u32 at = threadIdx.x % LOADERS / PIECES, piece = threadIdx.x % PIECES;
    const Column own(at);
    const u8* from = own.vector(queries, first_row, group) + 16 * piece;
#pragma unroll
    for (int first = 0; first < N; first += LOADERS / PIECES) {
      if (first + at >= N) break;
      const Column step(first);
      const i64 offset = step.row * queries.row_stride + step.member * queries.head_stride;
      u8* to = &q[piece / 8][swizzled(at, piece % 8) + first * TILE_ROW_BYTES];
      copy_async(to, from + offset, own.is_real(queries, rows, step));
    }
    load_weights(queries, first_row, rows, group);
  }

  DEVICE void load_weights(const Queries& queries, u32 first_row, int rows, int group) {
    static_assert(N <= LOADERS);
    if (threadIdx.x % LOADERS >= N) return;
    const Column column(threadIdx.x % LOADERS);
    const bool is_real = column.is_real(queries, rows);
    const i64 index = (first_row + column.row) * queries.weight_stride + column.head(queries, group);
    float& weight = weights[column.place];
    if constexpr (WEIGHTS == F32_WEIGHTS) {
      copy_async<4>(&weight, static_cast<const float*>(queries.weights) + index, is_real);
    } else if constexpr (WEIGHTS != NO_WEIGHTS) {
      const u16 bits = is_real ? static_cast<const u16*>(queries.weights)[index] : 0;
      weight = (WEIGHTS == F16_WEIGHTS ? unpack_f16(bits) : unpack_bf16(bits)).x;
    }
  }

  // All of a thread's codes wait for memory together.
  DEVICE void widen(const Queries& queries, u32 first_row, int rows, int group) {
    constexpr int TURNS = ceil_div(N * PIECES, LOADERS);
    const int own = threadIdx.x % LOADERS;
    uint4 codes[TURNS] = {};
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int at = turn * LOADERS + own;
      const Column column(at / PIECES);
      const uint4* vector = reinterpret_cast<const uint4*>(column.vector(queries, first_row, group));
      if (at < N * PIECES && column.is_real(queries, rows)) codes[turn] = vector[at % PIECES];
    }
    load_weights(queries, first_row, rows, group);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int at = turn * LOADERS + own, place = swizzled(at / PIECES, at % PIECES);
      if (at >= N * PIECES) break;
      const uint4 four = codes[turn];
      const uint2 x = e4m3_to_f16(four.x), y = e4m3_to_f16(four.y), z = e4m3_to_f16(four.z), w = e4m3_to_f16(four.w);
      *reinterpret_cast<uint4*>(q[0] + place) = {x.x, y.x, z.x, w.x};
      *reinterpret_cast<uint4*>(q[WIDENS] + place) = {x.y, y.y, z.y, w.y};
    }
  }

  // Asks L2 for what `load` will copy.
  DEVICE static void prefetch(const Queries& queries, i64 first_row, int rows, int group, int at) {
    const int row = at / HEADS, member = at % HEADS;
    if (row >= rows || member >= queries.heads) return;
    const i64 head = group * queries.heads + member, weight = (first_row + row) * queries.weight_stride + head;
#pragma unroll
    for (int line = 0; line < KEY_BYTES; line += 128)
      prefetch_line(queries.q + (first_row + row) * queries.row_stride + head * queries.head_stride + line);
    if (WEIGHTS != NO_WEIGHTS && member % 32 == 0)
      prefetch_line(static_cast<const u8*>(queries.weights) + weight * (WEIGHTS == F32_WEIGHTS ? 4 : 2));
  }

  // Twice the sum of w relu(q . key) is that of w |q . key|, plus (the sum of w q) . key. The first takes half the
  // instructions. For the second, one warp writes a row's summed query as four more columns: its digits in base 32,
  // which e4m3 holds exactly, weighted by their place values.
  DEVICE void fold(int row) {
    const int lane = threadIdx.x % 32;
    const auto own_word = [&](int column) -> u32& {
      return reinterpret_cast<u32*>(&q[0][swizzled(column, lane / 4)])[lane % 4];
    };
    float sums[4] = {};
#pragma unroll 8
    for (int head = 0; head < HEADS; head++) {
      const int owner = LANES_PER_ROW * row + head % 2, held = head / 2;
      const uint2 pairs = e4m3_to_f16(own_word(held / 2 * 8 + 2 * owner + held % 2));
      const float2 low = unpack_f16(pairs.x), high = unpack_f16(pairs.y);
      const float values[] = {low.x, low.y, high.x, high.y};
      const float weight = WEIGHTS == NO_WEIGHTS ? 1.f : weights[owner * (N / 4) + held];
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] = fmaf(weight, values[i], sums[i]);
    }
    const float largest = fmaxf(fmaxf(fabsf(sums[0]), fabsf(sums[1])), fmaxf(fabsf(sums[2]), fabsf(sums[3])));
    u32 exponent = max(__reduce_max_sync(ALL_LANES, __float_as_uint(largest) >> 23), 20u) - 3;
#pragma unroll
    for (int place = 0; place < DIGITS; place++, exponent -= 5) {
      const float value = __uint_as_float(exponent << 23), inverse = __uint_as_float(254 - exponent << 23);
      float digits[4];
#pragma unroll
      for (int i = 0; i < 4; i++) digits[i] = rintf(sums[i] * inverse), sums[i] = fmaf(-digits[i], value, sums[i]);
      own_word(N + DIGITS * row + place) = pack_e4m3(digits);
      if (lane == 0) weights[N + DIGITS * row + place] = value;
    }
  }
};

// x + |x| is twice the ReLU, keeps NaN and overlaps the products better than a maximum. Only e4m3 rules out x = -inf.
constexpr bool DOUBLED = RELU && OPERAND == Operand::e4m3;

DEVICE float activate(float x) {
  return !RELU ? x : FOLDS ? fabsf(x) : DOUBLED ? __fadd_rn(x, fabsf(x)) : max_keeping_nan(x, 0.f);
}

// Each quarter of the heads is summed in order and the quarters pairwise, whichever threads hold them. So a score's
// bits do not depend on the tile's shape.
DEVICE void add_head(float& quarter, float dot, float weight, bool is_first = false) {
  const float x = activate(dot);
  if constexpr (WEIGHTS == NO_WEIGHTS) quarter = is_first ? x : __fadd_rn(x, quarter);
  else quarter = is_first ? __fmul_rn(x, weight) : fmaf(x, weight, quarter);
}

DEVICE float add_quarters(const float (&quarters)[QUARTERS_PER_THREAD]) {
  if constexpr (LANES_PER_ROW == 4) return quarters[0];
  else if constexpr (LANES_PER_ROW == 2) return __fadd_rn(quarters[0], quarters[1]);
  else return __fadd_rn(__fadd_rn(quarters[0], quarters[1]), __fadd_rn(quarters[2], quarters[3]));
}

// Adds up the sums of a row's lanes, and scales them.
DEVICE void finish(Scores& scores, const Sums& sums, const float* scales) {
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    float own[2] = {sums[i][0], sums[i][1]};
    if constexpr (LANES_PER_ROW > 1) {
      const bool odd = threadIdx.x % 2;
      own[0] = __fadd_rn(odd ? own[1] : own[0], __shfl_xor_sync(ALL_LANES, odd ? own[0] : own[1], 1));
    }
    if constexpr (LANES_PER_ROW == 4) own[0] = __fadd_rn(own[0], __shfl_xor_sync(ALL_LANES, own[0], 2));
#pragma unroll
    for (int key = 0; key < KEYS_PER_THREAD; key++)
      scores[i][key] = own[key] * ((SCALED ? scales[8 * key] : 1.f) * ((DOUBLED ? 0.5f : 1.f) * (WIDENS ? 256 : 1)));
  }
}
