// The warps that fill the GEMM's stages.
#pragma once

#include "sm90/gated.cuh"
#include "sm90/gemm_shared.cuh"

namespace sm90 {

// `b` is loaded in halves, so that each block of a pair can load one for both. In a gated GEMM they
// are the same columns of the gate and up weights.
template <class C> struct HalvesOfB {
  static constexpr int ROWS = C::TILE_N / 2;

  const GemmParams& p;
  const Tile& tile;
  const TensorMap* whole;

  DEVICE const TensorMap* map(int half) const { return C::GATED && half ? &p.gating.up : whole; }
  DEVICE Box box(int half, int k) const {
    return {k, tile.first_column + (C::GATED ? 0 : half * ROWS), tile.group * p.b_per_group};
  }
};

template <class C> DEVICE void load_by_tma(const GemmParams& p, GemmShared<C>& shared) {
  const u64 a_policy = cache_policy(false), b_policy = cache_policy(p.b_is_streamed);
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    const TensorMap* a_map = &p.a;
    HalvesOfB<C> b = {p, tile, &p.b};
    int k = tile.first_k_block * TILE_K;
    if (C::ROW_SCALES && p.part_maps && tile.k_blocks > 0) {
      a_map = p.part_maps + 2 * i64(tile.group), b.whole = a_map + 1, k = 0;
      acquire_map(a_map);
      acquire_map(b.whole);
    }
    // Only the rows in use are loaded. The others multiply stale data, and are never stored.
    const int a_rows = C::GATED ? 0 : (tile.rows + p.a_box_rows - 1) & -p.a_box_rows;
    const int bytes = tile.rows > 0 ? (a_rows + C::TILE_N) * TILE_K : 0;
    for (int block = 0; block < tile.k_blocks; ++block, k += TILE_K, stage.advance()) {
      shared.stages.await_freed(stage);
      if (elect_one()) {
        auto& codes = shared.codes[stage.slot];
        Barrier& filled = shared.stages.filled[stage.slot];
        filled.arrive_expecting(bytes);
        if (const int half = cluster_rank(); tile.shares_b) {
          tma_load_for_pair(codes.b + half * b.ROWS * TILE_K, b.map(half), b.box(half, k), filled, b_policy);
        } else if (tile.rows > 0) {
          tma_load(codes.b, b.map(0), b.box(0, k), filled, b_policy);
          tma_load(codes.b + b.ROWS * TILE_K, b.map(1), b.box(1, k), filled, b_policy);
        }
#pragma unroll 1
        for (int row = 0; row < a_rows; row += p.a_box_rows) {
          const Box box = {k, tile.first_row + row, tile.group * p.a_per_group};
          tma_load(codes.a + row * TILE_K, a_map, box, filled, a_policy);
        }
      }
      __syncwarp();
    }
  });
}

DEVICE const float* first_scale(const Scales& scales, const Tile& tile, int row) {
  return scales.first + tile.group * scales.group_stride + row * scales.row_stride +
         tile.first_k_block * scales.block_stride;
}

// Scales are copied one by one, which is why they may have any strides.
template <class C> DEVICE void copy_scales(const GemmParams& p, GemmShared<C>& shared) {
  const int lane = lane_index();
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    const int column = tile.first_column + lane * (C::ROW_SCALES ? 1 : SCALE_COLUMNS);
    const int end_column = smaller(tile.first_column + C::TILE_N, p.work.n);
    const float* a = first_scale(p.a_scales, tile, tile.first_row + lane);
    const float* b = first_scale(p.b_scales, tile, C::ROW_SCALES ? column : column / TILE_K);
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance()) {
      shared.stages.await_freed(stage);
#pragma unroll
      for (int i = 0; i < C::TILE_M; i += WAVE)
        if (lane + i < tile.rows) copy_async(&shared.a_scales[stage.slot][lane + i], a + i * p.a_scales.row_stride);
#pragma unroll
      for (int i = 0; i < GemmShared<C>::B_SCALES; i += WAVE)
        if (column + i < end_column) copy_async(&shared.b_scales[stage.slot][lane + i], b + i * p.b_scales.row_stride);
      shared.stages.filled[stage.slot].arrive_after_copies();
      a += p.a_scales.block_stride, b += p.b_scales.block_stride;
    }
  });
}

template <class C> DEVICE void gather_rows(const GemmParams& p, GemmShared<C>& shared, int first_row) {
  using Gathered = GatheredRows<smaller(C::TILE_M, GROUP_ROWS)>;
  const int lane = lane_index();
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    Gathered gathered(p.gating.gather, tile.first_row + first_row, tile.rows - first_row);
    // Lanes 0 and 2 of the first warp also copy the scales of the gate and up weights.
    const Scales& weights = lane == 0 ? p.b_scales : p.gating.up_scales;
    const bool copies_b = first_row == 0 && (lane == 0 || lane == 2) && tile.rows > 0;
    const float* b = first_scale(weights, tile, tile.first_column / TILE_K);
    const i64 b_step = weights.block_stride;
    for (int block = tile.first_k_block; block < tile.first_k_block + tile.k_blocks; ++block, stage.advance()) {
      shared.stages.await_freed(stage);
      gathered.copy(shared.codes[stage.slot].a + first_row * TILE_K, block * TILE_K);
#pragma unroll
      for (int i = 0; i < Gathered::OWN; ++i) {
        const float* scale = p.a_scales.first + u64(gathered.own[i]) * u32(p.work.k_blocks) + block;
        if (lane + i * WAVE < gathered.rows) copy_async(&shared.a_scales[stage.slot][first_row + lane + i * WAVE], scale);
      }
      if (copies_b) copy_async(&shared.b_scales[stage.slot][lane], b);
      b += b_step;
      shared.stages.filled[stage.slot].arrive_after_copies();
    }
  });
}

}  // namespace sm90
