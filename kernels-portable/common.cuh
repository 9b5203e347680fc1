// Small helpers built on vendor.cuh.
#pragma once

#include "vendor.cuh"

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
