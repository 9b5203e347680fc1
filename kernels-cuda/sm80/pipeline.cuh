// The stages of the mma.sync GEMM, and the cp.async copies with which every warp helps to fill them.
#pragma once

#include "common/mixed_layout.cuh"

namespace nv {

// There is room for only so many beside the largest stages.
constexpr int LISTED_TILES = 12, LISTING_WARPS = 4;

// A block's next tiles. The list after this one starts with the tile `next`.
struct TileList {
  Tile tiles[LISTED_TILES];
  u32 next;
  // Where each warp is in the list.
  int places[CONSUMER_WARPS];
};

template <class C> struct MmaShared {
  union {
    struct {
      typename MixedLayout<C>::Codes codes[C::STAGES];
      // For each row of weights: four MX scales, or the bits of block FP8's one.
      u32 b_scales[C::STAGES][2][C::MX || C::BLOCK_FP8 ? SLAB_ROWS : 1];
      float a_factors[C::STAGES][C::PROMOTES ? C::TILE_M : 1];
    };
    // The epilogue reuses the stages. The padding spreads the rows of activations over the banks.
    uint4 store_buffers[2][C::BUFFER_ROWS][8];
    float unquantized[C::GATED && C::FP8_TOKENS ? C::BUFFER_ROWS : 1][TILE_K + 4];
  };
  TileList list;
};

// Each warp copies its own 16 rows of both halves of the weights, and all of them share the tokens. Each `load` starts
// to copy the tile's `block` of k, if it has one, as one group of copies.
template <class C, int TOKENS> class StageLoader {
  using Layout = MixedLayout<C>;
  // A warp copies 32 runs of 16 bytes at a time, and the block 32 rows of tokens.
  static constexpr int RUNS = Layout::ROW_BYTES / 16, WARP_BYTES = WAVE * 16, TOKEN_STEPS = ceil_div(TOKENS, 32);
  // Working out the addresses takes longer than a short tile's multiplies. A tall one has no registers to keep them.
  static constexpr bool KEEPS_ADDRESSES = TOKENS <= 16;

  // The tile's part of k. In a K-grouped GEMM each part may be stored as a matrix of its own.
  struct Part {
    const u8* first;
    i64 row_stride;
    u32 row_bytes;
  };
  // Where the lane's first copy of each kind comes from, in the tile's first block of k.
  struct WeightSources {
    const u8 *codes[2], *scales;
  };

  const MixedGemmParams& p;
  MmaShared<C>& shared;
  const Tile& tile;
  int warp, lane = unhoisted_lane_index();
  u32 gathered[TOKEN_STEPS] = {};
  WeightSources kept;

 public:
  DEVICE StageLoader(const MixedGemmParams& p, MmaShared<C>& shared, const Tile& tile, int warp) : p(p), shared(shared), tile(tile), warp(warp) {
#pragma unroll
    for (int i = 0; i < TOKEN_STEPS; ++i)
      if (const int row = thread() / 8 + 32 * i; C::GATED && row < tile.rows) gathered[i] = token_of(p.gather, tile.first_row + row);
    if constexpr (KEEPS_ADDRESSES) {
      kept = weight_sources();
      asm volatile("" : "+l"(kept.codes[0]), "+l"(kept.codes[1]), "+l"(kept.scales));
    }
  }

  DEVICE void load_weights(int block, int stage) {
    if (block < tile.k_blocks) {
      if (!KEEPS_ADDRESSES) lane = unhoisted_lane_index();
      const WeightSources from = KEEPS_ADDRESSES ? kept : weight_sources();
      load_codes(from.codes[0], block, stage, 0), load_codes(from.codes[1], block, stage, 1);
      const int half = lane / WARP_ROWS;
      const MixedWeights& b = weights_of(p, tile);
      const i64 step = C::MX ? b.mx_scales[half].tile_rows : b.block_scales[half].block_stride;
      u32* to = &shared.b_scales[stage][half][warp * WARP_ROWS + lane % WARP_ROWS];
      if constexpr (C::MX || C::BLOCK_FP8) cp_async(to, reinterpret_cast<const u32*>(from.scales) + block * step);
    }
    cp_async_commit();
  }

  DEVICE void load_tokens(int block, int stage) {
    // With few tokens, most warps have none.
    if (block < tile.k_blocks && 4 * warp < tile.rows) {
      lane = unhoisted_lane_index();
      const Part part = part_of(p.a_rows, tile.group, p.work.m, Layout::PANELS * PANEL_BYTES);
      const int row = thread() / 8, run = lane % 8;
#pragma unroll
      for (int i = 0; i < TOKEN_STEPS * Layout::PANELS; ++i) {
        const int step = i / Layout::PANELS, panel = i % Layout::PANELS;
        const u32 byte = (block * Layout::PANELS + panel) * PANEL_BYTES + run * 16;
        const u32 to = shared_address(shared.codes[stage].a[panel]) + (row + 32 * step) * PANEL_BYTES + (run ^ row % 8) * 16;
        const bool exists = byte < part.row_bytes;
        if (row + 32 * step < tile.rows) cp_async_zfill(to, part.first + token(gathered[step], row + 32 * step) * part.row_stride + (exists ? byte : 0), exists);
      }
      // Of the eight lanes that copy the same rows, the `i`th copies the factor of the `i`th.
      u32 own = gathered[0];
#pragma unroll
      for (int i = 1; i < TOKEN_STEPS; ++i) own = run == i ? gathered[i] : own;
      if (C::PROMOTES && p.a_factors.first && row + 32 * run < tile.rows)
        cp_async(&shared.a_factors[stage][row + 32 * run], scale_of(p.a_factors, tile.group, token(own, row + 32 * run)) + block * p.a_factors.block_stride);
    }
    cp_async_commit();
  }

 private:
  DEVICE int thread() const { return warp * WAVE + lane; }
  // Only a gated tile gathers. The others need no registers for their tokens.
  DEVICE u32 token(u32 if_gathered, int row) const { return C::GATED ? if_gathered : tile.first_row + row; }
  DEVICE bool is_shuffled() const { return C::MX && p.b_is_shuffled; }

  // Rows beyond the last are never stored, so any others will do for them.
  DEVICE int first_row(int half) const { return smaller(first_weight_row<C>(tile, 0, half) + warp * WARP_ROWS, p.work.n - WARP_ROWS); }

  // The matrix has `count` rows.
  DEVICE Part part_of(const CopiedRows& of, int matrix, int count, int stage_bytes) const {
    const u8* first = locate(of.rows, matrix, 0);
    if (!C::BLOCK_FP8 || C::GATED) return {first, of.rows.row_stride, of.bytes};
    const u32 before = tile.first_k_block * stage_bytes, own = tile.k_blocks * stage_bytes;
    return p.parts_in_turn ? Part{first + i64(count) * before, own, own} : Part{first + before, of.rows.row_stride, of.bytes - before};
  }
  DEVICE Part weight_part(int half) const { return part_of(weights_of(p, tile).rows[half], matrix_of(p, tile), p.work.n, Layout::ROW_BYTES); }

  DEVICE const float* scale_of(const Scales& of, int matrix, i64 row) const {
    return of.first + matrix * of.group_stride + row * of.row_stride + tile.first_k_block * of.block_stride;
  }

  DEVICE WeightSources weight_sources() const {
    WeightSources of = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Part part = weight_part(half);
      of.codes[half] = part.first + first_row(half) * part.row_stride + (is_shuffled() ? lane * 16 : lane / RUNS * part.row_stride);
    }
    const int half = lane / WARP_ROWS, row = first_row(half) + lane % WARP_ROWS;
    const MixedWeights& b = weights_of(p, tile);
    if constexpr (C::MX) of.scales = ::locate(b.mx_scales[half], matrix_of(p, tile), row, 0);
    if constexpr (C::BLOCK_FP8) of.scales = reinterpret_cast<const u8*>(scale_of(b.block_scales[half], matrix_of(p, tile), row >> p.block_scale_shift));
    return of;
  }

