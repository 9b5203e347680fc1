// Turning a pack of floats into E4M3 codes.
#pragma once

#include "fp8_scale.cuh"
#include "packs.cuh"

// As integers, magnitudes keep their order, and NaN is above infinity.
DEVICE u32 magnitude_bits(float value) { return bits_of(value) & ~SIGN_BIT; }

// Where the inverse of the scale is NaN, the code is 0x7F, whatever the vendor makes of a NaN.
template <int INVERSES> DEVICE Pack<1> encode(Floats values, const float (&inverses)[INVERSES]) {
  Pack<1> codes = {};
  u32 not_finite[2] = {};
#pragma unroll
  for (int i = 0; i < PACK; i += 2) {
    const float first = inverses[i % INVERSES], second = inverses[(i + 1) % INVERSES];
    codes.words[i / 4] |= u32(round_to_e4m3(values.of[i] * first, values.of[i + 1] * second)) << i % 4 * 8;
    not_finite[i / 4] |= ((first != first ? 0xFFu : 0) | (second != second ? 0xFF00u : 0)) << i % 4 * 8;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) codes.words[i] = (codes.words[i] & ~not_finite[i]) | (0x7F7F7F7F & not_finite[i]);
  return codes;
}
