// What every kernel that sorts a layer's slots does besides.
#pragma once

#include "common/prelude.cuh"

#include "params/nv/layer.h"

namespace nv {

// Zeroes the GEMMs' counters. A shared expert that runs in the same launches becomes the last group, with a
// row for each token after those of the slots. Every thread of the grid calls this.
DEVICE void finish_sorting(const SortingParams& p) {
  const u32 thread = block_index() * blockDim.x + thread_index();
  if (block_index() == 0 && thread < LAYER_COUNTERS) p.counters[thread] = 0;
  if (p.shared_rows == 0) return;
  if (thread == 0) p.first_rows[p.experts] = p.slots, p.row_counts[p.experts] = p.shared_rows;
#pragma unroll 1
  for (u64 token = thread; token < p.shared_rows; token += u64(block_count()) * blockDim.x) p.row_slots[p.slots + token] = token * p.top_k;
}

}  // namespace nv