  // Shuffled weights keep their order, in which a stage's share of 16 rows is one run of bytes. Plain rows are swizzled.
  DEVICE void load_codes(const u8* from, int block, int stage, int half) {
    const u32 to = shared_address(shared.codes[stage].b[half]) + warp * WARP_ROWS * Layout::ROW_BYTES;
    if (is_shuffled()) {
      from += u64(block) * WARP_ROWS * Layout::ROW_BYTES;
#pragma unroll
      for (int i = 0; i < RUNS / 2; ++i) cp_async_zfill(to + i * WARP_BYTES + lane * 16, from + i * WARP_BYTES, true);
      return;
    }
    const Part part = weight_part(half);
    const u32 row = u32(lane) / RUNS, run = u32(lane) % RUNS, byte = block * Layout::ROW_BYTES + run * 16;
    const bool exists = byte < part.row_bytes;
    from += exists ? byte : 0;
#pragma unroll
    for (int i = 0; i < RUNS / 2; ++i, from += WAVE / RUNS * part.row_stride) {
      const u32 swizzled = run ^ (RUNS == 4 ? row / 2 % 4 : (row + i * WAVE / RUNS) % 8);
      cp_async_zfill(to + i * WARP_BYTES + (row * RUNS + swizzled) * 16, from, exists);
    }
  }
};

}  // namespace nv
