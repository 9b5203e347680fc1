// All that a portable kernel may use of the machine. Each vendor has a file of this name.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
// Optional. Says how many blocks are to share a multiprocessor; left to guess, the compiler aims for
// more, and gets there by spilling and by issuing fewer loads at a time.
#define RESIDENT_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__

constexpr int WAVE = 32;

// Blocks have one dimension.
DEVICE int thread_index() { return threadIdx.x; }
DEVICE int lane_index() { return threadIdx.x % WAVE; }
DEVICE int wave_index() { return threadIdx.x / WAVE; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }

// Every thread calls this before it touches global memory. Under programmatic dependent launch (PDL) a kernel
// starts while the previous one is still running, so this waits for that one, and lets the next one start.
DEVICE void pdl_launch_and_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Every lane of the wave takes part in these.
DEVICE u32 wave_ballot(bool vote) { return __ballot_sync(~0u, vote); }
template <class T> DEVICE T wave_read(T value, int lane) { return __shfl_sync(~0u, value, lane); }

DEVICE int count_ones(u32 bits) { return __popc(bits); }

// Each is within 2 ulp. `/` is correctly rounded, and no operation but the estimate flushes subnormals.
DEVICE float exponential(float x) { return expf(x); }
DEVICE float square_root(float x) { return sqrtf(x); }
DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float reciprocal_estimate(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two values rounded to nearest even, the first in the low bits.
DEVICE u32 round_to_bf16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
DEVICE u32 round_to_f16(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
// The result is defined only for magnitudes below 464, so a vendor need not saturate.
DEVICE u16 round_to_e4m3(float first, float second) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
#else
  // Adding a power of two whose last bit is one step of E4M3 does the rounding, and counts the steps.
  const auto code = [](float value) -> u32 {
    const float magnitude = fminf(fabsf(value), 448);
    const u32 binade = __float_as_uint(fmaxf(magnitude, 0x1p-6f)) & 0x7F800000;
    const u32 steps = __float_as_uint(magnitude + __uint_as_float(binade + (20 << 23))) & 0x1F;
    return value != value ? 0x7F : (binade >> 20) - 8 * (127 - 6) + steps | __float_as_uint(value) >> 24 & 0x80;
  };
  return code(first) | code(second) << 8;
#endif
}
DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
// This one is NVIDIA's alone.
DEVICE u32 e4m3_to_f16(u16 pair) {
  u32 halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#else
  // At the low end of F16's exponent a code is 2^-8 of its value. Adding 1 to a NaN's carries into the exponent's top.
  const u32 spread = __byte_perm(pair, 0, 0x1404), magnitudes = spread >> 1 & 0x3F803F80;
  halves = spread & 0x80008000 | magnitudes | magnitudes + 0x00800080 & 0x40004000;
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5C005C00));
#endif
  return halves;
}
DEVICE void widen_e4m3(u16 pair, float& first, float& second) {
  const u32 halves = e4m3_to_f16(pair);
  first = widen_f16(u16(halves));
  second = widen_f16(u16(halves >> 16));
}

// A wave adds a * b^T to 16x16 sums, where a and b are 16x32 tiles of BF16. Of each tile a lane holds
// two runs of 8 adjacent values, as they lie in memory. The vendor says which runs and which sums.
DEVICE int product_run_row(int run) { return lane_index() / 4 + 8 * run; }
DEVICE int product_run_column(int) { return lane_index() % 4 * 8; }
DEVICE int product_sum_row(int sum) { return lane_index() / 4 + sum / 2 % 2 * 8; }
DEVICE int product_sum_column(int sum) { return lane_index() % 4 * 2 + sum % 2 + sum / 4 * 8; }
DEVICE void wave_add_product(float (&sums)[8], const u32 (&a)[2][4], const u32 (&b)[2][4]) {
  // The instruction pairs the columns differently, but alike in a and b, which leaves the same sum.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int word = i / 2 * 2, run = i % 2;
    float* c = sums + 4 * run;
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0][word]), "r"(a[1][word]), "r"(a[0][word + 1]), "r"(a[1][word + 1]),
          "r"(b[run][word]), "r"(b[run][word + 1]));
  }
}
