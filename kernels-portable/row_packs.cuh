// Deals out rows in runs of a pack for each lane, to kernels that need neither counts nor tiles.
#pragma once

#include "packs.cuh"

// Calls `visit(row, column)` on whole waves, so a column may lie past the row's end.
template <class Visit> DEVICE void for_each_row_pack(int rows, int columns, Visit visit) {
  constexpr int WAVES = ROW_THREADS / WAVE;
  const u64 across = ceil_div(columns, WAVE * PACK);
  for (u64 run = u64(block_index()) * WAVES + wave_index(); run < rows * across; run += u64(block_count()) * WAVES)
    visit(int(run / across), (int(run % across) * WAVE + lane_index()) * PACK);
}
