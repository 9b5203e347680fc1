// Folds MXFP4's block scales into E5M2 codes, exactly, in the registers that WGMMA takes its first operand from.
//
// E2M1's magnitudes run from 0.5 to 6 and have one mantissa bit, so all of them are normal E5M2 numbers after
// a multiplication by 2^-13 to 2^13. Blocks whose scales lie in a window of those 27 therefore become plain FP8,
// which leaves one factor for the whole row.
#pragma once

#include "common.cuh"

namespace nv {

// A lane decodes one whole MX block of each 128 of k, so that one table serves 32 weights. That reorders k. A sum
// does not care, so the activations are stored in the same order: this is the place of `k`.
DEVICE int folded_place(int k) { return k / 128 * 128 + k % 32 / 4 * 16 + k % 128 / 32 * 4 + k % 4; }

// Eight adjacent codes of a row, and the column at which they start.
struct CodeRun {
  uint2 codes;
  int column;
};

// By a whole warp, of which each 16 lanes hold a block of 128 codes. Lanes that are an MX block apart trade halves,
// which leaves each with eight codes that are adjacent in that order.
DEVICE CodeRun to_folded_order(CodeRun run) {
  const bool is_odd = run.column / 32 % 2;
  const u32 theirs = wave_read(is_odd ? run.codes.x : run.codes.y, lane_index() ^ 4);
  if (is_odd) return {{theirs, run.codes.y}, folded_place(run.column - 32 + 4)};
  return {{run.codes.x, theirs}, folded_place(run.column)};
}

DEVICE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

// The eight magnitudes of E2M1 times a power of two, as negative E5M2 codes.
struct FoldingTable {
  // The step of a window at which the power is 1.
  static constexpr int UNIT_STEP = 13;

  u32 low, high;

  static DEVICE FoldingTable at_step(u32 step) { return {0x8A888480 + step * 0x04040400, 0x92908E8C + step * 0x04040404}; }
  static DEVICE FoldingTable zeros() { return {0x80808080, 0x80808080}; }

  // Returns 0x40 in each byte. If ptxas knew that, it would move the constant to a new register for each use.
  static DEVICE u32 signs(u32 lane) { return permute_bytes(0x40404040, 0x40404040, lane % 8); }

  // Turns eight E2M1 codes into the E5M2 codes of the first four and of the last four.
  DEVICE void decode(u32 signs, u32 word, u32& first, u32& last) const {
    const u32 magnitudes = word & 0x77777777;
    first = decode_four(signs, word, magnitudes);
    // The dot product is a shift that leaves the ALU pipe to the permutations.
    last = decode_four(signs, __dp2a_lo(word, 0x100u, 0u), magnitudes >> 16);
  }

 private:
  // A selector whose top bit is set gives the sign of its byte, here zero. So only positive codes select 0x40.
  DEVICE u32 decode_four(u32 signs, u32 codes, u32 magnitudes) const {
    return permute_bytes(low, high, magnitudes) - 2 * permute_bytes(signs, signs, codes);
  }
};

// The windows of four rows of weights. Each starts at the smallest scale, and only ever rises.
struct ScaleWindows {
  static constexpr int STEPS = 27;
  // The steps that are left above the scale that a window rose for, so that it seldom has to rise again.
  static constexpr int HEADROOM = 10;

  u32 bytes = 0;  // Each is the lowest scale of a window.

  DEVICE int lowest(int index) const { return bytes >> 8 * index & 0xFF; }

  // Returns `scale - lowest(index)` in one instruction. It is STEPS or more outside the window.
  DEVICE u32 step_of(int index, int scale) const {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(scale) : "r"(bytes), "r"(0xFFu << 8 * index));
    return scale;
  }

  // A folded code stands for itself times the E8M0 scale with these bits.
  DEVICE int unit(int index) const { return lowest(index) + FoldingTable::UNIT_STEP; }

  // Raises a window to a finite scale that lies above it, and returns by how much. None comes to hold NaN.
  DEVICE int raise_to(int index, int scale) {
    const int highest = lowest(index) + STEPS - 1, rise = scale > highest ? smaller(scale + HEADROOM, 254) - highest : 0;
    bytes += u32(rise) << 8 * index;
    return rise;
  }
};

// Two factors whose product is 2^exponent, which may itself lie outside FP32's range.
DEVICE float2 split_power(int exponent) {
  return {float_of((127 + (exponent >> 1)) << 23), float_of((127 + exponent - (exponent >> 1)) << 23)};
}

}  // namespace nv
