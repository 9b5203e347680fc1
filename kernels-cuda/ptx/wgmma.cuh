// WGMMA is the asynchronous matrix multiply of a whole warpgroup.
#pragma once

#include "ptx/copies.cuh"

namespace ptx {

// build/nvidia.rs generates `wgmma_e4m3` and `wgmma_bf16` for each width that a variant uses.
#include "params/wgmma.h"

// Returns the low word of the shared memory descriptor of a matrix whose rows are 128 bytes, in TMA's
// 128-byte swizzle. The high word is the same for all. Adding n moves the start by 16 n bytes.
DEVICE u32 smem_descriptor(const void* rows) { return (shared_address(rows) & 0x3ffff) / 16; }

// Keeps the compiler from moving uses of these registers across the asynchronous instructions.
template <int N> DEVICE void fence_operands(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N> DEVICE void fence_operands(u32 (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING = 0> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

}  // namespace ptx
