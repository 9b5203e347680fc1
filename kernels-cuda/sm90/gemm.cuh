// The block-scaled FP8 GEMM: persistent blocks whose warps schedule, load or multiply.
//
// A gated GEMM is the first half of an expert. It multiplies each sorted row, which it may gather from
// its token, by 128 columns each of the gate and up weights, and stores their activation as FP8.
#pragma once

#include "sm90/gemm_load.cuh"
#include "sm90/gemm_multiply.cuh"
#include "sm90/gemm_split.cuh"
#include "sm90/gemm_store.cuh"

namespace sm90 {

template <class C> DEVICE void multiply_tiles(const GemmParams& p, GemmShared<C>& shared, int warp) requires(C::SPLIT_K) {
  Multiplier<C> multiplier(p, shared, warp);
  Cursor<1> turn;
  bool is_first = true;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    multiplier.multiply(tile, [](int) {});
    SplitSums<C> sums(p, shared, tile, warp, turn);
#pragma unroll
    for (int chunk = 0; chunk < multiplier.CHUNKS; ++chunk) sums.send(chunk * C::CHUNK_N, multiplier.product(tile, chunk));
    sums.store();
    turn.advance();
    if (C::GATED && is_first) shared.head_start.note_stored();
    is_first = false;
  });
  shared.partials.await_all_freed(turn);
}

template <class C> DEVICE void multiply_tiles(const GemmParams& p, GemmShared<C>& shared, int warp) requires(!C::SPLIT_K) {
  Multiplier<C> multiplier(p, shared, warp);
  StagedStore<C::PIECES> store{p, shared.pieces[warp % shared.STORING_WARPS]};
  TileQueue& queue = shared.queue;
  int previous = -1;
  for (TileQueue::Place place;; previous = place.slot, place.advance()) {
    const Tile& tile = queue.await(place);
    if constexpr (C::GATED) {
      if (uniform(tile.rows) == NO_MORE_TILES) return store.finish();
      // The activation needs both chunks at once, and the registers of the partial sums.
      multiplier.multiply(tile, [](int) {});
      store(tile, warp * WARP_ROWS, multiplier.product(tile, 0), multiplier.product(tile, 1));
      queue.release(place.slot);
      if (previous < 0) shared.head_start.note_stored();
    } else {
      multiplier.multiply(tile, [&](int chunk) {
        if (previous < 0) return;
        const Tile& done = queue.tiles[previous];
        store(done, Chunks<C>::row(warp, chunk), Chunks<C>::column(warp, chunk), multiplier.product(done, chunk));
        if (chunk == multiplier.CHUNKS - 1) queue.release(previous);
      });
      if (uniform(tile.rows) == NO_MORE_TILES) return store.finish();
    }
  }
}

template <class C> struct GemmBlock {
  using Order = SpanOrder<C::TILE_M, C::GATED ? C::TILE_N / 2 : C::TILE_N, C::TILE_M>;
  static constexpr int RESIDENT = C::RESIDENT;
  static constexpr bool GATED = C::GATED;
  // Gathering keeps a token for each of 16 rows in registers.
  static constexpr int LOAD_REGISTERS = C::GATHERS ? 56 : 40;

  const GemmParams& p;
  GemmShared<C>& shared;

  // The lanes that copy what TMA does not, or the one that prefetches the addend.
  DEVICE int copying_lanes() const {
    if (C::GATHERS) return ceil_div(C::TILE_M, GROUP_ROWS) * WAVE;
    return !p.scales_use_tma ? WAVE : C::ROW_SCALES ? p.c.first != nullptr : C::TILE_N / SCALE_COLUMNS;
  }

  DEVICE int helpers() const { return !C::GATHERS + ceil_div(copying_lanes(), WAVE); }
  DEVICE int helper_arrivals() const { return !C::GATHERS + copying_lanes(); }

  DEVICE void init_barriers() { shared.partials.init(0, 1, MATH_WARPS * cluster_size()); }

  DEVICE void prefetch_map_of(int warp) {
    const bool is_used = warp == 0 ? !C::GATHERS : warp == 2 ? !C::GATED && !C::SPLIT_K : warp == 1 || warp == 3 && C::GATED;
    if (is_used) prefetch_map(&p.a + warp);
    if (warp >= 4 && warp <= 4 + C::ROW_SCALES && p.scales_use_tma) prefetch_map(&p.scale_descriptors[warp - 4]);
  }

  DEVICE Tile own_part(Tile tile) {
    if constexpr (C::SPLIT_K) {
      const u32 blocks = tile.k_blocks, start = blocks * cluster_rank() / cluster_size();
      tile.first_k_block += start;
      tile.k_blocks = blocks * (cluster_rank() + 1) / cluster_size() - start;
    }
    return tile;
  }

  DEVICE void load() { load_b(p, shared); }

  DEVICE void help(int helper) {
    if constexpr (C::GATHERS) gather_rows(p, shared, helper * GROUP_ROWS);
    else if (helper == 0) load_a(p, shared);
    else if (p.scales_use_tma && C::ROW_SCALES) prefetch_addend(p, shared);
    else if (p.scales_use_tma) copy_scales<true>(p, shared, copying_lanes());
    else copy_scales<false>(p, shared, WAVE);
  }

  DEVICE void multiply(int warp) { multiply_tiles(p, shared, warp); }
};

template <class C> DEVICE void gemm(const GemmParams& p) {
  static_assert(C::ROW_SCALES || C::CHUNK_N % SCALE_COLUMNS == 0);
  run_roles(GemmBlock<C>{p, shared_memory<GemmShared<C>, C::SHARED_BYTES>()}, p.work);
}

}  // namespace sm90
