// The block-scaled FP8 GEMM: persistent blocks whose warps schedule, load or multiply.
//
// WGMMA's FP8 accumulator drops small terms, so each 128 of k is summed on its own, then scaled and
// added to FP32 registers. While one warpgroup does that, the other has the tensor cores.
#pragma once

#include "sm90/gemm_load.cuh"
#include "sm90/gemm_store.cuh"

namespace sm90 {

template <class C> struct Multiplier {
  static constexpr int CHUNKS = C::TILE_N / C::CHUNK_N;
  static constexpr int CHUNK_SUMS = C::CHUNK_N / 2;

  const GemmParams& p;
  GemmShared<C>& shared;
  int warp;
  Cursor<C::STAGES> stage;
  float partial[CHUNK_SUMS];
  float sums[CHUNKS][CHUNK_SUMS];

  // Calls `retire` with each chunk while the tensor cores are busy with its first block of k. The
  // previous tile's product is still there then, and its stores cost no time.
  template <class Retire> DEVICE void multiply(const Tile& tile, Retire retire) {
    const int k_blocks = uniform(tile.k_blocks);
    const bool has_rows = uniform(tile.rows) > warp / 4 * GROUP_ROWS;
    // Even a tile with nothing to multiply takes this step, on stale data, to retire the one before.
    step<true>(k_blocks > 0, retire);
    if (has_rows) {
#pragma unroll 1
      for (int block = 1; block < k_blocks; ++block) step<false>(true, [](int) {});
    } else {
      for (int block = 1; block < k_blocks; ++block, stage.advance()) {
        shared.stages.await_filled(stage);
        release_stage();
      }
    }
  }

  // The product of a tile that `multiply` has finished.
  DEVICE const auto& product(const Tile& tile, int chunk) {
    if (uniform(tile.k_blocks) == 0) {
#pragma unroll
      for (float& sum : sums[chunk]) sum = 0;
    }
    return sums[chunk];
  }

 private:
  template <bool FIRST, class Retire> DEVICE void step(bool loaded, Retire retire) {
    if (loaded) shared.stages.await_filled(stage);
    const auto& codes = shared.bulk.codes[stage.slot];
    const u64 a = matrix_descriptor(shared_address(codes.a) + warp / 4 * GROUP_ROWS * TILE_K);
    const u64 b = matrix_descriptor(shared_address(codes.b));
    const float* a_scales = &shared.a_scales[stage.slot][warp * WARP_ROWS + lane_index() / 4];
    const float* b_scales = shared.b_scales[stage.slot];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      pin(partial);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32)
        wgmma_e4m3(partial, a + k / 16, b + (chunk * C::CHUNK_N * TILE_K + k) / 16, k > 0);
      wgmma_commit();
      retire(chunk);
      const bool frees_stage = loaded && chunk == CHUNKS - 1;
      if constexpr (C::ROW_SCALES) {
        promote_by_column<FIRST>(sums[chunk], a_scales, b_scales + chunk * C::CHUNK_N, frees_stage);
      } else {
        promote_by_block<FIRST>(sums[chunk], a_scales, b_scales + chunk * C::CHUNK_N / SCALE_COLUMNS, frees_stage);
      }
    }
    if (loaded) stage.advance();
  }

  template <bool FIRST>
  DEVICE void promote_by_block(float (&total)[CHUNK_SUMS], const float* a_scales, const float* b_scales, bool frees_stage) {
    // Chunks of 128 columns start on a scale block; the others may straddle two.
    constexpr int RUN = C::CHUNK_N == TILE_K ? TILE_K : SCALE_COLUMNS;
    float scales[C::CHUNK_N / RUN * 2];
#pragma unroll
    for (int i = 0; i < C::CHUNK_N / RUN * 2; ++i) scales[i] = a_scales[i % 2 * 8] * b_scales[i / 2];
    pin(scales);
    await_partial();
    if (frees_stage) release_stage();
#pragma unroll
    for (int i = 0; i < CHUNK_SUMS; ++i) add_scaled<FIRST>(total[i], partial[i], scales[2 * i / RUN * 2 + i / 2 % 2]);
  }

  template <bool FIRST>
  DEVICE void promote_by_column(float (&total)[CHUNK_SUMS], const float* a_scales, const float* b_scales, bool frees_stage) {
    const float rows[2] = {a_scales[0], a_scales[8]};
    const float2* pairs = reinterpret_cast<const float2*>(b_scales) + lane_index() % 4;
    // As many as the registers allow are read while the tensor cores are still busy.
    constexpr int PAIRS = CHUNK_SUMS / 4, EARLY = PAIRS > 16 ? 8 : PAIRS;
    float2 columns[PAIRS];
#pragma unroll
    for (int i = 0; i < EARLY; ++i) columns[i] = pairs[4 * i];
    await_partial();
#pragma unroll
    for (int i = 0; i < CHUNK_SUMS; ++i) {
      const float2 column = columns[i / 4];
      add_scaled<FIRST>(total[i], partial[i], rows[i / 2 % 2] * (i % 2 ? column.y : column.x));
      if (i % 4 == 3 && i / 4 + EARLY < PAIRS) columns[i / 4 + EARLY] = pairs[4 * (i / 4 + EARLY)];
    }
    __syncwarp();
    if (frees_stage) release_stage();
  }

  template <bool FIRST> static DEVICE void add_scaled(float& total, float term, float scale) {
    total = FIRST ? term * scale : fmaf(term, scale, total);
  }

  DEVICE void await_partial() {
    wgmma_wait();
    pin(partial);
  }

  // A pair's loads land in both blocks, so each block's loader waits for the warps of both.
  DEVICE void release_stage() {
    Barrier& freed = shared.stages.freed[stage.slot];
    if constexpr (C::SPLIT_K) {
      if (lane_index() == 0) freed.arrive();
    } else {
      if (lane_index() <= p.work.paired) freed.arrive_in(lane_index());
    }
  }
};

