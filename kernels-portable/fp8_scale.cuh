// The scale of a block of E4M3 codes: the twin of `Fp8Scales::for_block`.
#pragma once

#include "common.cuh"

// `largest` is the bits of the block's largest magnitude.
DEVICE float scale_for(u32 largest, bool power_of_two) {
  constexpr float E4M3_MAX = 448, SMALLEST_NORMAL = 0x1p-126f;
  if (largest >= INFINITY_BITS) return float_of(NAN_BITS);
  const float scale = larger(float_of(largest) / E4M3_MAX, SMALLEST_NORMAL);
  return power_of_two ? float_of((bits_of(scale) + 0x7FFFFF) & INFINITY_BITS) : scale;
}
