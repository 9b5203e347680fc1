// What becomes of a tile's sums: they are stored, or in a gated GEMM activated and quantized.
#pragma once

#include "activation.cuh"
#include "fp8_scale.cuh"
#include "gfx1250/wave_tile.cuh"
#include "mx_block.cuh"

static_assert(sizeof(Accumulator) == sizeof(Floats));

// This lane's place in a fragment of the output.
DEVICE u32 fragment_row() { return lane_index() % FRAGMENT_ROWS; }
DEVICE u32 fragment_column() { return lane_index() / FRAGMENT_ROWS * PACK; }

template <class Out, class Config>
DEVICE void store_sums(const GemmParams& p, const Tile& tile, const WaveTile<Config>& part) {
  using Part = WaveTile<Config>;
  // Rows are aligned to 16 bytes, which is less than an FP32 vector's own alignment.
  using Packed [[gnu::aligned(16)]] = Vector<Out, PACK>;
  const u32 row = part.top + fragment_row();
  const u64 along = u64(tile.column + part.left + fragment_column()) * sizeof(Out);
  // Zeroed rows have no group, but then there is only one matrix and the stride is 0.
  u8* const corner = p.d + tile.group * p.d_group_stride + (tile.row + row) * p.d_row_stride + along;
  unrolled<2 * Part::HALF_M>([&](auto m) {
    constexpr u32 DOWN = m.value * FRAGMENT_ROWS;
    if (row + DOWN >= tile.rows) return;
    unrolled<2 * Part::HALF_N>([&](auto n) {
      constexpr u32 ACROSS = n.value * FRAGMENT_ROWS;
      if (part.left + ACROSS >= tile.columns) return;
      Accumulator sum = part.sums[m.value][n.value];
      if (!Config::MX && p.c) {
        const u8* addend = p.c + (tile.row + row + DOWN) * p.c_row_stride + along + ACROSS * sizeof(Out);
        sum += __builtin_convertvector(*reinterpret_cast<const Packed*>(addend), Accumulator);
      }
      *reinterpret_cast<Packed*>(corner + DOWN * p.d_row_stride + ACROSS * sizeof(Out)) =
          __builtin_convertvector(sum, Vector<Out, PACK>);
    });
  });
}

// Leaves the activations in place of the gate's sums, and zeros beyond the last column.
template <class Config> DEVICE void activate_sums(const Gating& gating, const Tile& tile, WaveTile<Config>& part) {
  using Part = WaveTile<Config>;
  unrolled<Part::HALF_N>([&](auto n) {
    const u32 across = part.left + n.value * FRAGMENT_ROWS;
    const bool exists = across < tile.columns;
    Floats gate_bias = {}, up_bias = {};
    if (exists && gating.gate_bias.address) {
      const int column = tile.column + across + fragment_column();
      gate_bias = load_any(gating.gate_bias, tile.group, column, column + PACK);
      up_bias = load_any(gating.up_bias, tile.group, column, column + PACK);
    }
    unrolled<2 * Part::HALF_M>([&](auto m) {
      Accumulator &gate = part.sums[m.value][n.value], &up = part.sums[m.value][Part::HALF_N + n.value];
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        const float value =
            activate(gate[i] + gate_bias.of[i], up[i] + up_bias.of[i], gating.limit, gating.alpha, gating.up_offset);
        gate[i] = exists ? value : 0;
      }
    });
  });
}

// The bits of the largest magnitude in this lane's row of some adjacent fragments.
template <int FRAGMENTS> DEVICE u32 largest_in_row(const Accumulator* fragments) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < FRAGMENTS * PACK; ++i) largest = larger(largest, bits_of(fragments[i / PACK][i % PACK]) & ~SIGN_BIT);
  return larger(largest, wave_read(largest, lane_index() ^ FRAGMENT_ROWS));
}

// No value is so large that it would round to more than the largest code.
DEVICE void store_codes(u8* to, Accumulator values) {
  Pack<1> codes = {};
#pragma unroll
  for (int i = 0; i < PACK; i += 2) codes.words[i / 4] |= u32(round_to_e4m3(values[i], values[i + 1])) << i % 4 * 8;
  *reinterpret_cast<Pack<1>*>(to) = codes;
}

