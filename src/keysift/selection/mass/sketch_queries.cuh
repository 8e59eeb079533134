// Queries as the integer tensor cores take them. Each is a pair of int8 columns, its high and its low digits, so the
// products are exact and a lane ends with whole logits. Its values are ordered to match codes that a mask has widened.
#pragma once
#include "device/mma.cuh"
#include "device/runs.cuh"
#include "selection/mass/sketch_ring.cuh"

using DraftRun = DraftRunOf<0>;

constexpr int IN_BYTE = 8 / BITS, IN_WORD = 4 * IN_BYTE;
constexpr int OPERANDS = PIECES * IN_BYTE;  // a lane's registers for one widened key, or for one query
constexpr u32 TOP_CODE = (1 << BITS) - 1;
constexpr int DIGIT = 128, LARGEST = 127 * DIGIT;

// A code in the upper half of a nibble is left there, which saves a shift. Its query's value is divided instead.
DEVICE constexpr int code_weight(int operand) { return 1 << operand % IN_BYTE * BITS % 4; }

DEVICE u32 widened(u32 word, int operand) {
  return word >> operand % IN_BYTE * BITS / 4 * 4 & TOP_CODE * code_weight(operand) * 0x01010101;
}

// With ROTATES they are the call's own, in 16 bits, and otherwise rotated and in float32. Strides are in bytes.
struct QuerySource {
  const u8* data;
  i64 row_stride, head_stride;
};

// The part of a query that meets word lane % 4 of each piece of a key.
struct Values {
  float held[PIECES * IN_WORD];

  DEVICE static constexpr int column(int i, int word) { return (i / IN_WORD * 4 + word) * IN_WORD + i % IN_WORD; }

  DEVICE void load(const u8* query) {
    constexpr int AT_ONCE = ROTATES ? 8 : 4;
#pragma unroll
    for (int i = 0; i < PIECES * IN_WORD; i += AT_ONCE) {
      const int at = column(i, lane_id() % 4);
      const uint4 x = KEY_BYTES % 16 == 0 || at < DIM ? reinterpret_cast<const uint4*>(query)[at / AT_ONCE] : uint4{};
      const u32 words[] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int j = 0; j < AT_ONCE; j++) {
        const float2 pair = OPERAND == Operand::f16 ? unpack_f16(words[j / 2]) : unpack_bf16(words[j / 2]);
        held[i + j] = !ROTATES ? __uint_as_float(words[j % 4]) : j % 2 ? pair.y : pair.x;
      }
    }
    if constexpr (ROTATES) rotate();
  }

  // A bit for each value of a word that rotation.py negates.
  DEVICE static constexpr u32 flips(int piece, int word) {
    u32 bits = 0;
    for (int i = 0; i < IN_WORD; i++) {
      const u32 shifted = column(piece * IN_WORD + i, word) + SIGN_OFFSET;
      bits |= shifted * shifted * shifted % SIGN_MODULUS % 2 << i;
    }
    return bits;
  }

  // As rotation.py does for a power of two, but sqrt(DIM) times too large.
  DEVICE void rotate() {
    constexpr int COUNT = PIECES * IN_WORD;
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      u64 all = 0;
#pragma unroll
      for (int word = 0; word < 4; word++) all |= u64(flips(piece, word)) << 16 * word;
      const u32 own = all >> lane_id() % 4 * 16;
#pragma unroll
      for (int i = 0; i < IN_WORD; i++) {
        float& x = held[piece * IN_WORD + i];
        x = __uint_as_float(__float_as_uint(x) ^ own << 31 - i & 0x80000000);
      }
    }
#pragma unroll
    for (int step = 1; step < COUNT; step *= 2) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        if (i & step) continue;
        const float low = held[i], high = held[i + step];
        held[i] = low + high, held[i + step] = low - high;
      }
    }
#pragma unroll 1
    for (int step = 1; step < 4; step *= 2) {
      const float sign = lane_id() & step ? -1 : 1;
#pragma unroll
      for (float& x : held) x = __fmaf_rn(x, sign, __shfl_xor_sync(ALL_LANES, x, step));
    }
  }
};

// A lane's part of four queries. It holds digits of query lane / 8, and gets the logits of query lane % 4. Spare lanes
// repeat the last query, and so need no branch.
struct Queries {
  u32 digits[OPERANDS];
  int centre;    // what codes in the middle of their range would give, twice over
  float factor;  // from twice a product to a logit, but for the key's scale
  int start, end;
  int origin;  // the chunk of all logits that would hold its position 0

  DEVICE void load(const QuerySource& q, const Rows& rows, const Layout& layout, const DraftRun& run, u32 first_row,
                   int key_head, int first_query, float scale) {
    const int count = run.rows * GROUP, held = min(first_query + lane_id() / 8, count - 1);
    const int own = min(first_query + lane_id() % 4, count - 1), holder = lane_id() % 4 * 8;
    const u32 row = first_row + own / GROUP, head = key_head * GROUP + own % GROUP;
    origin = (PACKED ? head : row * HEADS + head) * layout.chunks() + layout.origin(row);
    Values all;
    all.load(q.data + (first_row + held / GROUP) * q.row_stride + (key_head * GROUP + held % GROUP) * q.head_stride);
    const auto& values = all.held;
    u32 largest = 0;  // as integers, magnitudes keep their order and NaN wins
#pragma unroll
    for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7fffffff);
    for (int step = 1; step < 4; step *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    const float unit = __uint_as_float(max(largest, 0x08000000u)) * (1.f / LARGEST), inverse = __frcp_rn(unit);

    int total = 0;
#pragma unroll
    for (int i = 0; i < OPERANDS; i++) {
      digits[i] = 0;
#pragma unroll
      for (int byte = 0; byte < 4; byte++) {
        // Adding 1.5 x 2^23 leaves the nearest integer in the low bits.
        const float value = values[i / IN_BYTE * IN_WORD + byte * IN_BYTE + i % IN_BYTE];
        const int whole = __float_as_int(__fmaf_rn(value, inverse * (1.f / code_weight(i)), 12582912.f)) - 0x4b400000;
        total += whole * code_weight(i);
        digits[i] |= u32(lane_id() / 4 % 2 ? whole & (DIGIT - 1) : whole >> 7 & 255) << 8 * byte;
      }
    }
    for (int step = 1; step < 4; step *= 2) total += __shfl_xor_sync(ALL_LANES, total, step);

    centre = __shfl_sync(ALL_LANES, total, holder) * int(TOP_CODE);
    factor = __shfl_sync(ALL_LANES, unit, holder) * (scale / 2);
    const Range range = rows.range(row);
    start = range.start, end = range.end;
  }

  // Whether its row has room for the chunk that holds `position`. Another row of the run may see more.
  DEVICE bool has_room(u32 position) const {
    return !PACKED || RUN_ROWS == 1 || (int(position | CHUNK - 1) >= start && int(position & -CHUNK) < end);
  }
};
