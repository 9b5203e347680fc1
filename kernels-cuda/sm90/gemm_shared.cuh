// The FP8 GEMM's shared memory.
#pragma once

#include "sm90/roles.cuh"

namespace sm90 {

// Tiles start on multiples of this, so each such run of columns has one 128x128 scale.
constexpr int SCALE_COLUMNS = 64;

constexpr int MAX_CLUSTER = 8;

// 16 rows of 128 bytes on their way out, in TMA's 128-byte swizzle.
struct Piece {
  uint4 words[WARP_ROWS * 8];

  DEVICE uint4& at(int row, int word) { return words[row * 8 + (word ^ row % 8)]; }
};

template <class C> struct GemmShared {
  static constexpr int B_SCALES = C::ROW_SCALES ? C::TILE_N : 4;

  // WGMMA reads 64 rows of `a` even if the tile is shorter. Those are bytes of `b`, and are never stored.
  struct Codes {
    u8 a[C::TILE_M * TILE_K];
    u8 b[C::TILE_N * TILE_K];
  };

  // These two come first, because the swizzle repeats every 1024 bytes of the address.
  Codes codes[C::STAGES];
  union {
    Piece pieces[C::SPLIT_K ? 1 : MATH_WARPS][2];
    // With k split: this block's share of the rows, from each block of the cluster in turn.
    float4 partial[C::SPLIT_K ? C::TILE_M + MAX_CLUSTER - 1 : 1][C::TILE_N / 4];
  };
  float a_scales[C::STAGES][MATH_WARPS * WARP_ROWS];
  alignas(16) float b_scales[C::STAGES][B_SCALES];
  TileQueue queue;
  Ring<C::STAGES> stages;
  Ring<1> partials;
};

}  // namespace sm90
