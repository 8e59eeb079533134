// Hopper's warpgroup matrix product: d[64, N] = a[64, K] x b[N, K]^T (+ d), where K is 32 bytes.
//
// Lane l of the warpgroup's warp w holds, with r = 16 * w + l / 4 and c = l % 4:
//   d[i], of N / 2:  row r + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * c + i % 2
//   a[i], of 4:      row r + 8 * (i % 2), the four bytes from 16 * (i / 2) + 4 * c
// A batch is wgmma_fence(), products, wgmma_commit(). Touch its registers only after wgmma_wait() and pin().
#pragma once
#include "device/tiles.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of this warp's batches are running.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving arithmetic on these registers across a fence or a wait.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
DEVICE void pin(u32 (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(values[i])::"memory");
}

namespace spelling {
template <Operand> constexpr char TYPES[] = "k16.f32.bf16.bf16";
template <> constexpr char TYPES<Operand::f16>[] = "k16.f32.f16.f16";
template <> constexpr char TYPES<Operand::e4m3>[] = "k32.f32.e4m3.e4m3";

// e4m3 cannot be transposed, and its instruction has no such flags.
template <Operand TYPE, bool... TRANSPOSED> constexpr char FLAGS[] = "";
template <Operand TYPE, bool B> requires(TYPE != Operand::e4m3) constexpr char FLAGS<TYPE, B>[] = {',', '0' + B, 0};
template <Operand TYPE, bool A, bool B> requires(TYPE != Operand::e4m3)
constexpr char FLAGS<TYPE, A, B>[] = {',', '0' + A, ',', '0' + B, 0};
}  // namespace spelling

#define REGISTERS_4 "%0,%1,%2,%3"
#define REGISTERS_8 REGISTERS_4 ",%4,%5,%6,%7"
#define REGISTERS_16 REGISTERS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define REGISTERS_32 REGISTERS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define REGISTERS_64 REGISTERS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define REGISTERS_68 REGISTERS_64 ",%64,%65,%66,%67"
#define REGISTERS_96 REGISTERS_68 ",%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define REGISTERS_128 REGISTERS_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_68(i) SUMS_64(i), SUMS_4(i + 64)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)

// Defines wgmma<TYPE, TRANSPOSE_B, TRANSPOSE_A>(d, a, b, accumulate) for one N, with `a` in shared memory or registers.
// The arguments after COUNT, which is N / 2, number the operands that follow d's.
#define SHAPE(N, COUNT, ADD, KIND, TAIL, B, A0, A1, A2, A3)                                                       \
  template <Operand TYPE, bool TRANSPOSE_B = false, bool TRANSPOSE_A = false>                                     \
  DEVICE void wgmma(float (&d)[COUNT], Descriptor a, Descriptor b, bool accumulate = true) {                      \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N "%" #KIND     \
                 " {" REGISTERS_##COUNT "}, %" #A0 ", %" #B ", p, 1, 1%" #TAIL ";}"                               \
                 : SUMS_##COUNT(0)                                                                                \
                 : "r"(int(accumulate)), "C"(spelling::TYPES<TYPE>),                                              \
                   "C"(spelling::FLAGS<TYPE, TRANSPOSE_A, TRANSPOSE_B>), "l"(b.bits()), "l"(a.bits()));           \
  }                                                                                                               \
  template <Operand TYPE, bool TRANSPOSE_B = false>                                                               \
  DEVICE void wgmma(float (&d)[COUNT], const u32* a, Descriptor b, bool accumulate = true) {                      \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N "%" #KIND     \
                 " {" REGISTERS_##COUNT "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1%" #TAIL ";}" \
                 : SUMS_##COUNT(0)                                                                                \
                 : "r"(int(accumulate)), "C"(spelling::TYPES<TYPE>), "C"(spelling::FLAGS<TYPE, TRANSPOSE_B>),     \
                   "l"(b.bits()), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                    \
  }

SHAPE(8, 4, 4, 5, 6, 7, 8, 9, 10, 11)
SHAPE(16, 8, 8, 9, 10, 11, 12, 13, 14, 15)
SHAPE(32, 16, 16, 17, 18, 19, 20, 21, 22, 23)
SHAPE(64, 32, 32, 33, 34, 35, 36, 37, 38, 39)
SHAPE(128, 64, 64, 65, 66, 67, 68, 69, 70, 71)
SHAPE(136, 68, 68, 69, 70, 71, 72, 73, 74, 75)
SHAPE(256, 128, 128, 129, 130, 131, 132, 133, 134, 135)
#undef SHAPE