// Writes MXFP8 with shuffled scales. A tile is as wide as a K step, so it covers the padding too.
template <class Config> DEVICE void quantize_to_mx(const GemmParams& p, const Tile& tile, const WaveTile<Config>& part) {
  using Part = WaveTile<Config>;
  constexpr int PER_BLOCK = MX_BLOCK / FRAGMENT_ROWS;
  unrolled<2 * Part::HALF_M>([&](auto m) {
    const u32 in_tile = part.top + m.value * FRAGMENT_ROWS + fragment_row(), row = tile.row + in_tile;
    const u32 down = row % SCALE_BLOCK_ROWS;
    u8* const scales = p.gating.d_scales + (row - down) * p.gating.d_scales_row_stride +
                       u64(tile.column / MX_BLOCK) * SCALE_BLOCK_ROWS + down * sizeof(int) + part.left / MX_BLOCK;
    u8* const codes = p.d + row * p.d_row_stride + tile.column + part.left + fragment_column();
    unrolled<Part::HALF_N / PER_BLOCK>([&](auto block) {
      const Accumulator* values = &part.sums[m.value][block.value * PER_BLOCK];
      const u32 largest = largest_in_row<PER_BLOCK>(values), offset = p.gating.scale_rule;
      if (in_tile >= tile.rows) return;
      const u32 scale = (larger(largest, offset) - offset) >> 23;
      if (fragment_column() == 0) scales[block.value] = largest < INFINITY_BITS ? scale : NAN_SCALE;
      unrolled<PER_BLOCK>([&](auto n) {
        store_codes(codes + block.value * MX_BLOCK + n.value * FRAGMENT_ROWS,
                    values[n.value] * float_of((2 * ONE_SCALE - scale) << 23));
      });
    });
  });
}

// Writes block FP8. A row of the tile is one block, which several waves share.
template <class Config> DEVICE void quantize_to_fp8(const GemmParams& p, const Tile& tile, const WaveTile<Config>& part) {
  using Part = WaveTile<Config>;
  // The mainloop's barriers come between this tile's reads and the next one's writes.
  SHARED u32 largest_of[Part::WAVES_N][Config::TILE_M];
  const u32 first_row = part.top + fragment_row();
  unrolled<2 * Part::HALF_M>([&](auto m) {
    const u32 largest = largest_in_row<Part::HALF_N>(part.sums[m.value]);
    if (fragment_column() == 0) largest_of[part.left / Part::COLUMNS][first_row + m.value * FRAGMENT_ROWS] = largest;
  });
  barrier_signal();
  barrier_wait();
  unrolled<2 * Part::HALF_M>([&](auto m) {
    const u32 in_tile = first_row + m.value * FRAGMENT_ROWS, row = tile.row + in_tile;
    if (in_tile >= tile.rows) return;
    u32 largest = 0;
    unrolled<Part::WAVES_N>([&](auto wave) { largest = larger(largest, largest_of[wave.value][in_tile]); });
    const float scale = scale_for(largest, p.gating.scale_rule), inverse = 1 / scale;
    u8* const scales = p.gating.d_scales + row * p.gating.d_scales_row_stride;
    if (part.left + fragment_column() == 0) reinterpret_cast<float*>(scales)[tile.column / STEP_ELEMENTS] = scale;
    u8* const codes = p.d + row * p.d_row_stride + tile.column + part.left + fragment_column();
    unrolled<Part::HALF_N>([&](auto n) {
      if (part.left + n.value * FRAGMENT_ROWS < tile.columns)
        store_codes(codes + n.value * FRAGMENT_ROWS, part.sums[m.value][n.value] * inverse);
    });
  });
}

template <class Config> DEVICE void epilogue(const GemmParams& p, const Tile& tile, WaveTile<Config>& part) {
  if constexpr (Config::GATED) {
    static_assert(Config::TILE_N == STEP_ELEMENTS, "a tile's columns are a K step of the down GEMM");
    activate_sums(p.gating, tile, part);
    if constexpr (Config::MX) quantize_to_mx(p, tile, part);
    else quantize_to_fp8(p, tile, part);
  } else if (!Config::MX && p.flags & GEMM_F32_OUTPUT) {
    store_sums<float>(p, tile, part);
  } else {
    store_sums<__bf16>(p, tile, part);
  }
}
