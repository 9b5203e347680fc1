// Number conversions that the GPU has instructions for, and the host may not.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "instructions.h"

namespace {

// The values of a float format with no infinities, from its bit layout.
template <int EXPONENT_BITS, int MANTISSA_BITS> auto values_of() {
  constexpr int MAGNITUDES = 1 << (EXPONENT_BITS + MANTISSA_BITS), ONE = 1 << MANTISSA_BITS;
  constexpr int BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
  std::array<float, 2 * MAGNITUDES> values;
  for (int code = 0; code < MAGNITUDES; ++code) {
    const int exponent = code / ONE, significand = code % ONE + (exponent ? ONE : 0);
    values[code] = std::ldexp(significand, std::max(exponent, 1) - BIAS - MANTISSA_BITS);
    // Only FP8 has a NaN.
    if (code == 0x7F) values[code] = NAN;
    values[MAGNITUDES + code] = -values[code];
  }
  return values;
}

const auto E4M3 = values_of<4, 3>();
const auto E2M1 = values_of<2, 1>();

// Rounds to nearest, ties to even. What would round beyond 448 becomes NaN: it does not saturate.
int e4m3_code(float value) {
  const float magnitude = std::fabs(value);
  const int sign = std::signbit(value) << 7;
  if (!(magnitude <= 464)) return sign | 0x7F;
  const int above = std::lower_bound(&E4M3[1], &E4M3[0x7E], magnitude) - &E4M3[0];
  const float middle = (E4M3[above - 1] + E4M3[above]) / 2;
  return sign | (magnitude < middle || (magnitude == middle && above % 2) ? above - 1 : above);
}

}  // namespace

float model::e4m3_value(unsigned char code) { return E4M3[code]; }
float model::e2m1_value(unsigned char code) { return E2M1[code & 15]; }

int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool high) {
  const unsigned pair = e4m3_code(first) | e4m3_code(second) << 8;
  return high ? (old & 0xFFFF) | pair << 16 : (old & ~0xFFFF) | pair;
}

// The compiler calls this to round to BF16. Older runtime libraries lack it.
extern "C" __bf16 __truncsfbf2(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = std::isnan(value) ? bits | 1 << 22 : bits + 0x7FFF + (bits >> 16 & 1);
  return std::bit_cast<__bf16>(uint16_t(rounded >> 16));
}
