// Lets a layer's second GEMM begin on the first experts while the gated one is busy with its last tiles.
//
// The next kernel starts once every block of this one has allowed it. A gated block does so when its first
// tile is stored. Clusters take their first units in order, so the groups before that of the last cluster
// are then complete, and the next kernel can read their rows without waiting.
#pragma once

#include "sm90/scheduler.cuh"

namespace sm90 {

struct HeadStart {
  Barrier stored;

  // By each math warp, after the plain stores of its first tile.
  DEVICE void note_stored() {
    __syncwarp();
    if (lane_index() == 0) stored.arrive();
  }

  // By the scheduler of a gated GEMM, which has queued `tile` after this many `earlier` ones.
  DEVICE void give(const Work& work, const Tile& tile, int earlier) {
    if (!work.finished_rows || earlier > 1) return;
    if (earlier == 1) {
      stored.wait(0);
      release_successor();
    } else if (tile.rows != NO_MORE_TILES && block_index() == block_count() - 1 && lane_index() == 0) {
      // The second half of the results may lie where this GEMM's input does.
      *work.finished_rows = smaller(work.groups.first[tile.group], work.m / 2);
    }
  }

  // By the scheduler of the next: the rows that are complete.
  static DEVICE int take(const Work& work) {
    if (!work.finished_rows) return 0;
    const int rows = *static_cast<volatile u32*>(work.finished_rows);
    fence_async_global();
    return rows;
  }
};

}  // namespace sm90
