// The warps that fill the GEMM's stages: one for the codes and one for the scales.
#pragma once

#include "sm90/gemm_shared.cuh"

namespace sm90 {

// Calls `load` with a copy of each of the block's tiles.
template <class C, class Load> DEVICE void for_each_queued(GemmShared<C>& shared, Load load) {
  for (TileQueue::Place place;; place.advance()) {
    const Tile tile = shared.queue.await(place);
    if (tile.rows == NO_MORE_TILES) return;
    shared.queue.release(place.slot);
    load(tile);
    sit_out_reduction<C>();
  }
}

template <class C> DEVICE void load_codes(const GemmParams& p, GemmShared<C>& shared) {
  constexpr int HALF_N = C::TILE_N / 2;
  const u64 a_policy = cache_policy(false), b_policy = cache_policy(p.b_is_streamed);
  Cursor<C::STAGES> stage;
  for_each_queued(shared, [&](const Tile& tile) {
    const TensorMap *a_map = &p.a, *b_map = &p.b;
    int k = tile.first_k_block * TILE_K;
    if (p.part_maps && tile.k_blocks > 0) {
      a_map = p.part_maps + 2 * i64(tile.group), b_map = a_map + 1, k = 0;
      acquire_map(a_map);
      acquire_map(b_map);
    }
    // Only the rows in use are loaded. The others multiply stale data, and are never stored.
    const int a_rows = (tile.rows + p.a_box_rows - 1) & -p.a_box_rows;
    const int bytes = tile.rows > 0 ? (a_rows + C::TILE_N) * TILE_K : 0;
    const int a_matrix = tile.group * p.a_per_group, b_matrix = tile.group * p.b_per_group;
    for (int block = 0; block < tile.k_blocks; ++block, k += TILE_K, stage.advance()) {
      shared.stages.await_freed(stage);
      if (elect_one()) {
        auto& codes = shared.bulk.codes[stage.slot];
        Barrier& filled = shared.stages.filled[stage.slot];
        filled.arrive_expecting(bytes);
        const auto half = [&](int index) { return codes.b + index * HALF_N * TILE_K; };
        const auto box = [&](int index) { return Box{k, tile.first_column + index * HALF_N, b_matrix}; };
        if (tile.shares_b) {
          tma_load_for_pair(half(cluster_rank()), b_map, box(cluster_rank()), filled, b_policy);
        } else if (tile.rows > 0) {
          tma_load(half(0), b_map, box(0), filled, b_policy);
          tma_load(half(1), b_map, box(1), filled, b_policy);
        }
#pragma unroll 1
        for (int row = 0; row < a_rows; row += p.a_box_rows)
          tma_load(codes.a + row * TILE_K, a_map, {k, tile.first_row + row, a_matrix}, filled, a_policy);
      }
      __syncwarp();
    }
  });
}

// Scales are copied one by one, which is why they may have any strides.
template <class C> DEVICE void load_scales(const GemmParams& p, GemmShared<C>& shared) {
  const int lane = lane_index();
  Cursor<C::STAGES> stage;
  for_each_queued(shared, [&](const Tile& tile) {
    const auto locate = [&](const Scales& scales, int row) {
      return scales.first + tile.group * scales.group_stride + row * scales.row_stride +
             tile.first_k_block * scales.block_stride;
    };
    const int column = tile.first_column + lane * (C::ROW_SCALES ? 1 : SCALE_COLUMNS);
    const int end_column = smaller(tile.first_column + C::TILE_N, p.work.n);
    const float* a = locate(p.a_scales, tile.first_row + lane);
    const float* b = locate(p.b_scales, C::ROW_SCALES ? column : column / TILE_K);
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
  await_copies();
}

}  // namespace sm90
