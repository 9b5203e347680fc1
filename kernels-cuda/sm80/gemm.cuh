// The GEMM for cards without WGMMA, in every weight format. `C` is one row of variants.rs.
//
// It has the tiles, the decoders and the epilogue of Hopper's mixed-input GEMM. But each of its eight warps both loads
// and multiplies, with cp.async, ldmatrix and mma.sync, and its shared memory fits in 99 KB.
#pragma once

#include "common/tile_sums.cuh"
#include "sm80/pipeline.cuh"

namespace nv {

template <class C, int TOKENS> class MmaTile : TileSums<C, TOKENS> {
  using Sums = TileSums<C, TOKENS>;
  using Sums::p, Sums::shared, Sums::tile, Sums::warp, Sums::lane, Sums::accum, Sums::decoder, Sums::ACCUM;

 public:
  using Sums::Sums;

  DEVICE void run() {
    mainloop();
    // The epilogue reuses the stages, and the next tile its buffers.
    sync_block();
    this->epilogue();
    sync_block();
  }

 private:
  DEVICE void mainloop() {
    StageLoader<C, TOKENS> loader(p, shared, tile, warp);
    loader.load_weights(0, 0);
#pragma unroll 1
    for (int block = 1; block < C::STAGES; ++block) loader.load_tokens(block - 1, block - 1), loader.load_weights(block, block);
#pragma unroll 1
    for (int block = 0; block < tile.k_blocks; ++block) {
      const int stage = u32(block) % C::STAGES;
      // After this barrier the stage is full, and every warp has left the one before it.
      cp_async_wait<2 * C::STAGES - 3>();
      sync_block();
      loader.load_tokens(block + C::STAGES - 1, (stage ? stage : C::STAGES) - 1);
      decoder.begin_stage(stage);
      if constexpr (C::FP8_TOKENS) multiply_fp8(stage);
      else if constexpr (C::PROMOTES) multiply_and_promote(stage);
      else this->multiply_stage(accum, stage);
      // A warp's weights are its own, so it replaces them without waiting for the others.
      __syncwarp();
      loader.load_weights(block + C::STAGES, stage);
    }
    decoder.finish(accum);
  }

  // Scales the stage's sums of one half and eight tokens, and adds them to the accumulators.
  DEVICE void promote(const float* partial, int stage, int half, int eight) {
    const float2 of_tokens = p.a_factors.first ? *reinterpret_cast<const float2*>(&shared.a_factors[stage][8 * eight + lane % 4 * 2]) : float2{1, 1};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float of_row = C::BLOCK_FP8 ? float_of(shared.b_scales[stage][half][warp * WARP_ROWS + lane / 4 + i / 2 * 8]) : 1;
      float& sum = accum[half][4 * eight + i];
      sum = fmaf(partial[i], of_row * (i % 2 ? of_tokens.y : of_tokens.x), sum);
    }
  }

  DEVICE void multiply_and_promote(int stage) {
    float partial[2][ACCUM] = {};
    this->multiply_stage(partial, stage);
#pragma unroll
    for (int i = 0; i < TOKENS / 4; ++i) promote(&partial[i % 2][i / 2 * 4], stage, i % 2, i / 2);
  }

  // The stage's weights stay in registers, so that only a few tokens have partial sums at a time.
  DEVICE void multiply_fp8(int stage) {
    const auto& codes = shared.codes[stage];
    u32 weights[2][2][2][4];  // The indices are the half, each 64 of k and each 32.
#pragma unroll
    for (int i = 0; i < 4; ++i) decoder.template decode<true>(weights[i / 2][i % 2], codes.b[i / 2], i / 2, i % 2);
#pragma unroll
    for (int eight = 0; eight < TOKENS / 8; ++eight) {
      // Rows beyond the last need no work. The branch also keeps the compiler from loading all tokens first, and spilling.
      if (eight > 0 && eight % 2 == 0 && 8 * eight >= tile.rows) break;
      float partial[2][4] = {};
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        u32 tokens[4];
        ldmatrix_x4(tokens, shared_address(codes.a[0]) + (8 * eight + lane % 8) * PANEL_BYTES + (4 * run + lane / 8 ^ lane % 8) * 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) mma_e4m3(partial[i % 2], weights[i % 2][run][i / 2], tokens[i / 2 * 2], tokens[i / 2 * 2 + 1]);
      }
      promote(partial[0], stage, 0, eight), promote(partial[1], stage, 1, eight);
    }
  }
};

// The blocks take tiles in turn, and so do the warps that list a block's tiles.
struct ListDealer {
  u32 start, place;

  DEVICE u32 first() const { return start; }
  DEVICE u32 after(const Work&, u32 at, u32, u32) const { return place < LISTED_TILES ? at + LISTING_WARPS * block_count() : ~0u; }
};

// Walking the groups takes longer than a short tile's multiplies, which also leave no registers for it. So one walk
// finds many tiles.
template <class C> DEVICE void list_tiles(const Work& work, TileList& list, int warp) {
  ListDealer dealer = {list.next + warp * block_count(), u32(warp)};
  walk_tiles<Rasterization<C::TILE_M, MixedLayout<C>::TILE_N, 16>>(work, dealer, [&](const Tile& tile) {
    if (lane_index() == 0) list.tiles[dealer.place] = tile;
    dealer.place += LISTING_WARPS;
  });
  if (lane_index() == 0 && dealer.place < LISTED_TILES) list.tiles[dealer.place].rows = NO_MORE_TILES;
}

template <class C> DEVICE void mma_gemm(const MixedGemmParams& p) {
  auto& shared = shared_memory<MmaShared<C>, C::SHARED_BYTES>();
  TileList& list = shared.list;
  if (thread_index() == 0) list.next = block_index();
  if (lane_index() == 0) list.places[wave_index()] = 0;
  // The multiplies have no registers to spare. So nothing is kept from tile to tile, and the tile is in uniform ones.
  for (;;) {
    __syncwarp();
    const int warp = uniform(wave_index()), place = uniform(list.places[wave_index()]);
    __syncwarp();
    if (lane_index() == 0) list.places[warp] = place + 1 < LISTED_TILES ? place + 1 : 0;
    if (place == 0) {
      sync_block();
      if (warp < LISTING_WARPS) list_tiles<C>(p.work, list, warp);
      sync_block();
      if (thread_index() == 0) list.next += LISTED_TILES * block_count();
    }
    Tile tile = list.tiles[place];
    if (tile.rows == NO_MORE_TILES) return;
    tile.rows = uniform(tile.rows), tile.k_blocks = uniform(tile.k_blocks), tile.group = uniform(tile.group);
    tile.first_row = uniform(tile.first_row), tile.first_column = uniform(tile.first_column);
    tile.first_k_block = C::GATED ? 0 : uniform(tile.first_k_block);
    with_width(typename C::Widths{}, tile, [&]<int WIDTH>() { MmaTile<C, WIDTH>(p, shared, tile, warp).run(); });
  }
}

}  // namespace nv
