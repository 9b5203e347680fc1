// The MX GEMM's shared memory, and the warps that fill its stages.
#pragma once

#include "mx_block.cuh"
#include "sm90/gated.cuh"
#include "sm90/roles.cuh"

namespace sm90 {

// A tile has two halves of this many rows of weights: adjacent ones, or gate and up.
constexpr int HALF_N = MATH_WARPS * WARP_ROWS;
// BF16 values in one swizzled row of 128 bytes.
constexpr int PANEL_K = 64;

template <class C> struct MxShared {
  static constexpr int ROW_BYTES = C::FP4 ? TILE_K / 2 : TILE_K;
  static constexpr int STAGED_ROWS = smaller(C::TILE_M, 64);

  struct Codes {
    u16 a[TILE_K / PANEL_K][C::TILE_M * PANEL_K];
    u8 b[2][HALF_N * ROW_BYTES];
  };

  Codes codes[C::STAGES];
  // For each warpgroup, rows of 64 results on their way out.
  uint4 staged[2][STAGED_ROWS][8];
  u32 b_scales[C::STAGES][2][HALF_N];
  alignas(8) float ratios[C::STAGES][C::RESCALED ? C::TILE_M : 2];
  TileQueue queue;
  Tickets tickets;
  HeadStart head_start;
  Ring<C::STAGES> stages;
};

template <class C> DEVICE int first_weight_row(const Tile& tile, int half) {
  return tile.first_column + (C::GATED ? 0 : half * HALF_N);
}

// Shuffled weights are mapped as rows of tiles, 16 rows high, with 256 elements for each 128 of k.
template <class C> DEVICE Box weight_box(const MxGemmParams& p, const Tile& tile, int half, int block) {
  const int row = first_weight_row<C>(tile, half);
  return p.b_is_shuffled ? Box{block * 256, row / 16, tile.group} : Box{block * MxShared<C>::ROW_BYTES, row, tile.group};
}

template <class C> DEVICE void load_by_tma(const MxGemmParams& p, MxShared<C>& shared) {
  const u64 a_policy = cache_policy(false), b_policy = cache_policy(p.b_is_streamed);
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    const int a_rows = C::GATED ? 0 : (tile.rows + p.a_box_rows - 1) & -p.a_box_rows;
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance()) {
      if (block == Tickets::last_undrawn(tile)) shared.tickets.want(p.work);
      shared.stages.await_freed(stage);
      // The math warps read the weights with plain loads, which TMA's writes have to follow.
      fence_async();
      if (elect_one()) {
        auto& codes = shared.codes[stage.slot];
        Barrier& filled = shared.stages.filled[stage.slot];
        filled.arrive_expecting(a_rows * TILE_K * sizeof(u16) + sizeof(codes.b) + (p.scales_use_tma ? sizeof(shared.b_scales[0]) : 0));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          tma_load(codes.b[half], &p.b[half], weight_box<C>(p, tile, half, block), filled, b_policy);
          // Shuffled scales are mapped as rows of tiles, with a word for each of a tile's 32 rows.
          const Box scales = {block * 32, first_weight_row<C>(tile, half) / 32, tile.group};
          if (p.scales_use_tma) tma_load(shared.b_scales[stage.slot][half], &p.scale_descriptors[half], scales, filled, b_policy);
        }
#pragma unroll 1
        for (int row = 0; row < a_rows; row += p.a_box_rows) {
#pragma unroll
          for (int panel = 0; panel < TILE_K / PANEL_K; ++panel) {
            const Box box = {block * TILE_K + panel * PANEL_K, tile.first_row + row, tile.group * p.a_per_group};
            tma_load(codes.a[panel] + row * PANEL_K, &p.a, box, filled, a_policy);
          }
        }
      }
      __syncwarp();
    }
  });
}

// Each of two warps copies the scales of one half, unless TMA does, and gathers half of the rows.
template <class C> DEVICE void copy_scales_and_rows(const MxGemmParams& p, MxShared<C>& shared, int half) {
  constexpr int ROWS = C::TILE_M / 2;
  const MxPlane& scales = p.b_scales[half];
  const int lane = lane_index(), first_row = half * ROWS;
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    const int rows = smaller(tile.rows - first_row, ROWS), weight_row = first_weight_row<C>(tile, half) + lane;
    GatheredRows<ROWS> gathered(p.gather, tile.first_row + first_row, C::GATED ? rows : 0);
    const u8* words = ::locate(scales, tile.group, weight_row, 0);
    const float* ratios = p.ratios + i64(tile.group * p.a_per_group) * p.work.k_blocks * p.work.m + tile.first_row + first_row;
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance()) {
      shared.stages.await_freed(stage);
#pragma unroll
      for (int i = 0; i < HALF_N; i += WAVE) {
        const u32* word = reinterpret_cast<const u32*>(words + i * scales.row_stride);
        if (!p.scales_use_tma && weight_row + i < p.work.n) copy_async(&shared.b_scales[stage.slot][half][lane + i], word);
      }
      words += sizeof(u32) * scales.tile_rows;
      if constexpr (C::GATED) {
        auto& panels = shared.codes[stage.slot].a;
        gathered.template copy<TILE_K / PANEL_K>(panels[0] + first_row * PANEL_K, block * TILE_K * sizeof(u16), sizeof(panels[0]));
      }
      if constexpr (C::RESCALED) {
        for (int row = lane; row < rows; row += WAVE) copy_async(&shared.ratios[stage.slot][first_row + row], ratios + row);
        ratios += p.work.m;
      }
      shared.stages.filled[stage.slot].arrive_after_copies();
    }
  });
}

}  // namespace sm90
