// The GEMM's shared memory, and the roles of its twelve warps.
#pragma once

#include "sm90/scheduler.cuh"

namespace sm90 {

// Warps 0 to 7 multiply: two warpgroups of 64 rows, 16 rows to a warp.
constexpr int MATH_WARPS = 8;
constexpr int MATH_THREADS = MATH_WARPS * WAVE;
constexpr int WARP_ROWS = 16;
constexpr int GROUP_ROWS = 64;
constexpr int SCHEDULER_WARP = 8;
constexpr int TMA_WARP = 9;
constexpr int SCALE_WARP = 10;

// Tiles start on multiples of this, so each such run of columns has one 128x128 scale.
constexpr int SCALE_COLUMNS = 64;

// 16 rows of 128 bytes on their way out, in TMA's 128-byte swizzle.
struct Piece {
  uint4 words[WARP_ROWS * 8];

  DEVICE uint4& at(int row, int word) { return words[row * 8 + (word ^ row % 8)]; }
};

template <class C> struct GemmShared {
  static constexpr int B_SCALES = C::ROW_SCALES ? C::TILE_N : 4;
  // Padded, so that the eight rows that a warp writes at once fall in different banks.
  static constexpr int PARTIAL_ROW = C::TILE_N + 8;

  struct Codes {
    u8 a[C::TILE_M * TILE_K];
    u8 b[C::TILE_N * TILE_K];
  };
  struct Staged {
    Codes codes[C::STAGES];
    Piece pieces[MATH_WARPS][2];
  };
  union Split {
    Codes codes[C::STAGES];
    float partial[C::TILE_M][PARTIAL_ROW];
  };
  template <bool SPLIT, class = void> struct Pick { using Type = Staged; };
  template <class Unused> struct Pick<true, Unused> { using Type = Split; };

  // First, because the swizzle repeats every 1024 bytes of the address.
  typename Pick<C::SPLIT_K>::Type bulk;
  float a_scales[C::STAGES][C::TILE_M];
  alignas(16) float b_scales[C::STAGES][B_SCALES];
  Ring<C::STAGES> stages;
  TileQueue queue;
};

// With k split over a cluster, every warp of it meets twice for each tile: when the partial sums
// are in shared memory, and when they have been read, since the next loads overwrite them.
template <class C> DEVICE void sit_out_reduction() {
  if constexpr (C::SPLIT_K) {
    meet_cluster();
    meet_cluster();
  }
}

}  // namespace sm90
