// A warp's product of 16 rows of weights and one row of floats, over 256 of k.
//
// One row would leave seven of the instruction's eight columns idle. So of each 128 of k, column c is
// given the cth 16 and zeros elsewhere, which sums each MX block apart: scales are applied to FP32
// sums, and never to codes.
#pragma once

#include "common/block_scale.cuh"
#include "common/decode_codes.cuh"
#include "common/gemv.cuh"
#include "common/mixed_layout.cuh"

#include "params/nv/layer.h"

namespace nv {

enum class Format { FP8, MXFP8, MXFP4, BF16, FP8_ROW, NVFP4, INT4 };

template <Format F> constexpr bool IS_MX = F == Format::MXFP8 || F == Format::MXFP4;
template <Format F> constexpr bool IS_WEIGHT_ONLY = F != Format::FP8 && !IS_MX<F>;
template <Format F> constexpr bool IS_E2M1 = F == Format::MXFP4 || F == Format::NVFP4;
template <Format F> constexpr int BITS = F == Format::BF16 ? 16 : IS_E2M1<F> || F == Format::INT4 ? 4 : 8;

constexpr int DOT_K = WAVE * PACK, DOT_BLOCKS = DOT_K / SCALED_K;

// Nibbles `pair` and `pair + 4`, at the low end of F16's exponent, where they are 2^-14 of their value.
DEVICE u32 e2m1_pair(u32 word, int pair) {
  const u32 magnitudes = pair % 2 ? word >> 3 : word << 1, signs = pair % 2 ? word : word << 4;
  u32 bytes;
  asm("lop3.b32 %0, %1, %2, 0x0E0E0E0E, 0xE4;" : "=r"(bytes) : "r"(magnitudes), "r"(signs));
  return (pair < 2 ? bytes << 8 : bytes) & 0x8E008E00;
}
constexpr float E2M1_SHORTFALL = 0x1p14f;

// Bytes `2 * pair` and the next, for a card that cannot convert them. At the low end of F16's exponent they are 2^-8
// of their value. NaN comes out as a number, so the caller checks `e4m3_nans`.
DEVICE u32 moved_e4m3_pair(u32 word, int pair) {
  u32 extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(0x9180 + 0x2222 * pair));
  return extended * 128 & 0xBF80BF80;
}

// The same nibbles as in `e2m1_pair`, less their zero point. With its sign bit flipped, a code in the low bits of 1024 makes 1032 plus its value.
DEVICE u32 int4_pair(u32 word, int pair, u32 offsets) {
  u32 values;
  asm("lop3.b32 %0, %1, 0x000F000F, %2, 0x6A; add.rn.f16x2 %0, %0, %3;" : "=&r"(values) : "r"(word >> 4 * pair), "r"(0x64086408), "r"(offsets));
  return values;
}
DEVICE u32 int4_offsets(int zero_point) { return round_to_f16(-1032 - zero_point, -1032 - zero_point); }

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

  // Takes each lane's 8 adjacent values, and returns their scale. For weight-only formats they are rounded to BF16,
  // and otherwise to E4M3 if ROUND.
  template <Format F, bool ROUND> DEVICE float fill(Floats values, u32 scale_rule) {
    if constexpr (IS_WEIGHT_ONLY<F>) values = widen<KIND_BF16>(round_to<KIND_BF16>(values));
    float scale = 1;
    if constexpr (F == Format::FP8) {
      const BlockScale of_block(largest_bits<SCALED_K / PACK>(values.of), scale_rule);
      scale = of_block.scale;
#pragma unroll
      for (float& value : values.of) value *= of_block.inverse;
    } else if constexpr (F != Format::BF16) {
      const u32 largest = largest_bits<MX_BLOCK / PACK>(values.of), byte = (larger(largest, scale_rule) - scale_rule) >> 23;
      scale = mx_scale(largest < INFINITY_BITS ? byte : NAN_SCALE);
#pragma unroll
      for (float& value : values.of) value *= float_of((2 * ONE_SCALE - byte) << 23);
    }
    const auto pair = [&](int i) {
      const float first = values.of[BITS<F> == 4 ? i : 2 * i], second = values.of[BITS<F> == 4 ? i + 4 : 2 * i + 1];
      if (F == Format::BF16) return round_to_bf16(first, second);
      return ROUND && !IS_WEIGHT_ONLY<F> ? e4m3_pair(round_to_e4m3(first, second), 0) : round_to_f16(first, second);
    };
    __syncwarp();
    halves[lane_index()] = {pair(0), pair(1), pair(2), pair(3)};
    __syncwarp();
    return IS_E2M1<F> ? scale * E2M1_SHORTFALL : scale;
  }
};

