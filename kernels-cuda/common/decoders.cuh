// One decoder for each weight format. It turns a stage's codes into BF16, in the registers that the tensor cores take
// their first operand from. `TileSums` calls it, for one warp's part of one tile:
//
//   begin_stage   when a stage is full. It sets `is_slow` if the stage's scales need the slower form of `decode`.
//   decode        for each 32 of k, and each half of the tile. It fills two operands, each for 16 of k.
//   finish        when the sums are complete.
//
// Each lane has two rows in each half, and arrays are indexed by the half and then by the row.
#pragma once

#include "common/decode_codes.cuh"
#include "common/mixed_layout.cuh"

namespace nv {

template <class C> struct Decoder {
  static constexpr int ROW_BYTES = MixedLayout<C>::ROW_BYTES;

  const MixedGemmParams& p;
  typename C::Shared& shared;
  const Tile& tile;
  int warp, lane;

  // Returns the offset that this lane gives to ldmatrix, for 16-byte runs `run` and `run + 1` of the warp's 16 rows.
  DEVICE u32 offset_of(int run) const {
    const int row = lane % 16;
    run += lane / 16;
    const int swizzled = row * ROW_BYTES + (run ^ (C::BITS == 4 ? row / 2 % 4 : row % 8)) * 16;
    return warp * WARP_ROWS * ROW_BYTES + (C::MX && p.b_is_shuffled ? run * 256 + row * 16 : swizzled);
  }

  DEVICE const GroupScales& group_scales(int half) const { return weights_of(p, tile).group_scales[half]; }
  DEVICE int matrix() const { return matrix_of(p, tile); }

  // Rows beyond the last are never stored, so any row's scales will do for them.
  DEVICE int weight_row(int half, int row) const {
    return smaller(first_weight_row<C>(tile, 0, half) + warp * WARP_ROWS, p.work.n - WARP_ROWS) + lane / 4 + 8 * row;
  }

  // Replaces each sum with `change(sum, half, row)`.
  template <int N> static DEVICE void change_sums(float (&accum)[2][N], auto change) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) accum[i / N][i % N] = change(accum[i / N][i % N], i / N, i % N / 2 % 2);
  }

  // Decoding loses the NaNs of E4M3 codes. This returns NaN if the row had one, and otherwise 0.
  static DEVICE float nan_or_zero(u32 nans) { return float_of(wave_max<4>(nans & TOP_BITS ? NAN_BITS : 0)); }
};

// It also serves block FP8 where the tensor cores take that as it is.
template <class C> struct PlainDecoder : Decoder<C> {
  static constexpr int ORDER = ORDER_PLAIN;
  static constexpr bool is_slow = false;

  DEVICE void begin_stage(int) {}

  template <bool> DEVICE void decode(u32 (&steps)[2][4], const u8* codes, int, int block) {
#pragma unroll
    for (int step = 0; step < 2; ++step) ldmatrix_x4(steps[step], shared_address(codes) + this->offset_of(4 * block + 2 * step));
  }

  DEVICE void finish(auto&) {}
};

template <class C> struct MxDecoder : Decoder<C> {
  static constexpr bool FP4 = C::BITS == 4;
  static constexpr int ORDER = FP4 ? ORDER_FP4 : ORDER_FP8;

  u32 scale_words[2][2];
  u32 nans[2][2] = {};
  u32 loaded[2][4];
  bool is_slow;

  DEVICE MxDecoder(Decoder<C> place) : Decoder<C>(place) {}

  DEVICE void begin_stage(int stage) {
    u32 large = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scale_words[i / 2][i % 2] = this->shared.b_scales[stage][i / 2][this->warp * WARP_ROWS + this->lane / 4 + i % 2 * 8];
      large |= large_scales<FP4>(scale_words[i / 2][i % 2]);
    }
    is_slow = __any_sync(~0u, large & TOP_BITS);
  }

  // A load gives one word of the lane's two rows in each of two runs: two blocks of FP4, or one of FP8.
  template <bool FAST> DEVICE void decode(u32 (&steps)[2][4], const u8* codes, int half, int block) {
    if (!FP4 || block % 2 == 0) ldmatrix_x4(loaded[half], shared_address(codes) + this->offset_of(FP4 ? block : 2 * block));
#pragma unroll
    for (int row = 0; row < 2; ++row)
      decode_row(steps, loaded[half], row, block, RowScales<FP4, FAST>::of(scale_words[half][row]), nans[half][row]);
  }

  template <int N> DEVICE void finish(float (&accum)[2][N]) {
    if constexpr (!FP4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float addend = this->nan_or_zero(nans[i / 2][i % 2]);
#pragma unroll
        for (int j = 0; j < N / 2; ++j) accum[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += addend;
      }
    }
  }
};

