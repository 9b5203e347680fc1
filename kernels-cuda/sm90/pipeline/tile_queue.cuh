// Hopper's persistent scheduling: one warp of each block queues the block's tiles for the other warps.
#pragma once

#include "common/tile_scheduler.cuh"
#include "sm90/pipeline/pipeline.cuh"

namespace nv {

// A pipeline whose stages hold tiles. The scheduler warp is its producer, and all other warps consume it.
struct TileQueue {
  static constexpr int STAGES = 8;
  using State = PipelineState<STAGES>;

  Tile tiles[STAGES];
  Pipeline<STAGES> pipeline;

  DEVICE void push(State& state, const Tile& tile) {
    pipeline.producer_acquire(state);
    // Otherwise the stage could be filled and released while a lane still waits for its previous phase.
    __syncwarp();
    if (lane_index() == 0) {
      tiles[state.stage] = tile;
      pipeline.full[state.stage].arrive();
    }
    __syncwarp();
    state.advance();
  }

  // The tile stays valid until this warp releases its stage.
  DEVICE const Tile& wait(State state) {
    pipeline.consumer_wait(state);
    return tiles[state.stage];
  }

  DEVICE void release(int stage) { pipeline.consumer_release(stage); }
};

// Dynamic scheduling. Under static scheduling, tiles that take different times drift apart, until those that
// read the same weights no longer meet in L2. So a cluster fetches its next tile just before it needs it.
struct TileCounter {
  // The blocks of k that are still to be loaded when the next tile is fetched.
  static constexpr int LEAD = 4;

  float4 response;
  Mbarrier requested, responded;

  DEVICE void init() { requested.init(cluster_size()), responded.init(1); }

  // The producer of the weights calls `request` once for each tile, after this many blocks of k.
  static DEVICE int blocks_before_request(const Tile& tile) { return larger(tile.k_blocks - LEAD, 0); }
  DEVICE void request(const Work& work) {
    if (work.tile_counter && lane_index() == 0) requested.arrive_remote(0);
    __syncwarp();
  }

  // Returns the index of a cluster tile, counted over all spans. Block 0 reads the counter for its cluster.
  DEVICE u32 fetch(const Work& work, u32 phase) {
    if (cluster_rank() > 0) {
      if (lane_index() == 0) responded.arrive_and_expect_tx(sizeof(response));
      responded.wait_cluster(phase);
      return bits_of(response.x);
    }
    requested.wait(phase);
    u32 index = 0;
    if (lane_index() == 0) {
      index = cluster_count() + atomicAdd(work.tile_counter, 1);
      if (work.multicast) st_async(1, &response, {float_of(index)}, responded);
    }
    return uniform(index);
  }

  // It is the dealer of `walk_tiles`.
  static DEVICE u32 first() { return cluster_index(); }
  DEVICE u32 after(const Work& work, u32 index, u32 phase, u32 passed) {
    return work.tile_counter ? fetch(work, phase) - passed : index + cluster_count();
  }
};

// The schedule of a dense GEMM. Having no groups to walk, it finds its first tile 0.25 us sooner.
template <class Raster, class Take> DEVICE void schedule_dense_tiles(const Work& work, TileCounter& counter, Take take) {
  const Raster raster{work, work.m};
  for (u32 index = cluster_index(), phase = 0; index < raster.cluster_tiles(); phase ^= 1) {
    Tile tile = {.k_blocks = work.k_blocks};
    raster.place(index, tile);
    take(tile);
    index = work.tile_counter ? counter.fetch(work, phase) : index + cluster_count();
  }
}

// Calls `take` with each of this block's tiles, on every lane of the scheduler warp.
template <class Raster, class Take> DEVICE void schedule_tiles(const Work& work, TileCounter& counter, Take take) {
  if (work.split == SPLIT_NONE) return schedule_dense_tiles<Raster>(work, counter, take);
  walk_tiles<Raster>(work, counter, take);
}

// The tile loop of a producer or a consumer: calls `use` with a copy of each queued tile. The PDL wait comes
// as late as it can, so that the code of `use` has been fetched by the time that the previous kernel ends.
template <class Use> DEVICE void for_each_queued_tile(TileQueue& queue, Use use, bool all_are_ready = false) {
  for (TileQueue::State state;; state.advance()) {
    const Tile tile = queue.wait(state);
    if (tile.rows == NO_MORE_TILES) return;
    queue.release(state.stage);
    if (!all_are_ready && !tile.is_ready) pdl_wait();
    use(tile);
  }
}

}  // namespace nv