// Of each 128 of k, a lane has two of the eight runs of 16 codes in each of its two rows.
template <Format F> DEVICE u32 place_of(int run) { return BITS<F> == 4 ? 2 * lane_quarter() + run : 4 * run + lane_quarter(); }

// Where a lane's share of 16 rows starts, in the first expert. Shuffled codes lie in tiles of 16 rows
// by 16 bytes, and their scales in tiles of 32 rows by 4 bytes.
template <Format F> struct DotRows {
  const WeightPlanes& all;
  const GroupScales& groups;
  const u8 *codes, *scales;
  u32 row;

  DEVICE DotRows(const WeightPlanes& all, const GroupScales& groups, u32 first_row) : all(all), groups(groups), row(first_row + lane_row()) {
    codes = locate(all.codes, 0, first_row) + lane_row() * row_stride() + (F == Format::BF16 ? 16 * lane_quarter() : bytes_to(16 * place_of<F>(0)));
    if constexpr (F == Format::FP8) scales = reinterpret_cast<const u8*>(all.scales.first + first_row / SCALED_K * all.scales.row_stride);
    if constexpr (IS_MX<F>) scales = locate(all.mx_scales, 0, first_row / 32 * 32) + first_row % 32 * 4 + lane_index();
  }

  DEVICE i64 row_stride() const { return IS_MX<F> ? 16 : all.codes.row_stride; }
  // From a row's first code to the run of 16 bytes that starts at `k`.
  static DEVICE u64 bytes_to(u32 k) { return u64(k) * (IS_MX<F> ? 16 : 1) * BITS<F> / 8; }
};

