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
// to copy the tile's next `block` of k, if it has one, as one group of copies.
//
// All warps load at about the same time, while the tensor cores idle. So the addresses are worked out once, and a
// `load` only steps them. It has no branch, which lets the compiler spread it among the multiplies.
template <class C, int TOKENS> class StageLoader {
  using Layout = MixedLayout<C>;
  // A warp copies 32 runs of 16 bytes at a time, and the block 32 rows of tokens.
  static constexpr int RUNS = Layout::ROW_BYTES / 16, WARP_BYTES = WAVE * 16, TOKEN_STEPS = ceil_div(TOKENS, 32);
  static constexpr int TOKEN_BYTES = Layout::PANELS * PANEL_BYTES;

  // The tile's part of k. In a K-grouped GEMM each part may be stored as a matrix of its own.
  struct Part {
    const u8* first;
    i64 row_stride;
    u32 row_bytes;
  };

  const MixedGemmParams& p;
  MmaShared<C>& shared;
  const Tile& tile;
  u32 thread;
  // Where the lane's next copy of each kind comes from. Gathered rows lie `gathered` rows further on.
  const u8 *codes[2], *tokens;
  const u32* scales;
  const float* factors;
  u32 gathered[TOKEN_STEPS] = {};
  // The blocks of weights and the panels of tokens in which the lane's run of 16 bytes exists. The rest are zeroed.
  int code_blocks, token_panels;
  // The lane's first place in a stage's weights.
  u32 code_place;

 public:
  DEVICE StageLoader(const MixedGemmParams& p, MmaShared<C>& shared, const Tile& tile, int warp)
      : p(p), shared(shared), tile(tile), thread(pinned(warp * WAVE + unhoisted_lane_index())) {
    find_tokens(), find_codes(), find_scales();
  }

  DEVICE void load_weights(int block, int stage) {
    const bool wanted = block < tile.k_blocks, exists = block < code_blocks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 to = shared_address(shared.codes[stage].b[half]);
      const i64 step = is_shuffled() ? WARP_BYTES : WAVE / RUNS * weight_part(half).row_stride;
      const u8* from = codes[half];
#pragma unroll
      for (int i = 0; i < RUNS / 2; ++i, from += step) {
        // Every other copy of plain rows has the last four of the swizzle's eight.
        const u32 flip = RUNS == 8 && i % 2 && !is_shuffled() ? 64 : 0;
        cp_async_zfill(to + (code_place ^ flip) + i * WARP_BYTES, from, exists, wanted);
      }
      codes[half] += (is_shuffled() ? WARP_ROWS : 1) * Layout::ROW_BYTES;
    }
    if constexpr (C::MX || C::BLOCK_FP8) {
      const MixedWeights& b = weights_of(p, tile);
      cp_async(&shared.b_scales[stage][scale_half()][thread / WAVE * WARP_ROWS + thread % WARP_ROWS], scales, wanted);
      scales += C::MX ? b.mx_scales[source(scale_half())].tile_rows : b.block_scales[source(scale_half())].block_stride;
    }
    cp_async_commit();
  }

  DEVICE void load_tokens(int block, int stage) {
    // With half the registers, there are none to keep what follows from it.
    if (C::RESIDENT > 1) thread = unhoisted_wave_index() * WAVE + unhoisted_lane_index();
    const int rows = block < tile.k_blocks ? tile.rows : 0;
    const i64 row_stride = token_part().row_stride;
#pragma unroll
    for (int i = 0; i < TOKEN_STEPS * Layout::PANELS; ++i) {
      const int step = i / Layout::PANELS, panel = i % Layout::PANELS;
      const u32 to = shared_address(shared.codes[stage].a[panel]) + (thread ^ token_row() % 8) * 16 + 32 * step * PANEL_BYTES;
      const u8* from = tokens + (C::GATED ? gathered[step] : 32 * step) * row_stride + panel * PANEL_BYTES;
      cp_async_zfill(to, from, block * Layout::PANELS + panel < token_panels, token_row() + 32 * step < rows);
    }
    tokens += TOKEN_BYTES;
    if constexpr (C::PROMOTES) {
      cp_async(&shared.a_factors[stage][factor_row()], factors, (C::FP8_TOKENS || p.a_factors.first) && factor_row() < rows);
      factors += p.a_factors.block_stride;
    }
    cp_async_commit();
  }

 private:
  DEVICE bool is_shuffled() const { return C::MX && p.b_is_shuffled; }
  // Unless they are gate and up, both halves have the same weights, and so need only one set of strides.
  static DEVICE int source(int half) { return C::GATED ? half : 0; }
  DEVICE int scale_half() const { return thread / WARP_ROWS % 2; }
  DEVICE int token_row() const { return thread / 8; }
  // Of the eight lanes that copy the same rows, the `i`th copies the factor of the `i`th.
  DEVICE int factor_row() const { return token_row() + thread % 8 * 32; }

  // Rows beyond the last are never stored, so any others will do for them.
  DEVICE int first_row(int half) const { return smaller(first_weight_row<C>(tile, 0, half) + int(thread / WAVE) * WARP_ROWS, p.work.n - WARP_ROWS); }

  // The matrix has `count` rows.
  DEVICE Part part_of(const CopiedRows& of, int matrix, int count, int stage_bytes) const {
    const u8* first = locate(of.rows, matrix, 0);
    if (!C::BLOCK_FP8 || C::GATED) return {first, of.rows.row_stride, of.bytes};
    const u32 before = tile.first_k_block * stage_bytes, own = tile.k_blocks * stage_bytes;
    return p.parts_in_turn ? Part{first + i64(count) * before, own, own} : Part{first + before, of.rows.row_stride, of.bytes - before};
  }
  DEVICE Part weight_part(int half) const { return part_of(weights_of(p, tile).rows[source(half)], matrix_of(p, tile), p.work.n, Layout::ROW_BYTES); }
  DEVICE Part token_part() const { return part_of(p.a_rows, tile.group, p.work.m, TOKEN_BYTES); }

  static DEVICE int steps_with(u32 run, const Part& part, u32 step) { return part.row_bytes / step + (run * 16 < part.row_bytes % step); }

  DEVICE const float* scale_of(const Scales& of, int matrix, i64 row) const {
    return of.first + matrix * of.group_stride + row * of.row_stride + tile.first_k_block * of.block_stride;
  }

  // Only a gated tile gathers.
  DEVICE void find_tokens() {
    const Part part = token_part();
    const u32 run = thread % 8;
    u32 with_factor = tile.first_row + factor_row();
#pragma unroll
    for (int i = 0; i < (C::GATED ? TOKEN_STEPS : 0); ++i) {
      if (const int row = token_row() + 32 * i; row < tile.rows) gathered[i] = token_of(p.gather, tile.first_row + row);
      if (run == i) with_factor = gathered[i];
    }
    tokens = part.first + (C::GATED ? 0 : tile.first_row + token_row()) * part.row_stride + run * 16;
    token_panels = steps_with(run, part, PANEL_BYTES);
    factors = scale_of(p.a_factors, tile.group, with_factor);
  }

  // Shuffled weights keep their order, in which a stage's share of 16 rows is one run of bytes. Plain rows are swizzled.
  DEVICE void find_codes() {
    const u32 lane = thread % WAVE, row = lane / RUNS, run = lane % RUNS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Part part = weight_part(half);
      codes[half] = part.first + first_row(half) * part.row_stride + (is_shuffled() ? lane * 16 : row * part.row_stride + run * 16);
    }
    code_blocks = is_shuffled() ? tile.k_blocks : steps_with(run, weight_part(0), Layout::ROW_BYTES);
    const u32 swizzle = is_shuffled() ? 0 : RUNS == 4 ? row / 2 : row;
    code_place = pinned(thread / WAVE * WARP_ROWS * Layout::ROW_BYTES + (lane ^ swizzle) * 16);
  }

  DEVICE void find_scales() {
    const int half = scale_half(), row = first_row(half) + thread % WARP_ROWS;
    const MixedWeights& b = weights_of(p, tile);
    if constexpr (C::MX) scales = reinterpret_cast<const u32*>(::locate(b.mx_scales[half], matrix_of(p, tile), row, 0));
    if constexpr (C::BLOCK_FP8) scales = reinterpret_cast<const u32*>(scale_of(b.block_scales[half], matrix_of(p, tile), row >> p.block_scale_shift));
  }
};

}  // namespace nv