template <class C> DEVICE void multiply_tiles(const GemmParams& p, GemmShared<C>& shared, int warp) {
  Multiplier<C> multiplier{p, shared, warp};
  TileQueue& queue = shared.queue;
  if constexpr (C::SPLIT_K) {
    for (TileQueue::Place place;; place.advance()) {
      const Tile& tile = queue.await(place);
      if (uniform(tile.rows) == NO_MORE_TILES) return;
      multiplier.multiply(tile, [](int) {});
      SplitStore<C> store{p, shared, warp};
      store.begin();
#pragma unroll
      for (int chunk = 0; chunk < Multiplier<C>::CHUNKS; ++chunk)
        store.share(tile, chunk * C::CHUNK_N, multiplier.product(tile, chunk));
      store.add_up(tile);
      queue.release(place.slot);
    }
  } else {
    StagedStore store{p, shared.bulk.pieces[warp], warp};
    int previous = -1;
    for (TileQueue::Place place;; previous = place.slot, place.advance()) {
      const Tile& tile = queue.await(place);
      multiplier.multiply(tile, [&](int chunk) {
        if (previous < 0) return;
        const Tile& done = queue.tiles[previous];
        store(done, chunk * C::CHUNK_N, multiplier.product(done, chunk));
        if (chunk == Multiplier<C>::CHUNKS - 1) queue.release(previous);
      });
      if (uniform(tile.rows) == NO_MORE_TILES) return store.finish();
    }
  }
}

template <class C> DEVICE void schedule_tiles(const GemmParams& p, GemmShared<C>& shared) {
  TileQueue::Place place;
  for_each_tile<C::TILE_M, C::TILE_N>(p.work, [&](Tile tile) {
    if constexpr (C::SPLIT_K) {
      const int start = tile.k_blocks * cluster_rank() / cluster_size();
      tile.first_k_block += start;
      tile.k_blocks = tile.k_blocks * (cluster_rank() + 1) / cluster_size() - start;
    }
    shared.queue.push(place, tile);
    sit_out_reduction<C>();
  });
  shared.queue.push(place, Tile{NO_MORE_TILES});
}

template <class C> DEVICE void gemm(const GemmParams& p) {
  static_assert(sizeof(GemmShared<C>) <= C::SHARED_BYTES);
  static_assert(C::TILE_M == MATH_WARPS * WARP_ROWS && C::CHUNK_N % SCALE_COLUMNS == 0);
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *reinterpret_cast<GemmShared<C>*>(memory);
  const int warp = uniform(wave_index());

  if (warp == SCHEDULER_WARP) {
    shared.stages.init(1 + WAVE, MATH_WARPS << p.work.paired);
    shared.queue.ring.init(1, MATH_WARPS + 2);
    publish_barriers();
  } else if (warp == TMA_WARP && p.work.k_blocks > 0 && lane_index() < 3) {
    prefetch_map(&p.a + lane_index());
  }
  sync_block();
  if (p.work.paired) meet_cluster();
  await_predecessor();

  if (warp < MATH_WARPS) {
    grow_registers<232>();
    multiply_tiles(p, shared, warp);
  } else {
    shrink_registers<40>();
    if (warp == SCHEDULER_WARP) schedule_tiles(p, shared);
    if (warp == TMA_WARP) load_codes(p, shared);
    if (warp == SCALE_WARP) load_scales(p, shared);
  }
  // A block's barriers have to outlive the other block's arrivals on them.
  if (p.work.paired) meet_cluster();
}

}  // namespace sm90
