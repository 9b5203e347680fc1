// The instructions that turn codes into BF16, and the order of k that they leave.
//
// BF16 has E8M0's range and more bits than any code, so an MX code times its scale is exact unless it
// overflows FP32 too, or has bits below 2^-133, which only FP8 codes with a scale under 2^-124 do.
#pragma once

#include "common/prelude.cuh"

namespace nv {

// The cheapest decoding pairs up codes that are half a word apart, which reorders k within each 32.
// A sum does not care, so the activations are stored in the same order: this is the place of `k`.
DEVICE int mx_place(int k, bool fp4) {
  return fp4 ? k / 32 * 32 + k % 4 * 8 + k % 32 / 4 : k / 16 * 16 + k % 2 * 8 + k % 16 / 2;
}

// The same for any decoder's order. `LaneDecoder` also gives each lane a run of 32, which reorders each 128.
DEVICE int decoded_place(int k, int order) {
  if (order == ORDER_PLAIN) return k;
  if (order != ORDER_LANES) return mx_place(k, order == ORDER_FP4);
  const int run = k / 32 % 4, block = k / 8 % 4 ^ run % 2 * 2;
  return k / 128 * 128 + block * 32 + k % 4 * 8 + run * 2 + k / 4 % 2;
}

// Returns a pair whose halves are both the same half of `pair`. An instruction that reads it does this for free.
DEVICE u32 both_of(u32 pair, int half) {
  u32 both;
  if (half == 0) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(both) : "r"(pair));
  else asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(both) : "r"(pair));
  return both;
}

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Before Hopper, BF16 has only the fused instruction.
#if __CUDA_ARCH__ >= 900
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#else
DEVICE u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs(a, b, 0x80008000); }
#endif

// A code's bits, moved to the low end of BF16's exponent, are its value over 2 to this power,
// subnormal codes included.
template <bool FP4> constexpr u32 SHORTFALL = FP4 ? 126 : 120;
constexpr u32 EXPONENT_STEP = 0x00800080;

// Sets the top bit of each of four scales whose product with the shortfall is not finite: those over 2
// for FP4, and over 128 for FP8. Trained weights have none. The other bits mean nothing.
template <bool FP4> DEVICE u32 large_scales(u32 bytes) { return ((bytes & 0x7F7F7F7F) + (SHORTFALL<FP4> + 1) * 0x01010101) & bytes; }
constexpr u32 TOP_BITS = 0x80808080;

// The four scales of one row's 128 codes. Making up the shortfall and scaling take a multiply each,
// unless the scales are SMALL enough for the product of the two factors to be finite.
template <bool FP4, bool SMALL> struct RowScales {
  u32 pairs[2];  // blocks 0 and 2, then 1 and 3

  static DEVICE RowScales of(u32 bytes) {
    RowScales scales = {{bytes << 7 & 0x7F807F80, bytes >> 1 & 0x7F807F80}};
#pragma unroll
    for (u32& pair : scales.pairs) {
      if constexpr (SMALL) pair += SHORTFALL<FP4> * EXPONENT_STEP;
      // As exponents alone, 255 is infinity and 0 is zero. They mean NaN and 2^-127.
      else asm("fma.rn.bf16x2 %0, %0, %1, %0; max.NaN.bf16x2 %0, %0, %2;" : "+r"(pair) : "r"(0), "r"(0x00400040));
    }
    return scales;
  }

  DEVICE u32 apply(u32 moved_codes, int block) const {
    const u32 scale = both_of(pairs[block % 2], block / 2);
    if (!SMALL) moved_codes = multiply_pairs(moved_codes, (127 + SHORTFALL<FP4>) * EXPONENT_STEP);
    return multiply_pairs(moved_codes, scale);
  }
};

// Nibbles `pair` and `pair + 4`. Their signs have to end up six bits further from their magnitudes. One bitwise select
// does that for two pairs at once, and the compiler shares it between them.
DEVICE u32 move_e2m1(u32 word, int pair) {
  u32 spread;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(spread) : "r"(pair < 2 ? word << 6 : word), "r"(pair < 2 ? word : word >> 6), "r"(pair < 2 ? 0x22002200 : 0x88008800));
  return spread << (pair < 2 ? 6 - 4 * pair : 12 - 4 * pair) & 0x81C081C0;
}

// Bytes `pair` and `pair + 2`. NaN comes out as 480, so callers check `e4m3_nans`.
DEVICE u32 move_e4m3(u32 word, int pair) {
  // Each byte is extended with its sign, so that one shift leaves both parts in their places.
  u32 extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(0xA280 + 0x1111 * pair));
  return extended * 16 & 0x87F087F0;
}

// Adding 1 flips the top bit of a byte that is NaN. It carries only out of those, so a top bit is set
// here exactly if the word has one. The other bits mean nothing.
DEVICE u32 e4m3_nans(u32 word) { return (word + 0x01010101) ^ word; }

// Decodes one MX block of one of a lane's two rows, into its part of the first operand for each 16 of k. `loaded` is
// from ldmatrix, and has a word of both rows in each of two runs of 16 bytes: two blocks of FP4, or one of FP8.
template <bool FP4, bool SMALL>
DEVICE void decode_row(u32 (&steps)[2][4], const u32 (&loaded)[4], int row, int block, const RowScales<FP4, SMALL>& scales, u32& nans) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const u32 word = loaded[2 * (FP4 ? block % 2 : pair / 2) + row];
    steps[pair / 2][pair % 2 * 2 + row] = scales.apply(FP4 ? move_e2m1(word, pair) : move_e4m3(word, pair % 2), block);
    if (!FP4 && pair % 2 == 0) nans |= e4m3_nans(word);
  }
}

// By a whole warp that holds 8 adjacent values in each lane: returns them as BF16, in decoded order.
DEVICE uint4 to_decoded_order(const float (&values)[8], int order, uint4 (&warp_scratch)[WAVE]) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i)
    reinterpret_cast<u16*>(warp_scratch)[decoded_place(8 * lane_index() + i, order)] = u16(round_to_bf16(values[i], 0));
  __syncwarp();
  return warp_scratch[lane_index()];
}

}  // namespace nv
