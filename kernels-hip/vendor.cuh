// All that a portable kernel may use of the machine. kernels-cuda/vendor.cuh documents it.
#pragma once

#include "target.cuh"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

constexpr int WAVE = 32;

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int lane_index() { return __builtin_amdgcn_workitem_id_x() % WAVE; }
DEVICE int wave_index() { return __builtin_amdgcn_workitem_id_x() / WAVE; }
DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_count() { return workgroup_count(); }

DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  s_barrier_signal();
  s_barrier_wait();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Kernels of a stream never overlap here, but this is the place before every first access.
DEVICE void pdl_launch_and_wait() { open_vector_memory(); }

DEVICE u32 wave_ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }

template <class T> DEVICE T wave_read(T value, int lane) {
  struct Words {
    int of[sizeof(T) / 4];
  } words = __builtin_bit_cast(Words, value);
#pragma unroll
  for (int& word : words.of) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  return __builtin_bit_cast(T, words);
}

DEVICE int count_ones(u32 bits) { return __builtin_popcount(bits); }

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

DEVICE float exponential(float x) { return __builtin_expf(x); }
DEVICE float square_root(float x) { return __builtin_sqrtf(x); }
DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float reciprocal_estimate(float x) { return __builtin_amdgcn_rcpf(x); }

template <class Half> DEVICE u32 round_pair(float first, float second) {
  // Or else clang rounds a product in one instruction that adds +0 to it, which loses a zero's sign.
  pin_to_vgpr(first), pin_to_vgpr(second);
  return __builtin_bit_cast(u32, Vector<Half, 2>{Half(first), Half(second)});
}
DEVICE u32 round_to_bf16(float first, float second) { return round_pair<__bf16>(first, second); }
DEVICE u32 round_to_f16(float first, float second) { return round_pair<_Float16>(first, second); }
DEVICE u16 round_to_e4m3(float first, float second) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(first, second, 0, false);
}
DEVICE float widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE void widen_e4m3(u16 pair, float& first, float& second) {
  const Vector<float, 2> values = __builtin_amdgcn_cvt_pk_f32_fp8(pair, false);
  first = values[0];
  second = values[1];
}

DEVICE int product_run_row(int) { return lane_index() % 16; }
DEVICE int product_run_column(int run) { return 16 * run + lane_index() / 16 * 8; }
DEVICE int product_sum_row(int sum) { return lane_index() / 16 * 8 + sum; }
DEVICE int product_sum_column(int) { return lane_index() % 16; }
DEVICE void wave_add_product(float (&sums)[8], const u32 (&a)[2][4], const u32 (&b)[2][4]) {
  using Runs = Vector<__bf16, 16>;
  const Vector<float, 8> total = __builtin_amdgcn_wmma_f32_16x16x32_bf16(
      false, __builtin_bit_cast(Runs, a), false, __builtin_bit_cast(Runs, b), 0,
      __builtin_bit_cast(Vector<float, 8>, sums), false, false);
#pragma unroll
  for (int sum = 0; sum < 8; ++sum) sums[sum] = total[sum];
}
