// A warp's product of 16 rows of weights and one row of floats, over 256 of k.
//
// One row would leave seven of the instruction's eight columns idle. So of each 128 of k, column c is
// given the cth 16 and zeros elsewhere, which sums each MX block apart: scales are applied to FP32
// sums, and never to codes.
#pragma once

#include "common/block_scale.cuh"
#include "common/gemv.cuh"

#include "params/nv/layer.h"

namespace nv {

enum class Format { FP8, MXFP8, MXFP4 };

constexpr int DOT_K = WAVE * PACK, DOT_BLOCKS = DOT_K / SCALED_K;

// Nibbles `pair` and `pair + 4`, at the low end of F16's exponent, where they are 2^-14 of their value.
DEVICE u32 e2m1_pair(u32 word, int pair) {
  const u32 magnitudes = pair % 2 ? word >> 3 : word << 1, signs = pair % 2 ? word : word << 4;
  u32 bytes;
  asm("lop3.b32 %0, %1, %2, 0x0E0E0E0E, 0xE4;" : "=r"(bytes) : "r"(magnitudes), "r"(signs));
  return (pair < 2 ? bytes << 8 : bytes) & 0x8E008E00;
}
constexpr float E2M1_SHORTFALL = 0x1p14f;

DEVICE float mx_scale(u32 byte) {
  // The smallest is a subnormal float, and the largest is NaN and not infinity.
  const float scale = float_of(larger(byte << 23, 1u << 22));
  return fmaf(scale, 0, scale);
}

// The floats of one warp, scaled into F16's range, and then zeros for the idle columns.
struct DotInput {
  uint4 halves[WAVE + 2];

  DEVICE void init() {
    if (lane_index() < 2) halves[WAVE + lane_index()] = {};
  }

  // Takes each lane's 8 adjacent values, and returns their scale. They are rounded to E4M3 if ROUND.
  template <Format F, bool ROUND> DEVICE float fill(Floats values, u32 scale_rule) {
    float scale;
    if constexpr (F == Format::FP8) {
      const BlockScale of_block(largest_bits<SCALED_K / PACK>(values.of), scale_rule);
      scale = of_block.scale;
#pragma unroll
      for (float& value : values.of) value *= of_block.inverse;
    } else {
      const u32 largest = largest_bits<MX_BLOCK / PACK>(values.of), byte = (larger(largest, scale_rule) - scale_rule) >> 23;
      scale = mx_scale(largest < INFINITY_BITS ? byte : NAN_SCALE);
#pragma unroll
      for (float& value : values.of) value *= float_of((2 * ONE_SCALE - byte) << 23);
    }
    const auto pair = [&](int i) {
      const float first = values.of[F == Format::MXFP4 ? i : 2 * i], second = values.of[F == Format::MXFP4 ? i + 4 : 2 * i + 1];
      return ROUND ? e4m3_pair(round_to_e4m3(first, second), 0) : round_to_f16(first, second);
    };
    __syncwarp();
    halves[lane_index()] = {pair(0), pair(1), pair(2), pair(3)};
    __syncwarp();
    return F == Format::MXFP4 ? scale * E2M1_SHORTFALL : scale;
  }
};

// Of each 128 of k, a lane has two of the eight runs of 16 codes in each of its two rows.
template <Format F> DEVICE u32 place_of(int run) { return F == Format::MXFP4 ? 2 * lane_quarter() + run : 4 * run + lane_quarter(); }

// Where a lane's share of 16 rows starts, in the first expert. Shuffled codes lie in tiles of 16 rows
// by 16 bytes, and their scales in tiles of 32 rows by 4 bytes.
template <Format F> struct DotRows {
  // From one code to that of the next k, on average.
  static constexpr int STEP = F == Format::FP8 ? 1 : F == Format::MXFP8 ? 16 : 8;

  const WeightPlanes& all;
  const u8 *codes, *scales;

  DEVICE DotRows(const WeightPlanes& all, u32 first_row) : all(all) {
    codes = locate(all.codes, 0, first_row) + lane_row() * row_stride() + 16 * place_of<F>(0) * STEP;
    if constexpr (F == Format::FP8) scales = reinterpret_cast<const u8*>(all.scales.first + first_row / SCALED_K * all.scales.row_stride);
    else scales = locate(all.mx_scales, 0, first_row / 32 * 32) + first_row % 32 * 4 + lane_index();
  }

  DEVICE i64 row_stride() const { return F == Format::FP8 ? all.codes.row_stride : 16; }
};

template <Format F> class DotWeights {
  static constexpr bool FP4 = F == Format::MXFP4;
  static constexpr int LOADS = FP4 ? 1 : 2;

  uint4 codes[DOT_BLOCKS][2][LOADS] = {};
  u32 scales[DOT_BLOCKS][2] = {};

 public:
  // Only `left` of k exist from `first_k` on. The rest are zero, and are not read.
  DEVICE void load(const DotRows<F>& rows, u32 expert, u32 first_k, int left) {
    const WeightPlanes& all = rows.all;
    const u8* first = rows.codes + expert * all.codes.group_stride + u64(first_k) * rows.STEP;
#pragma unroll
    for (int i = 0; i < DOT_BLOCKS * LOADS * 2; ++i) {
      const int block = i / 2 / LOADS, run = i / 2 % LOADS, half = i % 2, k = block * SCALED_K + 64 * run;
      load_streaming(codes[block][half][run], first + half * 8 * rows.row_stride() + k * rows.STEP, k < left - int(16 * place_of<F>(0)));
    }
#pragma unroll
    for (int block = 0; block < DOT_BLOCKS; ++block) {
      if constexpr (F == Format::FP8) {
        const u32* line = reinterpret_cast<const u32*>(rows.scales) + expert * all.scales.group_stride;
        const u32* scale = line + (first_k / SCALED_K + block) * all.scales.block_stride;
        scales[block][0] = scales[block][1] = block * SCALED_K < left ? *scale : 0;
      } else {
        const u8* scale = rows.scales + expert * all.mx_scales.group_stride + first_k + block * SCALED_K;
        const bool exists = block * SCALED_K < left - MX_BLOCK * lane_quarter();
#pragma unroll
        for (int half = 0; half < 2; ++half) scales[block][half] = exists ? scale[32 * half] : 0;
      }
    }
  }

  // `sums` are of the lane's two rows and its quarter of k. `scale` is what `fill` returned.
  DEVICE void add_product(float (&sums)[2], const DotInput& input, float scale) const {
#pragma unroll
    for (int block = 0; block < DOT_BLOCKS; ++block) {
      float partial[4] = {};
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const uint4* given = input.halves + (lane_row() == place_of<F>(run) ? 16 * block + 2 * lane_row() : WAVE);
        const uint4 values[2] = {given[0], given[1]};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto pair = [&](int half, int j) {
            if constexpr (FP4) return e2m1_pair(word_of(codes[block][half][0], 2 * run + i / 2), i % 2 * 2 + j);
            else return e4m3_pair(word_of(codes[block][half][run], i), j);
          };
          mma_f16(partial, {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}, word_of(values[i / 2], i % 2 * 2),
                  word_of(values[i / 2], i % 2 * 2 + 1));
        }
      }
      const float of_input = wave_read(scale, 16 * block + 4 * lane_quarter());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float of_weights = F == Format::FP8 ? float_of(scales[block][half]) : mx_scale(scales[block][half]);
        sums[half] = fmaf((partial[2 * half] + partial[2 * half + 1]) * of_input, of_weights, sums[half]);
      }
    }
  }
};

}  // namespace nv
