// Small helpers built on vendor.cuh.
#pragma once

#include "vendor.cuh"

#ifndef RESIDENT_KERNEL
#define RESIDENT_KERNEL(threads, blocks) KERNEL(threads)
#endif

template <class T> DEVICE constexpr T smaller(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE constexpr T larger(T a, T b) { return a < b ? b : a; }
template <class T> DEVICE constexpr T clamp(T x, T low, T high) { return smaller(larger(x, low), high); }
template <class T> DEVICE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

// The sum over this lane and the lanes before it.
template <class T> DEVICE T wave_prefix_sum(T value) {
  const int lane = lane_index();
#pragma unroll
  for (int distance = 1; distance < WAVE; distance *= 2) {
    const T before = wave_read(value, (lane - distance) & (WAVE - 1));
    if (lane >= distance) value += before;
  }
  return value;
}

// Combines the values of each aligned set of LANES lanes. All of them get the same result.
template <int LANES = WAVE, class T, class Join> DEVICE T wave_reduce(T value, Join join) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = join(value, wave_read(value, lane_index() ^ distance));
  return value;
}

template <int LANES = WAVE, class T> DEVICE T wave_max(T value) {
  return wave_reduce<LANES>(value, [](T a, T b) { return larger(a, b); });
}

constexpr u32 SIGN_BIT = 0x80000000, INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000;

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
