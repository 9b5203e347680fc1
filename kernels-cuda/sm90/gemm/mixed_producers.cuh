// The shared memory of the mixed-input GEMM, and the producer warps that fill it.
#pragma once

#include "common/mixed_layout.cuh"
#include "sm90/gemm/gather.cuh"
#include "sm90/pipeline/warp_roles.cuh"

namespace nv {

// ---- Shared memory ----

template <class C> struct MixedShared : MixedLayout<C> {
  using MixedLayout<C>::PARTS, MixedLayout<C>::PART_ROWS;
  // A gated tile has 128 columns. If a stage holds only half of them, the tile runs through k twice.
  static constexpr bool HAS_TWO_PASSES = C::GATED && C::SLABS == 1;
  static constexpr bool HAS_FACTORS = C::FP8_TOKENS || C::RESCALED;

  typename MixedLayout<C>::Codes codes[C::STAGES];
  // Four MX scales for each row, or the bits of block FP8's one for each part.
  u32 b_scales[C::STAGES][PARTS][C::MX ? PART_ROWS : 1];
  union {
    // Each warpgroup of a BF16 consumer collects rows of 64 results here.
    uint4 store_buffers[2][C::FOLDED ? 1 : C::BUFFER_ROWS][8];
    // The gated FP8 consumers collect rows of activations. The padding spreads the rows over the banks.
    u16 activated[C::FOLDED && C::GATED ? C::BUFFER_ROWS : 1][TILE_K + 8];
    float unquantized[C::BLOCK_FP8 && C::GATED ? C::BUFFER_ROWS : 1][C::BLOCK_FP8 ? TILE_K + 4 : 1];
    // Each thread's activations of the first pass wait here for those of the second.
    uint2 first_pass[HAS_TWO_PASSES ? C::TILE_M / 16 : 1][HAS_TWO_PASSES ? CONSUMER_THREADS : 1];
  };
  // The values of `p.a_factors`, each at its `factor_place`.
  alignas(16) float a_factors[C::STAGES][HAS_FACTORS ? C::TILE_M : 4];
  TileQueue queue;
  TileCounter tile_counter;
  PdlHandover handover;
  Pipeline<C::STAGES> pipeline;

  static DEVICE int passes(const Work& work, const Tile& tile) { return HAS_TWO_PASSES && tile.first_column + PART_ROWS < work.n ? 2 : 1; }
};

// Puts side by side the four of each 16 tokens whose accumulators one lane holds.
DEVICE int factor_place(int token) { return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2; }

// ---- Producers ----

// To TMA, each 16 rows of shuffled weights are one row, with 256 elements for each block of k. Folded ones
// are swizzled, so there the 16 rows are one matrix, with 8 rows of 128 bytes for each block of k.
template <class C> DEVICE TmaCoord weight_coord(const MixedGemmParams& p, int matrix, int row, int block) {
  if (C::FOLDED && p.b_is_shuffled) return {0, block * 8, matrix * (p.work.n / 16) + row / 16};
  return C::MX && p.b_is_shuffled ? TmaCoord{block * 256, row / 16, matrix} : TmaCoord{block * MixedShared<C>::ROW_BYTES, row, matrix};
}

// Brings into L2 what the consumers will load for this row in the four stages from `block` on.
DEVICE void prefetch_group_scales(const GroupScales& of, int group, int row, int block) {
  // Those in between share a line with the first or the last.
#pragma unroll 1
  for (int run = block ? 4 * block + 15 : 0; run <= 4 * block + 15; run += 15) {
    prefetch_l2(row_of(of.scales, row, group) + index_of(of, run) * (of.scales.kind == KIND_F32 ? 4 : 2));
    if (of.zero_points.address) prefetch_l2(row_of(of.zero_points, row, group) + index_of(of, run));
  }
}

// Calls `produce` with each pass of each of the block's tiles.
template <class C> DEVICE void for_each_pass(const MixedGemmParams& p, MixedShared<C>& shared, auto produce) {
  for_each_queued_tile(shared.queue, [&](const Tile& tile) {
#pragma unroll 1
    for (int pass = 0; pass < shared.passes(p.work, tile); ++pass) produce(tile, pass);
  });
}

template <CacheHint B_HINT, class C> DEVICE void produce_by_tma(const MixedGemmParams& p, MixedShared<C>& shared) {
  constexpr int PANELS = MixedShared<C>::PANELS, PANEL_K = MixedShared<C>::PANEL_K;
  PipelineState<C::STAGES> state;
  for_each_pass(p, shared, [&](const Tile& tile, int pass) {
    const int a_rows = C::GATHERS ? 0 : ceil_div<u32>(tile.rows, p.a_box_rows) * p.a_box_rows;
    const MixedWeights& b = weights_of(p, tile);
    const int matrix = matrix_of(p, tile);
    const int request_at = pass == shared.passes(p.work, tile) - 1 ? TileCounter::blocks_before_request(tile) : -1;
    for (int block = 0; block < tile.k_blocks; ++block, state.advance()) {
      if (block == request_at) shared.tile_counter.request(p.work);
      shared.pipeline.producer_acquire(state);
      // The consumers read the weights through the generic proxy, and TMA overwrites them through the async proxy.
      fence_proxy_async_shared();
      if (elect_one()) {
        auto& codes = shared.codes[state.stage];
        Mbarrier& full = shared.pipeline.full[state.stage];
        full.arrive_and_expect_tx(a_rows * PANELS * PANEL_BYTES + sizeof(codes.b) + (C::MX && p.scales_use_tma ? sizeof(shared.b_scales[0]) : 0));
#pragma unroll
        for (int part = 0; part < shared.PARTS; ++part) {
          const int row = first_weight_row<C>(tile, pass, part);
          tma_load<B_HINT>(codes.b[part], &b.descriptors[part], weight_coord<C>(p, matrix, row, block), full);
          // To TMA, each 32 rows of shuffled scales are one row, with 32 words for each block of k.
          const TmaCoord scales = {block * 32, row / 32, matrix};
          if (C::MX && p.scales_use_tma) tma_load<B_HINT>(shared.b_scales[state.stage][part], &b.scale_descriptors[part], scales, full);
        }
#pragma unroll 1
        for (int row = 0; row < a_rows; row += p.a_box_rows) {
#pragma unroll
          for (int panel = 0; panel < PANELS; ++panel) {
            const TmaCoord at = {block * C::STAGE_K + panel * PANEL_K, tile.first_row + row, tile.group * p.a_per_group};
            tma_load(codes.a[panel] + row * PANEL_BYTES, &p.a, at, full);
          }
        }
      }
      __syncwarp();
    }
  });
}

// Each of two warps copies or prefetches the scales of one part, unless TMA loads them, and copies the factors of half
// of the rows, which it may also gather.
template <class C> DEVICE void produce_by_cp_async(const MixedGemmParams& p, MixedShared<C>& shared, int half) {
  constexpr int ROWS = C::TILE_M / 2, PANELS = MixedShared<C>::PANELS;
  const int lane = lane_index(), first_row = half * ROWS;
  PipelineState<C::STAGES> state;
  for_each_pass(p, shared, [&](const Tile& tile, int pass) {
    const int rows = smaller(tile.rows - first_row, ROWS), weight_row = first_weight_row<C>(tile, pass, half) + lane;
    GatheredRows<ROWS> gathered(p.gather, tile.first_row + first_row, C::GATHERS ? rows : 0);
    const MxPlane& scales = weights_of(p, tile).mx_scales[half];
    const u8* words = ::locate(scales, matrix_of(p, tile), weight_row, 0);
    const Scales& tiles = weights_of(p, tile).block_scales[half];
    const float* tile_scale = tiles.first + matrix_of(p, tile) * tiles.group_stride + smaller(weight_row, p.work.n - 1) / TILE_K * tiles.row_stride;
    const float* factors = p.a_factors.first + tile.group * p.a_factors.group_stride;
    if (!C::GATHERS) factors += (tile.first_row + first_row + lane) * p.a_factors.row_stride;
    for (int block = 0; block < tile.k_blocks; ++block, state.advance()) {
      if (MixedShared<C>::HAS_GROUP_SCALES && block % 4 == 0) {
#pragma unroll 1
        for (int row = weight_row; row < smaller(weight_row + shared.PART_ROWS, p.work.n); row += WAVE)
          prefetch_group_scales(weights_of(p, tile).group_scales[half], matrix_of(p, tile), row, block);
      }
      shared.pipeline.producer_acquire(state);
      if (C::MX && !p.scales_use_tma && half < shared.PARTS) {
#pragma unroll
        for (int i = 0; i < shared.PART_ROWS; i += WAVE) {
          const u32* word = reinterpret_cast<const u32*>(words + i * scales.row_stride);
          if (weight_row + i < p.work.n) cp_async(&shared.b_scales[state.stage][half][lane + i], word);
        }
        words += sizeof(u32) * scales.tile_rows;
      }
      if (C::BLOCK_FP8 && lane == 0) cp_async(shared.b_scales[state.stage][half], reinterpret_cast<const u32*>(tile_scale + block * tiles.block_stride));
      if constexpr (C::GATHERS) {
        auto& panels = shared.codes[state.stage].a;
        gathered.template copy<PANELS>(panels[0] + first_row * PANEL_BYTES, block * PANELS * PANEL_BYTES, sizeof(panels[0]));
      }
      if constexpr (MixedShared<C>::HAS_FACTORS) {
        // A row's place moves with it from one 32 to the next.
        float* to = &shared.a_factors[state.stage][factor_place(first_row + lane)];
#pragma unroll
        for (int i = 0; i < gathered.OWN; ++i) {
          const i64 row = C::GATHERS ? gathered.own[i] : i * WAVE;
          if (lane + i * WAVE < rows) cp_async(to + i * WAVE, factors + row * p.a_factors.row_stride);
        }
        factors += p.a_factors.block_stride;
      }
      shared.pipeline.full[state.stage].arrive_after_cp_async();
    }
  });
}

}  // namespace nv
