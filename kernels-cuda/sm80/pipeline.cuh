// The stages of the mma.sync GEMM, and the cp.async copies with which every warp helps to fill them.
#pragma once

#include "common/mixed_layout.cuh"

namespace nv {

template <class C> union MmaShared {
  struct {
    typename MixedLayout<C>::Codes codes[C::STAGES];
    // For each row of weights: four MX scales, or the bits of block FP8's one.
    u32 b_scales[C::STAGES][2][SLAB_ROWS];
    float a_factors[C::STAGES][C::TILE_M];
  };
  // The epilogue reuses the stages. The padding spreads the rows of activations over the banks.
  uint4 store_buffers[2][C::BUFFER_ROWS][8];
  float activated[C::GATED && C::FP8_TOKENS ? C::TILE_M : 1][TILE_K + 4];
};

// Each warp copies its own 16 rows of both halves of the weights, and all of them share the tokens.
template <class C, int TOKENS> class StageLoader {
  using Layout = MixedLayout<C>;
  // A warp copies 32 runs of 16 bytes at a time, and the block 32 rows of tokens.
  static constexpr int RUNS = Layout::ROW_BYTES / 16, WARP_BYTES = WAVE * 16, TOKEN_STEPS = ceil_div(TOKENS, 32);

  const MixedGemmParams& p;
  MmaShared<C>& shared;
  const Tile& tile;
  int warp, lane = unhoisted_lane_index();
  u32 tokens[TOKEN_STEPS] = {}, scaled_token = 0;

 public:
  DEVICE StageLoader(const MixedGemmParams& p, MmaShared<C>& shared, const Tile& tile, int warp) : p(p), shared(shared), tile(tile), warp(warp) {
#pragma unroll
    for (int i = 0; i < TOKEN_STEPS; ++i)
      if (const int row = thread() / 8 + 32 * i; row < tile.rows) tokens[i] = token(row);
    if (C::PROMOTES && thread() < tile.rows) scaled_token = token(thread());
  }

  // Starts to copy the tile's `block` of k, if it has one, as one group of copies.
  DEVICE void load(int block, int stage) {
    if (block < tile.k_blocks) {
      // Addresses that were kept from one stage to the next would take too many registers.
      lane = unhoisted_lane_index();
      load_weights(block, stage, 0), load_weights(block, stage, 1);
      load_tokens(block, stage);
      load_scales(tile.first_k_block + block, stage);
    }
    cp_async_commit();
  }

 private:
  DEVICE int thread() const { return warp * WAVE + lane; }
  DEVICE u32 token(int row) const { return C::GATED ? token_of(p.gather, tile.first_row + row) : tile.first_row + row; }

  // Rows beyond the last are never stored, so any others will do for them.
  DEVICE int first_row(int half) const { return smaller(first_weight_row<C>(tile, 0, half) + warp * WARP_ROWS, p.work.n - WARP_ROWS); }

  // The tile's part of k. In a K-grouped GEMM each part may be stored as a matrix of its own, with `count` rows.
  struct Part {
    const u8* first;
    i64 row_stride;
    u32 row_bytes;
  };
  DEVICE Part part_of(const CopiedRows& of, int matrix, int count, int stage_bytes) const {
    const u8* first = locate(of.rows, matrix, 0);
    if (!C::BLOCK_FP8 || C::GATED) return {first, of.rows.row_stride, of.bytes};
    const u32 before = tile.first_k_block * stage_bytes, own = tile.k_blocks * stage_bytes;
    return p.parts_in_turn ? Part{first + i64(count) * before, own, own} : Part{first + before, of.rows.row_stride, of.bytes - before};
  }

  // Shuffled weights keep their order, in which a stage's share of 16 rows is one run of bytes. Plain rows are swizzled.
  DEVICE void load_weights(int block, int stage, int half) {
    const Part part = part_of(weights_of(p, tile).rows[half], matrix_of(p, tile), p.work.n, Layout::ROW_BYTES);
    const bool shuffled = C::MX && p.b_is_shuffled;
    const int row = lane / RUNS, run = lane % RUNS;
    const u32 byte = block * Layout::ROW_BYTES + run * 16;
    const bool exists = shuffled || byte < part.row_bytes;
    const u8* from = part.first + first_row(half) * part.row_stride;
    from += shuffled ? i64(block) * WARP_ROWS * Layout::ROW_BYTES + lane * 16 : row * part.row_stride + (exists ? byte : 0);
    const u32 to = shared_address(shared.codes[stage].b[half]) + warp * WARP_ROWS * Layout::ROW_BYTES;
#pragma unroll
    for (int i = 0; i < RUNS / 2; ++i) {
      const int further = i * WAVE / RUNS, swizzled = run ^ (RUNS == 4 ? row / 2 % 4 : (row + further) % 8);
      cp_async_zfill(to + i * WARP_BYTES + (shuffled ? lane : row * RUNS + swizzled) * 16, from, exists);
      from += shuffled ? WARP_BYTES : WAVE / RUNS * part.row_stride;
    }
  }

  DEVICE void load_tokens(int block, int stage) {
    const Part part = part_of(p.a_rows, tile.group, p.work.m, Layout::PANELS * PANEL_BYTES);
    const int row = thread() / 8, run = lane % 8;
#pragma unroll
    for (int i = 0; i < TOKEN_STEPS * Layout::PANELS; ++i) {
      const int step = i / Layout::PANELS, panel = i % Layout::PANELS;
      const u32 byte = (block * Layout::PANELS + panel) * PANEL_BYTES + run * 16;
      const u32 to = shared_address(shared.codes[stage].a[panel]) + (row + 32 * step) * PANEL_BYTES + (run ^ row % 8) * 16;
      const bool exists = byte < part.row_bytes;
      if (row + 32 * step < tile.rows) cp_async_zfill(to, part.first + tokens[step] * part.row_stride + (exists ? byte : 0), exists);
    }
  }

  DEVICE void load_scales(int block, int stage) {
    const auto scale = [&](const Scales& of, int matrix, i64 row) {
      return of.first + matrix * of.group_stride + row * of.row_stride + block * of.block_stride;
    };
    const int half = lane / WARP_ROWS, row = first_row(half) + lane % WARP_ROWS;
    const MixedWeights& b = weights_of(p, tile);
    u32* to = &shared.b_scales[stage][half][warp * WARP_ROWS + lane % WARP_ROWS];
    if constexpr (C::MX) cp_async(to, reinterpret_cast<const u32*>(::locate(b.mx_scales[half], matrix_of(p, tile), row, 4 * block)));
    if constexpr (C::BLOCK_FP8) cp_async(to, reinterpret_cast<const u32*>(scale(b.block_scales[half], matrix_of(p, tile), row >> p.block_scale_shift)));
    if (C::PROMOTES && p.a_factors.first && thread() < tile.rows)
      cp_async(&shared.a_factors[stage][thread()], scale(p.a_factors, tile.group, scaled_token));
  }
};

}  // namespace nv
