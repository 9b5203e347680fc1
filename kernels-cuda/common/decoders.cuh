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

  u32 first_offset = MixedLayout<C>::HAS_GROUP_SCALES ? 0 : pinned(find_first_offset());

  DEVICE bool is_shuffled() const { return C::MX && p.b_is_shuffled; }

  DEVICE u32 find_first_offset() const {
    const u32 row = u32(lane) % 16, run = u32(lane) / 16;
    const u32 swizzled = row * ROW_BYTES + (run ^ (C::BITS == 4 ? row / 2 % 4 : row % 8)) * 16;
    return warp * WARP_ROWS * ROW_BYTES + (is_shuffled() ? lane * 16 : swizzled);
  }

  // Returns the offset that this lane gives to ldmatrix, for an even 16-byte `run` of the warp's 16 rows and the next.
  DEVICE u32 offset_of(int run) const { return first_offset ^ run * (is_shuffled() ? 256 : 16); }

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
  // Hopper's short tiles are bound by their instructions. The others lack the registers to keep addresses.
  static constexpr bool KEEPS_ROWS = __CUDA_ARCH__ == 900 && C::RESIDENT > 1;

  int next_block = 0;
  uint2 loaded[2][2];
  u32 ahead[2][2] = {};
  const u8* kept_rows[2];

  DEVICE LaneDecoder(Decoder<C> place) : Decoder<C>(place) {
    if constexpr (KEEPS_ROWS) {
      kept_rows[0] = scale_row(0), kept_rows[1] = scale_row(1);
      asm volatile("" : "+l"(kept_rows[0]), "+l"(kept_rows[1]));
    }
  }

  // The scales of the lane's first row.
  DEVICE const u8* scale_row(int half) const { return row_of(this->group_scales(half).scales, this->weight_row(half, 0), this->matrix()); }

  // Where the lane's next scale is in its row. Beyond the end the activations are zeros, so any scale will do.
  DEVICE u32 scale_index(int half) const { return index_of(this->group_scales(half), 4 * next_block + this->lane % 4); }

  template <class T> DEVICE void load_scales(int half) {
    const u8* first = (KEEPS_ROWS ? kept_rows[half] : scale_row(half)) + u64(scale_index(half)) * sizeof(T);
#pragma unroll
    for (int row = 0; row < 2; ++row) ahead[half][row] = __ldg(reinterpret_cast<const T*>(first + 8 * row * this->group_scales(half).scales.row_stride));
  }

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

  using LaneDecoder<C>::ahead;
  u32 scales[2][2];  // For the lane's first 16 codes, and for its last.

  DEVICE Nvfp4Decoder(Decoder<C> place) : LaneDecoder<C>(place) {
    if (this->tile.k_blocks > 0) load_ahead();
  }

  // After the last stage's scales come those of the matrices.
  DEVICE void load_ahead() {
    if (this->next_block < this->tile.k_blocks) {
      this->template load_scales<u16>(0), this->template load_scales<u16>(1);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) ahead[half][0] = bits_of(__ldg(this->group_scales(half).tensor_scales + this->matrix()));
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
    const float factors[2] = {float_of(ahead[0][0]) * LEFT, float_of(ahead[1][0]) * LEFT};
    this->change_sums(accum, [&](float sum, int half, int) { return sum * factors[half]; });
  }
};

