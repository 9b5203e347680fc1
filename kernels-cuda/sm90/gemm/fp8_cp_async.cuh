// The FP8 GEMM's producers for what TMA cannot load: strided scales and gathered rows. They use cp.async.
#pragma once

#include "sm90/gemm/gather.cuh"
#include "sm90/pipeline/warp_roles.cuh"

namespace nv {

template <class C> struct Fp8Shared;

// An ALIGNED tile starts on a multiple of this, so each such run of columns has one 128x128 scale. Any other tile
// starts on a multiple of 16, and has the scales of the two blocks that it may lie in.
constexpr int SCALE_COLUMNS = 64;

DEVICE const float* first_scale(const Scales& scales, const Tile& tile, int row) {
  return scales.first + tile.group * scales.group_stride + row * scales.row_stride +
         tile.first_k_block * scales.block_stride;
}

// Returns the scales of a tile's `b`, or of its up weights.
template <class C> DEVICE const Scales& weight_scales(const GemmParams& p, const Tile& tile, bool up) {
  if (!C::ROW_SCALES && tile.group == p.shared_weights.group) return p.shared_weights.scales[up];
  return up ? p.gating.up_scales : p.b_scales;
}

// Copies the scales that TMA does not load. They are copied one by one, which is why they may have any strides.
template <bool A_USES_TMA, class C> DEVICE void produce_scales(const GemmParams& p, Fp8Shared<C>& shared, int lanes) {
  const int lane = lane_index();
  PipelineState<C::STAGES> state;
  for_each_queued_tile(shared.queue, [&](const Tile& tile) {
    // Of a gated tile's four runs of columns, the last two are those of the up weights.
    const Scales& weights = weight_scales<C>(p, tile, C::GATED && lane >= 2);
    const int column = !C::ALIGNED ? (tile.first_column / TILE_K + lane) * TILE_K
                                   : tile.first_column + (C::GATED && lane < 4 ? 0 : lane * (C::ROW_SCALES ? 1 : SCALE_COLUMNS));
    const int end_column = smaller(tile.first_column + C::TILE_N, p.work.n);
    const i64 b_step = weights.block_stride;
    const float* a = first_scale(p.a_scales, tile, tile.first_row + lane);
    const float* b = first_scale(weights, tile, C::ROW_SCALES ? column : column / TILE_K);
    for (int block = 0; block < tile.k_blocks; ++block, state.advance()) {
      shared.pipeline.producer_acquire(state);
      auto& to = shared.scales[state.stage];
      if (!A_USES_TMA) {
#pragma unroll
        for (int i = 0; i < C::TILE_M; i += WAVE)
          if (lane + i < tile.rows) cp_async(to.of_rows(tile) + lane + i, a + i * p.a_scales.row_stride);
      }
#pragma unroll
      for (int i = 0; i < Fp8Shared<C>::B_SCALES; i += WAVE)
        if (column + i < end_column) cp_async(&to.b[lane + i], b + i * p.b_scales.row_stride);
      // A lane that does not arrive could otherwise fall a whole phase behind.
      __syncwarp();
      if (lane < lanes) shared.pipeline.full[state.stage].arrive_after_cp_async();
      a += p.a_scales.block_stride, b += b_step;
    }
  }, A_USES_TMA && p.work.early == EARLY_WEIGHTS);
}

// The epilogue reads the addend `c`, and all blocks finish their tiles at about the same time. So its rows are
// prefetched into L2 a few at a time, during a tile's last blocks of k. This warp follows the pipeline only for pace.
template <class C> DEVICE void prefetch_addend(const GemmParams& p, Fp8Shared<C>& shared) {
  constexpr int ROWS = 16;
  const int width = p.out_is_f32 ? 4 : 2;
  PipelineState<C::STAGES> state;
  for_each_queued_tile(shared.queue, [&](const Tile& tile) {
    const int bytes = smaller(C::TILE_N, p.work.n - tile.first_column) * width;
    const u8* first = locate(p.c, tile.group, tile.first_row) + i64(tile.first_column) * width;
    for (int left = tile.k_blocks - 1; left >= 0; --left, state.advance()) {
      shared.pipeline.producer_acquire(state);
      if (elect_one()) shared.pipeline.full[state.stage].arrive();
      if (const int row = left * ROWS + lane_index(); lane_index() < ROWS && row < tile.rows) prefetch_l2_bulk(first + row * p.c.row_stride, bytes);
    }
  });
}

// Copies up to 64 rows of `a` from their tokens, with their scales.
template <class C> DEVICE void produce_gathered_a(const GemmParams& p, Fp8Shared<C>& shared, int first_row) {
  using Gathered = GatheredRows<smaller(C::TILE_M, WGMMA_M)>;
  const int lane = lane_index();
  PipelineState<C::STAGES> state;
  for_each_queued_tile(shared.queue, [&](const Tile& tile) {
    Gathered gathered(p.gating.gather, tile.first_row + first_row, tile.rows - first_row);
    // Lanes 0 and 2 of the first warp also copy the scales of the gate and up weights.
    const Scales& weights = weight_scales<C>(p, tile, lane > 0);
    const bool copies_b = first_row == 0 && (lane == 0 || lane == 2) && tile.rows > 0;
    const float* b = first_scale(weights, tile, tile.first_column / TILE_K);
    const i64 b_step = weights.block_stride;
    for (int block = tile.first_k_block; block < tile.first_k_block + tile.k_blocks; ++block, state.advance()) {
      shared.pipeline.producer_acquire(state);
      gathered.copy(shared.codes[state.stage].a + first_row * TILE_K, block * TILE_K);
#pragma unroll
      for (int i = 0; i < Gathered::OWN; ++i) {
        const float* scale = p.a_scales.first + u64(gathered.own[i]) * u32(p.work.k_blocks) + block;
        if (lane + i * WAVE < gathered.rows) cp_async(shared.scales[state.stage].of_rows(tile) + first_row + lane + i * WAVE, scale);
      }
      if (copies_b) cp_async(&shared.scales[state.stage].b[lane], b);
      b += b_step;
      shared.pipeline.full[state.stage].arrive_after_cp_async();
    }
  });
}

}  // namespace nv
