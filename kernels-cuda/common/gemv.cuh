// What the GEMV kernels share. They serve decoding, with so few rows that only the reading of the weights counts.
// A block takes 16 rows of weights. Its warps divide k and load straight into registers, so there is no
// pipeline to set up. Codes are widened to F16, which is exact.
#pragma once

#include "activation.cuh"
#include "mx_block.cuh"
#include "common/epilogue.cuh"

namespace nv {

constexpr int GEMV_WARPS = GEMV_THREADS / WAVE;
// The codes that a scale of block FP8 covers along k.
constexpr int SCALED_K = 128;

// A lane's place in the operands of `mma_f16`: its row or column, and its quarter of k.
DEVICE int lane_row() { return lane_index() / 4; }
DEVICE int lane_quarter() { return lane_index() % 4; }

DEVICE u32 word_of(const uint4& words, int index) {
  const u32 all[4] = {words.x, words.y, words.z, words.w};
  return all[index];
}

// Two of a word's four E4M3 codes.
DEVICE u32 e4m3_pair(u32 word, int pair) { return e4m3_to_f16(u16(word >> 16 * pair)); }

// With one activation for each thread, these kernels can afford the formulas that a tiled epilogue cannot.
DEVICE float activate_any(const Activation& coefficients, const Formula& other, float gate, float up) {
  return other.kind == FORMULA_NONE ? activate_quickly(coefficients, gate, up) : activate_other(other, gate, up);
}

// Adds up the warps' values in a fixed order. Each warp fills `of[warp]` before `total` is called.
template <int COUNT> struct WarpSums {
  float of[GEMV_WARPS][COUNT];

  DEVICE float total(int index) const {
    float sum = of[0][index];
#pragma unroll
    for (int warp = 1; warp < GEMV_WARPS; ++warp) sum += of[warp][index];
    return sum;
  }
};

}  // namespace nv
