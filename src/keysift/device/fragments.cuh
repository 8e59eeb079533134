// A warp moves four 8 x 8 matrices of 16-bit values between shared memory and the tensor cores' register layout.
// Lane l names row l % 8 of matrix l / 8, and holds in word i the pair at row l / 4, column 2 * (l % 4) of matrix i.
#pragma once
#include "device/async.cuh"

// A constant `offset` stays one, where the compiler would give each sum of a pointer and a constant a register.
template <bool TRANSPOSE = false>
DEVICE void load_matrices(u32* words, const void* row, int offset = 0) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row) + offset)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row) + offset)
                 : "memory");
}

template <bool TRANSPOSE = false>
DEVICE void store_matrices(void* row, const u32* words) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}
