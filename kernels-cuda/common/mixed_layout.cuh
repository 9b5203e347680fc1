// What one stage of a mixed-input GEMM holds, on any card. `C` is one row of variants.rs.
#pragma once

#include "common/tile_scheduler.cuh"
#include "mx_block.cuh"

namespace nv {

// The rows of weights that all warps multiply at once. A stage holds C::SLABS of these.
constexpr int SLAB_ROWS = CONSUMER_WARPS * WARP_ROWS;
// A panel of `a` has as many bytes in each row as the swizzle does.
constexpr int PANEL_BYTES = 128;

template <class C> struct MixedLayout {
  static constexpr int ROW_BYTES = C::STAGE_K * C::BITS / 8;
  static constexpr int PANEL_K = PANEL_BYTES / (C::FP8_TOKENS ? 1 : 2), PANELS = C::STAGE_K / PANEL_K;
  // Whether the consumers load a scale from global memory for each stage.
  static constexpr bool HAS_GROUP_SCALES = !C::MX && C::BITS == 4;
  // A stage's weights are loaded in parts: gate and up, or else each slab.
  static constexpr int PARTS = C::GATED ? 2 : C::SLABS, PART_ROWS = C::SLABS * SLAB_ROWS / PARTS;
  static constexpr int TILE_N = C::GATED ? TILE_K : C::SLABS * SLAB_ROWS;

  // Rows of 128 bytes have their 16-byte runs swizzled, so that eight of them fall in different banks.
  struct Codes {
    u8 a[PANELS][C::TILE_M * PANEL_BYTES];
    u8 b[PARTS][PART_ROWS * ROW_BYTES];
  };
};

// The weights that a tile multiplies, and which of their matrices.
DEVICE const MixedWeights& weights_of(const MixedGemmParams& p, const Tile& tile) { return p.b[tile.group == p.shared_group]; }
DEVICE int matrix_of(const MixedGemmParams& p, const Tile& tile) { return tile.group == p.shared_group ? 0 : tile.group; }

template <class C> DEVICE int first_weight_row(const Tile& tile, int pass, int part) {
  return tile.first_column + (C::GATED ? pass : part) * MixedLayout<C>::PART_ROWS;
}

// Which scale of a row covers its `run`th 32 codes, or else its last one. NVFP4's are counted in pairs.
DEVICE int index_of(const GroupScales& scales, int run) { return smaller(run >> scales.shift, scales.last); }

template <int... TOKENS> struct Widths {};

// The number of rows is known only as the kernel runs, so this calls `use` with the least width that holds them.
template <int WIDTH, int... WIDER> DEVICE void with_width(Widths<WIDTH, WIDER...>, const Tile& tile, auto use) {
  if constexpr (sizeof...(WIDER) > 0) {
    if (uniform(tile.rows) > WIDTH) return with_width(Widths<WIDER...>{}, tile, use);
  }
  use.template operator()<WIDTH>();
}

}  // namespace nv
