// The main loop of the GEMM's two math warpgroups.
//
// WGMMA's FP8 accumulator drops small terms, so each 128 of k is summed on its own, then scaled and
// added to FP32 registers. While one warpgroup does that, the other has the tensor cores.
#pragma once

#include "sm90/gemm_shared.cuh"

namespace sm90 {

template <class C> class Multiplier {
 public:
  static constexpr int CHUNKS = C::TILE_N / C::CHUNK_N;

  DEVICE Multiplier(const GemmParams& p, GemmShared<C>& shared, int warp) : p(p), shared(shared), warp(warp) {}

  // Calls `retire` with each chunk while the tensor cores are busy with its first block of k. The
  // previous tile's product is still there then, and its stores cost little time.
  template <class Retire> DEVICE void multiply(const Tile& tile, Retire retire) {
    const int k_blocks = uniform(tile.k_blocks);
    const bool has_rows = uniform(tile.rows) > warp / 4 * GROUP_ROWS;
    // Even a tile with nothing to multiply takes this step, on stale data, to retire the one before.
    if (k_blocks > 0) await_stage(stage);
    step<true>(k_blocks > 0, retire);
    if (has_rows && k_blocks > 1) {
      await_stage(stage);
#pragma unroll 1
      for (int block = 1; block < k_blocks; ++block) {
        step<false>(true, [&](int chunk) {
          if (chunk == CHUNKS - 1 && block + 1 < k_blocks) await_stage(stage.next());
        });
      }
    } else {
#pragma unroll 1
      for (int block = 1; block < k_blocks; ++block, stage.advance()) {
        shared.stages.await_filled(stage);
        release_stage();
      }
    }
  }

  // One chunk of the product of a tile that `multiply` has finished.
  DEVICE auto& product(const Tile& tile, int chunk) {
    if (uniform(tile.k_blocks) == 0) {
#pragma unroll
      for (float& sum : sums[chunk]) sum = 0;
    }
    return sums[chunk];
  }

 private:
  static constexpr int CHUNK_SUMS = C::CHUNK_N / 2;

  // Those of a lane's two rows, and of each 64 columns.
  struct StageScales {
    float rows[2];
    float4 blocks;
  };

  const GemmParams& p;
  GemmShared<C>& shared;
  int warp;
  Cursor<C::STAGES> stage;
  StageScales ahead = {};
  float partial[CHUNK_SUMS] = {};
  float sums[CHUNKS][CHUNK_SUMS] = {};

  // Done a step ahead: shared memory is slow to answer while WGMMA reads it, and a warp that waits
  // for it between its WGMMAs leaves the tensor cores idle.
  DEVICE void await_stage(Cursor<C::STAGES> at) {
    shared.stages.await_filled(at);
    const float* rows = &shared.a_scales[at.slot][warp * WARP_ROWS + lane_index() / 4];
    ahead = {{rows[0], rows[8]}, reinterpret_cast<const float4&>(shared.b_scales[at.slot])};
  }

  template <bool FIRST, class Meanwhile> DEVICE void step(bool loaded, Meanwhile meanwhile) {
    const auto& codes = shared.codes[stage.slot];
    const u64 a = matrix_descriptor(shared_address(codes.a) + warp / 4 * GROUP_ROWS * TILE_K);
    const u64 b = matrix_descriptor(shared_address(codes.b));
    StageScales scales = ahead;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      pin(partial);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32)
        wgmma_e4m3(partial, a + k / 16, b + (chunk * C::CHUNK_N * TILE_K + k) / 16, k > 0);
      wgmma_commit();
      meanwhile(chunk);
      promote<FIRST>(chunk, scales, loaded && chunk == CHUNKS - 1);
    }
    if (loaded) stage.advance();
  }

  template <bool FIRST> DEVICE void promote(int chunk, StageScales& scales, bool frees_stage) requires(!C::ROW_SCALES) {
    // Chunks of 128 columns start on a scale block; the others may straddle two.
    constexpr int RUN = C::CHUNK_N == TILE_K ? TILE_K : SCALE_COLUMNS;
    const float* blocks = &scales.blocks.x + chunk * C::CHUNK_N / SCALE_COLUMNS;
    await_partial(scales);
    if (frees_stage) release_stage();
#pragma unroll
    for (int i = 0; i < CHUNK_SUMS; ++i) add_scaled<FIRST>(chunk, i, scales.rows[i / 2 % 2] * blocks[2 * i / RUN]);
  }

  template <bool FIRST> DEVICE void promote(int chunk, StageScales& scales, bool frees_stage) requires(C::ROW_SCALES) {
    const float2* pairs = reinterpret_cast<const float2*>(shared.b_scales[stage.slot] + chunk * C::CHUNK_N) + lane_index() % 4;
    // As many as the registers allow are read while the tensor cores are still busy.
    constexpr int PAIRS = CHUNK_SUMS / 4, EARLY = PAIRS > 16 ? 8 : PAIRS;
    float2 columns[PAIRS];
#pragma unroll
    for (int i = 0; i < EARLY; ++i) columns[i] = pairs[4 * i];
    await_partial(scales);
#pragma unroll
    for (int i = 0; i < CHUNK_SUMS; ++i) {
      const float2 column = columns[i / 4];
      add_scaled<FIRST>(chunk, i, scales.rows[i / 2 % 2] * (i % 2 ? column.y : column.x));
      if (i % 4 == 3 && i / 4 + EARLY < PAIRS) columns[i / 4 + EARLY] = pairs[4 * (i / 4 + EARLY)];
    }
    __syncwarp();
    if (frees_stage) release_stage();
  }

  template <bool FIRST> DEVICE void add_scaled(int chunk, int i, float scale) {
    sums[chunk][i] = FIRST ? partial[i] * scale : fmaf(partial[i], scale, sums[chunk][i]);
  }

  DEVICE void await_partial(StageScales& scales) {
    wgmma_wait();
    pin(partial);
    pin(scales.rows);
  }

  // A pair's loads land in both blocks, so each block's loaders wait for the warps of both.
  DEVICE void release_stage() {
    Barrier& freed = shared.stages.freed[stage.slot];
    if constexpr (C::SPLIT_K) {
      if (lane_index() == 0) freed.arrive();
    } else {
      if (lane_index() <= p.work.paired) freed.arrive_in(lane_index());
    }
  }
};

}  // namespace sm90
