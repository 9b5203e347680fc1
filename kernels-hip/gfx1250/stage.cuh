// One stage of the GEMM's pipeline in LDS: a K step of a tile's operands.
#pragma once

#include "gfx1250/isa.cuh"
#include "gfx1250/scheduler.cuh"

// The preshuffled layouts keep this many rows together.
constexpr u32 PAIR_ROWS = 2;
constexpr u32 SCALE_BLOCK_ROWS = 32;

// Block-FP8 weights have one scale for this many rows.
constexpr u32 WEIGHT_BLOCK_ROWS = 128;

// The padding spreads the 16 rows of a fragment over all banks.
constexpr int PADDED_ROW_BYTES = TensorLoad::PAD_INTERVAL + TensorLoad::PAD_BYTES;

// A row's scales for one step are one word: four E8M0 in MX, and one FP32 in block FP8.
//
// A tile may start in the middle of a pair of A's rows or of a block of its scales. The load then
// starts early, in the `lead` before each array, so that the tile's first row is always at index 0.
template <class Config> struct alignas(16) PipelineStage {
  // A gated GEMM has the gate's weights, and then those of up.
  static constexpr int B_MATRICES = Config::GATED ? 2 : 1;
  // MX weights are preshuffled into the order in which lanes read them. Block-FP8 ones lie as A does.
  static constexpr int B_FRAGMENT_BYTES =
      FRAGMENT_ROWS * (Config::MX ? STEP_ELEMENTS / (Config::WEIGHTS == Format::FP4 ? 2 : 1) : PADDED_ROW_BYTES);
  static constexpr int ROWS_PER_B_SCALE = Config::MX ? 1 : WEIGHT_BLOCK_ROWS;

  u8 a_lead[PAIR_ROWS - 1][PADDED_ROW_BYTES];
  u8 a[Config::TILE_M + PAIR_ROWS - 1][PADDED_ROW_BYTES];
  u8 b[B_MATRICES][Config::TILE_N / FRAGMENT_ROWS][B_FRAGMENT_BYTES];
  int a_scales_lead[SCALE_BLOCK_ROWS];
  // Every thread gathers one.
  int a_scales[larger(Config::TILE_M, Config::GATED ? GEMM_THREADS : 0) + SCALE_BLOCK_ROWS];
  int b_scales[B_MATRICES][Config::TILE_N / ROWS_PER_B_SCALE];
  // Where each wave loads to when it has nothing to load.
  int idle[GEMM_THREADS / WAVE];
};