// For block FP8, whose scales the mainloop applies. The codes are decoded as MXFP8 with scales of 1.
template <class C> struct Fp8Decoder : Decoder<C> {
  static constexpr int ORDER = ORDER_FP8;
  static constexpr bool is_slow = false;
  static constexpr u32 FOUR_ONES = 0x7F7F7F7F;

  u32 nans[2][2] = {};

  DEVICE void begin_stage(int) {}

  template <bool> DEVICE void decode(u32 (&steps)[2][4], const u8* codes, int half, int block) {
    u32 loaded[4];
    ldmatrix_x4(loaded, shared_address(codes) + this->offset_of(2 * block));
#pragma unroll
    for (int row = 0; row < 2; ++row) decode_row(steps, loaded, row, block, RowScales<false, true>::of(FOUR_ONES), nans[half][row]);
  }

  DEVICE void finish(auto& accum) { finish(accum, {{1, 1}, {1, 1}}); }

  DEVICE void finish(auto& accum, const float (&scales)[2][2]) {
    float factors[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i / 2][i % 2] = scales[i / 2][i % 2] + this->nan_or_zero(nans[i / 2][i % 2]);
    this->change_sums(accum, [&](float sum, int half, int row) { return sum * factors[half][row]; });
  }
};

// The row's scale multiplies the sums.
template <class C> struct Fp8RowDecoder : Fp8Decoder<C> {
  float scales[2][2] = {};

  DEVICE Fp8RowDecoder(Decoder<C> place) : Fp8Decoder<C>{place} {
    if (this->tile.k_blocks == 0) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u8* scale = row_of(this->group_scales(i / 2).scales, this->weight_row(i / 2, i % 2), this->matrix());
      scales[i / 2][i % 2] = *reinterpret_cast<const float*>(scale);
    }
  }

  DEVICE void finish(auto& accum) { Fp8Decoder<C>::finish(accum, scales); }
};

// For 4-bit codes whose scales lie in plain rows. Each of a row's four lanes takes 32 adjacent codes of a stage, so
// it needs only their scale, which it loads from global memory one stage ahead.
template <class C> struct LaneDecoder : Decoder<C> {
  static constexpr int ORDER = ORDER_LANES;

  int next_block = 0;
  uint2 loaded[2][2];

  // Where the lane's next scale is in its row. Beyond the end the activations are zeros, so any scale will do.
  DEVICE int scale_index(int half) const { return index_of(this->group_scales(half), 4 * next_block + this->lane % 4); }

  // Returns the lane's eight codes of this block. Odd lanes take their last 16 codes first, which keeps the loads of
  // rows that share banks apart.
  DEVICE u32 word(const u8* codes, int half, int row, int block) {
    const int line = this->lane / 4, run = this->lane % 4;
    const int offset = (this->warp * WARP_ROWS + line + 8 * row) * 64 + (run ^ line / 2) * 16 + (block / 2 ^ run % 2) * 8;
    if (block % 2 == 0) loaded[half][row] = *reinterpret_cast<const uint2*>(codes + offset);
    return block % 2 ? loaded[half][row].y : loaded[half][row].x;
  }
};

