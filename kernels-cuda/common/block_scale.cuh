// Finds the scale of a block of values that are to be quantized to E4M3.
#pragma once

#include "common.cuh"

namespace nv {

// Returns the larger magnitude, or NaN if either is.
DEVICE float larger_magnitude(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
}

// Returns the bits of the largest magnitude that this many adjacent lanes hold.
template <int LANES, int N> DEVICE u32 largest_bits(const float (&values)[N]) {
  float largest = 0;
#pragma unroll
  for (float value : values) largest = larger_magnitude(largest, value);
  return wave_max<LANES>(bits_of(largest));
}

// The scale and its inverse have the bits of `scale_for` and of `1 / scale`. They are computed without the
// branches that a division has for operands that cannot occur here.
struct BlockScale {
  float scale, inverse;

  // `largest` is the bits of the block's largest magnitude.
  DEVICE BlockScale(u32 largest, bool power_of_two) {
    constexpr float E4M3_MAX = 448, SMALLEST_NORMAL = 0x1p-126f;
    const float estimate = __fmul_rn(float_of(largest), 1 / E4M3_MAX);
    scale = larger(fmaf(fmaf(estimate, -E4M3_MAX, float_of(largest)), 1 / E4M3_MAX, estimate), SMALLEST_NORMAL);
    if (power_of_two) scale = float_of((bits_of(scale) + 0x7FFFFF) & INFINITY_BITS);
    if (largest >= INFINITY_BITS) scale = float_of(NAN_BITS);
    inverse = reciprocal_estimate(scale);
    inverse = fmaf(inverse, fmaf(inverse, -scale, 1), inverse);
  }

  // Returns the E4M3 codes of 8 values of the block.
  DEVICE uint2 encode(const float (&values)[8]) const {
    const auto pair = [&](int i) { return u32(round_to_e4m3(values[i] * inverse, values[i + 1] * inverse)); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }
};

}  // namespace nv
