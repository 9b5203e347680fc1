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

  // Block FP8's scales of the lane's two rows in each half.
  float row_scales[2][2];

 public:
  using Sums::Sums;

  DEVICE void run() {
    mainloop();
    // Asking for these again frees their registers for the mainloop.
    warp = unhoisted_wave_index(), lane = unhoisted_lane_index();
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
      // A warp's weights are its own, so it reads and replaces them without waiting for the others.
      cp_async_wait<2 * C::STAGES - 3>();
      __syncwarp();
      begin_stage(stage);
      const auto await_tokens = [&] {
        // After this barrier the tokens are there too, and every warp has left the stage before. Only some
        // warps may be decoding in the slow form.
        sync_block_unaligned();
        loader.load_tokens(block + C::STAGES - 1, (stage ? stage : C::STAGES) - 1);
      };
      if constexpr (C::FP8_TOKENS) multiply_fp8(stage, await_tokens);
      else if constexpr (C::PROMOTES) multiply_and_promote(stage, await_tokens);
      else this->multiply_stage(accum, stage, await_tokens);
      __syncwarp();
      loader.load_weights(block + C::STAGES, stage);
    }
    decoder.finish(accum);
  }

  DEVICE void begin_stage(int stage) {
    decoder.begin_stage(stage);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      row_scales[i / 2][i % 2] = C::BLOCK_FP8 ? float_of(shared.b_scales[stage][i / 2][warp * WARP_ROWS + u32(lane) / 4 + i % 2 * 8]) : 1;
  }

  // Scales the stage's sums of eight tokens, given for each half, and adds them to the accumulators.
  DEVICE void promote(const float* first_half, const float* second_half, int stage, int eight) {
    const float2* factors = reinterpret_cast<const float2*>(&shared.a_factors[stage][8 * eight]) + u32(lane) % 4;
    const float2 of_tokens = C::FP8_TOKENS || p.a_factors.first ? *factors : float2{1, 1};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& sum = accum[i / 4][4 * eight + i % 4];
      sum = fmaf((i / 4 ? second_half : first_half)[i % 4], row_scales[i / 4][i / 2 % 2] * (i % 2 ? of_tokens.y : of_tokens.x), sum);
    }
  }

  DEVICE void multiply_and_promote(int stage, auto await_tokens) {
    float partial[2][ACCUM] = {};
    this->multiply_stage(partial, stage, await_tokens);
#pragma unroll
    for (int eight = 0; eight < TOKENS / 8; ++eight) promote(&partial[0][4 * eight], &partial[1][4 * eight], stage, eight);
  }

  // The stage's weights stay in registers, so that only a few tokens have partial sums at a time.
  DEVICE void multiply_fp8(int stage, auto await_tokens) {
    const auto& codes = shared.codes[stage];
    u32 weights[2][2][2][4];  // The indices are the half, each 64 of k and each 32.
#pragma unroll
    for (int i = 0; i < 4; ++i) decoder.template decode<true>(weights[i / 2][i % 2], codes.b[i / 2], i / 2, i % 2);
    await_tokens();
#pragma unroll
    for (int eight = 0; eight < TOKENS / 8; ++eight) {
      // Rows beyond the last need no work. The branch also keeps the compiler from loading all tokens first, and spilling.
      if (eight > 0 && eight % 2 == 0 && 8 * eight >= tile.rows) break;
      u32 tokens[2][4];
      this->load_eight(tokens[0], codes.a[0], eight, 0), this->load_eight(tokens[1], codes.a[0], eight, 1);
      float partial[2][4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i % 2, run = i / 4, step = i / 2 % 2;
        mma_e4m3(partial[half], weights[half][run][step], tokens[run][2 * step], tokens[run][2 * step + 1]);
      }
      promote(partial[0], partial[1], stage, eight);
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
    const int warp = uniform(unhoisted_wave_index()), place = uniform(list.places[warp]);
    __syncwarp();
    if (unhoisted_lane_index() == 0) list.places[warp] = place + 1 < LISTED_TILES ? place + 1 : 0;
    if (place == 0) {
      sync_block();
      if (warp < LISTING_WARPS) list_tiles<C>(p.work, list, warp);
      sync_block();
      if (thread_index() == 0) list.next += LISTED_TILES * block_count();
    }
    Tile tile = list.tiles[place];
    tile.rows = uniform(tile.rows);
    if (tile.rows == NO_MORE_TILES) return;
    tile.k_blocks = uniform(tile.k_blocks), tile.group = uniform(tile.group);
    tile.first_row = uniform(tile.first_row), tile.first_column = uniform(tile.first_column);
    tile.first_k_block = C::GATED ? 0 : uniform(tile.first_k_block);
    with_width(typename C::Widths{}, tile, [&]<int WIDTH>() { MmaTile<C, WIDTH>(p, shared, tile, warp).run(); });
  }
}

}  // namespace nv
