// The block-scaled FP8 GEMM: persistent blocks whose warps schedule, load or multiply.
//
// A gated GEMM is the first half of an expert. It gathers each sorted row from its token, multiplies
// it by 128 columns each of the gate and up weights, and stores their activation as FP8.
#pragma once

#include "sm90/gemm_load.cuh"
#include "sm90/gemm_multiply.cuh"
#include "sm90/gemm_split.cuh"
#include "sm90/gemm_store.cuh"

namespace sm90 {

template <class C> DEVICE void multiply_tiles(const GemmParams& p, GemmShared<C>& shared, int warp) requires(C::SPLIT_K) {
  Multiplier<C> multiplier(p, shared, warp);
  Cursor<1> turn;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    multiplier.multiply(tile, [](int) {});
    SplitSums<C> sums(p, shared, tile, warp, turn);
#pragma unroll
    for (int chunk = 0; chunk < multiplier.CHUNKS; ++chunk) sums.send(chunk * C::CHUNK_N, multiplier.product(tile, chunk));
    sums.store();
    turn.advance();
  });
}

template <class C> DEVICE void multiply_tiles(const GemmParams& p, GemmShared<C>& shared, int warp) requires(!C::SPLIT_K) {
  Multiplier<C> multiplier(p, shared, warp);
  StagedStore store{p, shared.pieces[warp], warp};
  TileQueue& queue = shared.queue;
  int previous = -1;
  for (TileQueue::Place place;; previous = place.slot, place.advance()) {
    const Tile& tile = queue.await(place);
    if constexpr (C::GATED) {
      if (uniform(tile.rows) == NO_MORE_TILES) return store.finish();
      // The activation needs both chunks at once, and the registers of the partial sums.
      multiplier.multiply(tile, [](int) {});
      store(tile, multiplier.product(tile, 0), multiplier.product(tile, 1));
      queue.release(place.slot);
    } else {
      multiplier.multiply(tile, [&](int chunk) {
        if (previous < 0) return;
        const Tile& done = queue.tiles[previous];
        store(done, chunk * C::CHUNK_N, multiplier.product(done, chunk));
        if (chunk == multiplier.CHUNKS - 1) queue.release(previous);
      });
      if (uniform(tile.rows) == NO_MORE_TILES) return store.finish();
    }
  }
}

template <class C> struct GemmBlock {
  using Order = SpanOrder<C::TILE_M, C::GATED ? C::TILE_N / 2 : C::TILE_N, C::TILE_M>;
  static constexpr int RESIDENT = C::RESIDENT, COPY_WARPS = C::GATED ? ceil_div(C::TILE_M, GROUP_ROWS) : 1;
  // Gathering keeps a token for each of 16 rows in registers.
  static constexpr int LOAD_REGISTERS = C::GATED ? 56 : 40;

  const GemmParams& p;
  GemmShared<C>& shared;

  DEVICE void init_barriers() { shared.partials.init(1, MATH_WARPS * cluster_size()); }

  DEVICE void prefetch_maps() {
    if (lane_index() < 3) prefetch_map(&p.a + lane_index() + C::GATED);
  }

  DEVICE void prefetch_weights(const Tile& tile) {
    const HalvesOfB<C> b = {p, tile, &p.b};
    const int half = lane_index() % 2, block = lane_index() / 2;
    if (block < smaller(tile.k_blocks, PREFETCH_BYTES / (C::TILE_N * TILE_K)))
      tma_prefetch(b.map(half), b.box(half, (tile.first_k_block + block) * TILE_K));
  }

  DEVICE Tile own_part(Tile tile) {
    if constexpr (C::SPLIT_K) {
      const u32 blocks = tile.k_blocks, start = blocks * cluster_rank() / cluster_size();
      tile.first_k_block += start;
      tile.k_blocks = blocks * (cluster_rank() + 1) / cluster_size() - start;
    }
    return tile;
  }

  DEVICE void load() { load_by_tma(p, shared); }

  DEVICE void copy(int copy_warp) {
    if constexpr (C::GATED) gather_rows(p, shared, copy_warp * GROUP_ROWS);
    else copy_scales(p, shared);
  }

  DEVICE void multiply(int warp) { multiply_tiles(p, shared, warp); }
};

template <class C> DEVICE void gemm(const GemmParams& p) {
  static_assert(C::CHUNK_N % SCALE_COLUMNS == 0);
  run_roles(GemmBlock<C>{p, shared_memory<GemmShared<C>, C::SHARED_BYTES>()}, p.work);
}

}  // namespace sm90