template <Format F> class DotWeights {
  static constexpr bool FP4 = BITS<F> == 4, MOVES_E4M3 = !FP4 && __CUDA_ARCH__ < 890;
  static constexpr int LOADS = FP4 ? 1 : 2;

  uint4 codes[DOT_BLOCKS][2][LOADS] = {};
  u32 scales[DOT_BLOCKS][2] = {};
  // NVFP4's scale for the matrix, or the kind of INT4's scales and their zero points.
  u32 of_matrix = 0;
  int zero_points[DOT_BLOCKS][2] = {};

  DEVICE void load_group_scales(const DotRows<F>& rows, u32 expert, u32 first_k, int left) {
    const GroupScales& of = rows.groups;
    if constexpr (F == Format::NVFP4) of_matrix = left > 0 ? bits_of(of.tensor_scales[expert]) : 0;
    if constexpr (F == Format::INT4) of_matrix = of.scales.kind;
#pragma unroll
    for (int i = 0; i < (F == Format::FP8_ROW ? 1 : DOT_BLOCKS) * 2; ++i) {
      const int block = i / 2, half = i % 2, row = rows.row + 8 * half;
      if (block * SCALED_K >= left - (FP4 ? MX_BLOCK * lane_quarter() : 0)) continue;
      const int index = FP4 ? index_of(of, first_k / MX_BLOCK + 4 * block + lane_quarter()) : 0;
      const u8* first = row_of(of.scales, row, expert);
      const bool is_f32 = !FP4 || (F == Format::INT4 && of.scales.kind == KIND_F32);
      scales[block][half] = is_f32 ? reinterpret_cast<const u32*>(first)[index] : reinterpret_cast<const u16*>(first)[index];
      if (F == Format::INT4 && of.zero_points.address) zero_points[block][half] = reinterpret_cast<const signed char*>(row_of(of.zero_points, row, expert))[index];
    }
  }

  // Scales the sums of the lane's two runs of 16 in one row, and adds them to `sum`.
  DEVICE float add_scaled(float sum, float first, float second, float of_input, u32 scale) const {
    if constexpr (F == Format::NVFP4) {
      float of_first, of_second;
      widen_e4m3(scale, of_first, of_second);
      return fmaf(fmaf(first, of_first, second * of_second) * of_input, float_of(of_matrix), sum);
    }
    float of_weights = IS_MX<F> ? mx_scale(scale) : float_of(scale);
    if (F == Format::INT4 && of_matrix != KIND_F32) of_weights = of_matrix == KIND_F16 ? widen_f16(scale) : float_of(scale << 16);
    return fmaf((first + second) * of_input, of_weights, sum);
  }

 public:
  // Only `left` of k exist from `first_k` on. The rest are zero, and are not read.
  DEVICE void load(const DotRows<F>& rows, u32 expert, u32 first_k, int left) {
    const WeightPlanes& all = rows.all;
    const u8* first = rows.codes + expert * all.codes.group_stride + rows.bytes_to(first_k);
#pragma unroll
    for (int i = 0; i < DOT_BLOCKS * LOADS * 2; ++i) {
      const int block = i / 2 / LOADS, run = i / 2 % LOADS, half = i % 2, k = block * SCALED_K + 64 * run;
      load_streaming(codes[block][half][run], first + half * 8 * rows.row_stride() + rows.bytes_to(k), k < left - int(16 * place_of<F>(0)));
    }
    if constexpr (IS_WEIGHT_ONLY<F>) load_group_scales(rows, expert, first_k, left);
#pragma unroll
    for (int block = 0; block < DOT_BLOCKS; ++block) {
      if constexpr (F == Format::FP8) {
        const u32* line = reinterpret_cast<const u32*>(rows.scales) + expert * all.scales.group_stride;
        const u32* scale = line + (first_k / SCALED_K + block) * all.scales.block_stride;
        scales[block][0] = scales[block][1] = block * SCALED_K < left ? *scale : 0;
      } else if constexpr (IS_MX<F>) {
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
      u32 nans[2] = {};
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const uint4* given = input.halves + (lane_row() == place_of<F>(run) ? 16 * block + 2 * lane_row() : WAVE);
        const uint4 values[2] = {given[0], given[1]};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto pair = [&](int half, int j) {
            const u32 word = word_of(codes[block][half][FP4 ? 0 : run], FP4 ? 2 * run + i / 2 : i);
            if constexpr (F == Format::INT4) return int4_pair(word, i % 2 * 2 + j, int4_offsets(zero_points[block][half]));
            else if constexpr (MOVES_E4M3) return nans[half] |= e4m3_nans(word), moved_e4m3_pair(word, j);
            else return FP4 ? e2m1_pair(word, i % 2 * 2 + j) : e4m3_pair(word, j);
          };
          mma_f16(partial, {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}, word_of(values[i / 2], i % 2 * 2),
                  word_of(values[i / 2], i % 2 * 2 + 1));
        }
      }
      if constexpr (MOVES_E4M3) {
#pragma unroll
        for (int i = 0; i < 4; ++i) partial[i] *= nans[i / 2] & TOP_BITS ? float_of(NAN_BITS) : 0x1p8f;
      }
      const float of_input = wave_read(scale, 16 * block + 4 * lane_quarter());
#pragma unroll
      for (int half = 0; half < 2; ++half)
        sums[half] = add_scaled(sums[half], partial[2 * half], partial[2 * half + 1], of_input, scales[F == Format::FP8_ROW ? 0 : block][half]);
    }
  }
};

// With no scales to keep apart, every column is given the whole row. A lane has 8 of each 32 of k.
template <> class DotWeights<Format::BF16> {
  uint4 values[DOT_K / 32][2] = {};

 public:
  DEVICE void load(const DotRows<Format::BF16>& rows, u32 expert, u32 first_k, int left) {
    const u8* first = rows.codes + expert * rows.all.codes.group_stride + rows.bytes_to(first_k);
#pragma unroll
    for (int i = 0; i < DOT_K / 16; ++i)
      load_streaming(values[i / 2][i % 2], first + i % 2 * 8 * rows.row_stride() + i / 2 * 64, i / 2 * 32 < left - PACK * lane_quarter());
  }

  DEVICE void add_product(float (&sums)[2], const DotInput& input, float scale) const {
    float partial[4] = {};
#pragma unroll
    for (int i = 0; i < DOT_K / 16; ++i) {
      const uint4 given = input.halves[i / 2 * 4 + lane_quarter()];
      const auto pair = [&](int half, int j) { return word_of(values[i / 2][half], i % 2 * 2 + j); };
      mma_bf16(partial, {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}, word_of(given, i % 2 * 2), word_of(given, i % 2 * 2 + 1));
    }
    if (lane_quarter() == 0) sums[0] = fmaf(partial[0], scale, sums[0]), sums[1] = fmaf(partial[2], scale, sums[1]);
  }
};

}  // namespace nv
