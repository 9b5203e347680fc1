// Lets a layer's down GEMM begin on the first experts while the gated GEMM is busy with its last tiles.
//
// Under PDL the next kernel starts once every block of this one has allowed it. A gated block does so when
// its first tile is stored. Clusters take their first tiles in order, so the groups before that of the last
// cluster are then complete, and the next kernel can read their rows without waiting.
//
// Each step from a store to the load that reads it is ordered as the PTX memory model requires:
//   1. The gated consumers store their tile and arrive on an mbarrier, on which their scheduler waits.
//   2. That scheduler calls `pdl_release_dependents`, which synchronizes with the start of the down GEMM.
//   3. The down GEMM's scheduler acquires the count of rows, and issues a proxy fence, since TMA loads them.
//   4. It queues each tile through an mbarrier. For a tile past that count, the producers call `pdl_wait`.
#pragma once

#include "sm90/pipeline/tile_queue.cuh"

namespace nv {

struct PdlHandover {
  Mbarrier first_tile_stored;

  // Each consumer warp of the gated GEMM calls this after the plain stores of its first tile.
  DEVICE void arrive() {
    __syncwarp();
    if (lane_index() == 0) first_tile_stored.arrive();
  }

  // The scheduler of the gated GEMM calls this when it has queued `tile` after `earlier` others.
  DEVICE void publish(const Work& work, const Tile& tile, int earlier) {
    if (!work.finished_rows || earlier > 1) return;
    if (earlier == 1) {
      first_tile_stored.wait(0);
      pdl_release_dependents();
    } else if (tile.rows != NO_MORE_TILES && block_index() == block_count() - 1 && lane_index() == 0) {
      // The second half of the results may lie where this GEMM's input does.
      *work.finished_rows = smaller(work.groups.first[tile.group], work.m / 2);
    }
  }

  // The scheduler of the down GEMM calls this to learn how many rows are complete.
  static DEVICE int acquire(const Work& work) {
    if (!work.finished_rows) return 0;
    const int rows = load_acquire(work.finished_rows);
    fence_proxy_async_global();
    return rows;
  }
};

}  // namespace nv