// A code times its scale has six bits, and so is exact in BF16. The matrix's own scale multiplies the sums.
template <class C> struct Nvfp4Decoder : LaneDecoder<C> {
  static constexpr bool is_slow = false;
  // What is left of a code's shortfall after the most that the largest scale can make up.
  static constexpr float LEFT = 0x1p7f, MADE_UP = 0x1p126f / LEFT;

  u32 ahead[2][2] = {};
  u32 scales[2][2];  // For the lane's first 16 codes, and for its last.

  DEVICE Nvfp4Decoder(Decoder<C> place) : LaneDecoder<C>{place} {
    if (this->tile.k_blocks > 0) load_ahead();
  }

  DEVICE void load_ahead() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u8* row = row_of(this->group_scales(i / 2).scales, this->weight_row(i / 2, i % 2), this->matrix());
      ahead[i / 2][i % 2] = __ldg(reinterpret_cast<const u16*>(row) + this->scale_index(i / 2));
    }
    ++this->next_block;
  }

  DEVICE void begin_stage(int) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float first, second;
      widen_e4m3(__byte_perm(ahead[i / 2][i % 2], 0, this->lane % 2 ? 0x01 : 0x10), first, second);
      scales[i / 2][i % 2] = round_to_bf16(first * MADE_UP, second * MADE_UP);
    }
    load_ahead();
  }

  template <bool> DEVICE void decode(u32 (&steps)[2][4], const u8* codes, int half, int block) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 word = this->word(codes, half, row, block), scale = both_of(scales[half][row], block / 2);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) steps[pair / 2][pair % 2 * 2 + row] = multiply_pairs(move_e2m1(word, pair), scale);
    }
  }

  DEVICE void finish(auto& accum) {
    if (this->tile.k_blocks == 0) return;
    const auto factor = [&](int half) { return __ldg(this->group_scales(half).tensor_scales + this->matrix()) * LEFT; };
    const float factors[2] = {factor(0), factor(1)};
    this->change_sums(accum, [&](float sum, int half, int) { return sum * factors[half]; });
  }
};

// A code minus its zero point is exact in BF16, and its product with the scale is rounded once. A scale with more
// bits than BF16 has is the sum of two, which takes one more instruction.
template <class C> struct Int4Decoder : LaneDecoder<C> {
  // With its sign bit flipped, a code in the low bits of 128 makes 136 plus its value.
  static constexpr u32 PAIR_OF_136 = 0x43084308, PAIR_OF_ONES = 0x3F803F80;

  u32 scales_ahead[2][2] = {};
  int zeros_ahead[2][2] = {};
  u32 scales[2][2];  // The leading part, and the rest.
  u32 offsets[2];    // For each of the two rows.
  bool is_slow = this->group_scales(0).scales.kind != KIND_BF16 || this->group_scales(1).scales.kind != KIND_BF16;

  DEVICE Int4Decoder(Decoder<C> place) : LaneDecoder<C>{place} {
    if (this->tile.k_blocks > 0) load_ahead();
  }

  DEVICE void load_ahead() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const GroupScales& of = this->group_scales(i / 2);
      const int row = this->weight_row(i / 2, i % 2), index = this->scale_index(i / 2);
      const u8* first = row_of(of.scales, row, this->matrix());
      if (of.scales.kind == KIND_F32) scales_ahead[i / 2][i % 2] = __ldg(reinterpret_cast<const u32*>(first) + index);
      else scales_ahead[i / 2][i % 2] = __ldg(reinterpret_cast<const u16*>(first) + index);
      if (of.zero_points.address)
        zeros_ahead[i / 2][i % 2] = __ldg(reinterpret_cast<const signed char*>(row_of(of.zero_points, row, this->matrix())) + index);
    }
    ++this->next_block;
  }

  DEVICE void begin_stage(int) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 bits = scales[i / 2][i % 2] = scales_ahead[i / 2][i % 2];
      const int kind = this->group_scales(i / 2).scales.kind;
      if (kind == KIND_BF16) continue;
      const float scale = kind == KIND_F16 ? widen_f16(bits) : float_of(bits);
      scales[i / 2][i % 2] = round_to_bf16(scale, scale - float_of(round_to_bf16(0, scale)));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) offsets[half] = round_to_bf16(-136 - zeros_ahead[half][0], -136 - zeros_ahead[half][1]);
    load_ahead();
  }

  template <bool FAST> DEVICE void decode(u32 (&steps)[2][4], const u8* codes, int half, int block) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 word = this->word(codes, half, row, block), leading = both_of(scales[half][row], 0);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        u32 value;
        asm("lop3.b32 %0, %1, 0x000F000F, %2, 0x6A;" : "=r"(value) : "r"(word >> 4 * pair), "r"(PAIR_OF_136));
        value = multiply_add_pairs(value, PAIR_OF_ONES, both_of(offsets[half], row));
        if (FAST) value = multiply_pairs(value, leading);
        else value = multiply_add_pairs(value, leading, multiply_pairs(value, both_of(scales[half][row], 1)));
        steps[pair / 2][pair % 2 * 2 + row] = value;
      }
    }
  }

  DEVICE void finish(auto&) {}
};

}  // namespace nv
