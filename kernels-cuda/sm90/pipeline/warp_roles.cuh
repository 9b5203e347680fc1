// Warp specialization: the prologue that the tiled GEMMs share, and the role of each of their 12 warps.
//
//   warps 0 to 7     two consumer warpgroups, which run the mainloop and the epilogue
//   warp 8           the tile scheduler
//   warp 9           the main producer, which loads by TMA and requests tiles from the tile counter
//   warps 10 and 11  extra producers, which share the loading and copy what TMA cannot
#pragma once

#include "sm90/pipeline/pdl_handover.cuh"
#include "sm90/pipeline/prefetch.cuh"

namespace nv {

constexpr int SCHEDULER_WARP = 8;
constexpr int MAIN_PRODUCER_WARP = 9;
constexpr int FIRST_EXTRA_PRODUCER_WARP = 10;

template <class Kernel> DEVICE void run_scheduler(Kernel& kernel, const Work& work) {
  if (work.early == EARLY_NOTHING) pdl_wait();
  const int ready_rows = Kernel::GATED ? 0 : PdlHandover::acquire(work);
  TileQueue::State state;
  int queued = 0;
  const auto push = [&](const Tile& tile) {
    kernel.shared.queue.push(state, tile);
    if constexpr (Kernel::GATED) kernel.shared.handover.publish(work, tile, queued++);
  };
  schedule_tiles<typename Kernel::Raster>(work, kernel.shared.tile_counter, [&](Tile tile) {
    tile.is_ready = ready_rows > 0 && tile.first_row + tile.rows <= ready_rows;
    push(kernel.own_part(tile));
  });
  push(Tile{NO_MORE_TILES});
  pdl_release_dependents();
}

// `Kernel` holds the parameters and the shared memory, and has a method for each role. See `Fp8Gemm`.
template <class Kernel> DEVICE void run_warp_specialized(Kernel kernel, const Work& work) {
  // A thread of each of the three warpgroups starts with a third of REGISTERS, in steps of 8.
  constexpr int REGISTERS = 512 / Kernel::RESIDENT / 24 * 24, CONSUMER_REGISTERS = (REGISTERS - Kernel::PRODUCER_REGISTERS) / 2;
  const int warp = uniform(wave_index());
  // A warp takes about 60 clocks to initialize an mbarrier, so all of them share that work.
  if (elect_one()) {
    kernel.shared.pipeline.init(warp, 1 + kernel.extra_arrivals(), CONSUMER_WARPS << work.multicast);
    kernel.shared.queue.pipeline.init(warp, 1, CONSUMER_WARPS + 1 + kernel.extra_producers());
    if (warp == MAIN_PRODUCER_WARP) kernel.shared.tile_counter.init();
    if (warp == SCHEDULER_WARP && Kernel::GATED) kernel.shared.handover.first_tile_stored.init(CONSUMER_WARPS);
    if (warp == FIRST_EXTRA_PRODUCER_WARP) kernel.init_barriers();
    fence_mbarrier_init();
  }
  sync_block();
  if (cluster_size() > 1) cluster_sync_relaxed();

  if (warp < CONSUMER_WARPS) {
    if (work.k_blocks > 0 && elect_one()) kernel.prefetch_descriptor(warp);
    if (Kernel::GATED && warp < 2 && elect_one()) prefetch_weights(work.prefetches[warp]);
    warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    // With early weights, consumers touch no global memory until a producer has waited for what it needs.
    if (work.early < EARLY_WEIGHTS) pdl_wait();
    kernel.consumer(warp);
  } else {
    warpgroup_reg_dealloc<Kernel::PRODUCER_REGISTERS>();
    if (warp == SCHEDULER_WARP) {
      run_scheduler(kernel, work);
    } else if (warp == MAIN_PRODUCER_WARP) {
      kernel.main_producer();
    } else if (warp - FIRST_EXTRA_PRODUCER_WARP < kernel.extra_producers()) {
      kernel.extra_producer(warp - FIRST_EXTRA_PRODUCER_WARP);
      cp_async_wait_all();
    }
  }
  // No block exits while data that it sent is on its way. This barrier does not wait for remote arrivals,
  // which must not find their mbarrier gone. The warps that use those mbarriers have waited for the last one.
  if (cluster_size() > 1) cluster_sync_relaxed();
}

}  // namespace nv