// A code's product with its scale is rounded once, to BF16. A nibble in the low byte of a BF16 is already a tiny
// multiple of its value, so a mask is all that it takes to convert it. The sums make up what is left of that factor.
//
// If the scales are BF16 and there are no zero points, one multiply-add does the rest. Otherwise the zero point is
// subtracted first, which is exact, and the scale is the sum of two BF16s.
template <class C> struct Int4Decoder : LaneDecoder<C> {
  static constexpr float LEFT = 0x1p13f;
  // 2^120 and 2^116, which bring a low and a high nibble to 1 / LEFT of its value.
  static constexpr u32 NIBBLE_FACTORS = (127 + 116) << 23 | (127 + 120) << 7;
  // Adding this sets the top bit of a magnitude of 256 or more, whose product with those is not finite.
  static constexpr u32 TO_TOP_BIT = 0x80008000 - 0x43804380;

  using LaneDecoder<C>::ahead;
  int zeros_ahead[2][2] = {};
  u32 scales[2][2];  // For the low and the high nibble. In the slow form they are the leading part and the rest.
  u32 offsets[2];    // For each of the two rows.
  bool is_slow;

  DEVICE Int4Decoder(Decoder<C> place) : LaneDecoder<C>(place) {
    if (this->tile.k_blocks > 0) load_ahead();
  }

  DEVICE bool is_plain() const { return this->p.scales_are_plain; }

  DEVICE void load_ahead() {
    if (is_plain()) {
      this->template load_scales<u16>(0), this->template load_scales<u16>(1);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const GroupScales& of = this->group_scales(half);
        of.scales.kind == KIND_F32 ? this->template load_scales<u32>(half) : this->template load_scales<u16>(half);
        if (!of.zero_points.address) continue;
        const u8* first = row_of(of.zero_points, this->weight_row(half, 0), this->matrix()) + this->scale_index(half);
#pragma unroll
        for (int row = 0; row < 2; ++row) zeros_ahead[half][row] = __ldg(reinterpret_cast<const signed char*>(first + 8 * row * of.zero_points.row_stride));
      }
    }
    ++this->next_block;
  }

  DEVICE void begin_stage(int) {
    const u32 pairs[2] = {__byte_perm(ahead[0][0], ahead[0][1], 0x5410), __byte_perm(ahead[1][0], ahead[1][1], 0x5410)};
    const u32 large = (pairs[0] & 0x7FFF7FFF) + TO_TOP_BIT | (pairs[1] & 0x7FFF7FFF) + TO_TOP_BIT;
    is_slow = !is_plain() || __any_sync(~0u, large & 0x80008000);
    if (is_slow) {
      begin_slowly();
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        offsets[half] = multiply_pairs(pairs[half], round_to_bf16(-8 / LEFT, -8 / LEFT));
#pragma unroll
        for (int row = 0; row < 2; ++row) scales[half][row] = multiply_pairs(both_of(pairs[half], row), NIBBLE_FACTORS);
      }
    }
    load_ahead();
  }

  DEVICE void begin_slowly() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int kind = this->group_scales(half).scales.kind;
      offsets[half] = round_to_bf16((-8 - zeros_ahead[half][0]) / LEFT, (-8 - zeros_ahead[half][1]) / LEFT);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const u32 bits = ahead[half][row];
        const float scale = kind == KIND_F16 ? widen_f16(bits) : float_of(bits);
        scales[half][row] = kind == KIND_BF16 ? bits : round_to_bf16(scale, scale - float_of(round_to_bf16(0, scale)));
      }
    }
  }

  template <bool FAST> DEVICE void decode(u32 (&steps)[2][4], const u8* codes, int half, int block) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 word = this->word(codes, half, row, block), scale = scales[half][row];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        // With its sign bit flipped, a code is its value plus 8.
        u32 value;
        asm("lop3.b32 %0, %1, %2, 0x88888888, 0x48;" : "=r"(value) : "r"(word >> pair / 2 * 8), "r"(0x000F000F << pair % 2 * 4));
        value = multiply_add_pairs(value, both_of(FAST ? scale : NIBBLE_FACTORS, pair % 2), both_of(offsets[half], row));
        if (!FAST) value = multiply_add_pairs(value, both_of(scale, 0), multiply_pairs(value, both_of(scale, 1)));
        steps[pair / 2][pair % 2 * 2 + row] = value;
      }
    }
  }

  DEVICE void finish(auto& accum) {
    this->change_sums(accum, [](float sum, int, int) { return sum * LEFT; });
  }
};

}  // namespace nv
