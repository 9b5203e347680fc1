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
  static constexpr int STORING_WARPS = C::SPLIT_K ? 1 : C::TILE_M / WARP_ROWS;

  // WGMMA reads 64 rows of `a` even if the tile is shorter. Those are bytes of `b`, and are never stored.
  struct Codes {
    u8 a[C::TILE_M * TILE_K];
    u8 b[C::TILE_N * TILE_K];
  };

  // TMA starts on a multiple of 4 rows, so those of `a` lie up to 3 places further on.
  struct alignas(128) StageScales {
    float a[MATH_WARPS * WARP_ROWS + SCALE_SLACK];
    alignas(C::ROW_SCALES ? 128 : 16) float b[B_SCALES];

    DEVICE float* of_rows(const Tile& tile) { return a + tile.first_row % SCALE_SLACK; }
  };

  // These two come first, because the swizzle repeats every 1024 bytes of the address.
  Codes codes[C::STAGES];
  union {
    Piece pieces[STORING_WARPS][C::PIECES];
    // With k split: this block's share of the rows, from each block of the cluster in turn.
    float4 partial[C::SPLIT_K ? C::TILE_M + MAX_CLUSTER - 1 : 1][C::TILE_N / 4];
  };
  StageScales scales[C::STAGES];
  TileQueue queue;
  Tickets tickets;
  HeadStart head_start;
  Ring<C::STAGES> stages;
  Ring<1> partials;
};

// Where a math warp's chunks lie in a tile. Each warpgroup has 64 of the rows, unless its two chunks are
// stacked: then it has half of the columns, and reads their scales once for both chunks. A tile with
// few rows then takes half the time, too.
template <class C> struct Chunks {
  static constexpr int COUNT = C::TILE_N / C::CHUNK_N;
  static constexpr bool STACKED = COUNT == 2 && !C::GATED;

  static DEVICE int group_row(int warp, int chunk) { return (STACKED ? chunk : warp / 4) * GROUP_ROWS; }
  static DEVICE int row(int warp, int chunk) { return group_row(warp, chunk) + warp % 4 * WARP_ROWS; }
  static DEVICE int column(int warp, int chunk) { return (STACKED ? warp / 4 : chunk) * C::CHUNK_N; }
};

}  // namespace sm90
