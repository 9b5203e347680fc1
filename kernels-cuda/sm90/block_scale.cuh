// The scale of a block of E4M3 codes, and its inverse. They have the bits of `scale_for` and of `1 / scale`,
// without the branches that a division has for operands that cannot occur here.
#pragma once

#include "common.cuh"

namespace sm90 {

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
};

}  // namespace sm90
