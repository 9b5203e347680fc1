// A ring of slots in shared memory, between warps that fill them and warps that use them.
#pragma once

#include "sm90/ptx.cuh"

namespace sm90 {

// One warp's place in a ring.
template <int SLOTS> struct Cursor {
  int slot = 0;
  u32 lap = 0;

  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
  DEVICE Cursor next() const {
    Cursor after = *this;
    after.advance();
    return after;
  }
};

// One lane frees a slot for its whole warp. compute-sanitizer's racecheck does not follow that, so there
// is a slower build for it, in which each lane speaks for itself.
#ifdef MOEKIT_RACECHECK
constexpr int FREEING_LANES = WAVE;
#else
constexpr int FREEING_LANES = 1;
#endif

template <int SLOTS> struct Ring {
  Barrier filled[SLOTS];
  Barrier freed[SLOTS];

  // By one thread for each slot, of up to 12.
  DEVICE void init(int slot, int fillers, int using_warps) {
    static_assert(SLOTS <= 12);
    if (slot >= SLOTS) return;
    filled[slot].init(fillers);
    freed[slot].init(using_warps * FREEING_LANES);
  }

  DEVICE void await_filled(Cursor<SLOTS> at) { filled[at.slot].wait(at.lap); }
  // Returns at once on the first lap.
  DEVICE void await_freed(Cursor<SLOTS> at) { freed[at.slot].wait(at.lap ^ 1); }

  // By a whole warp.
  DEVICE void free(int slot) {
    __syncwarp();
    if (lane_index() < FREEING_LANES) freed[slot].arrive();
  }

  // The same in each of the cluster's first `blocks`, of which this block is one.
  DEVICE void free_in_cluster(int slot, int blocks) {
    __syncwarp();
    if constexpr (FREEING_LANES == 1) {
      if (lane_index() < blocks) freed[slot].arrive_in(lane_index());
    } else {
      for (int rank = 0; rank < blocks; ++rank) rank == cluster_rank() ? freed[slot].arrive() : freed[slot].arrive_in(rank);
    }
  }

  // `next` is the first slot that was not filled.
  DEVICE void await_all_freed(Cursor<SLOTS> next) {
#pragma unroll 1
    for (int i = 0; i < SLOTS; ++i, next.advance()) await_freed(next);
  }
};

}  // namespace sm90
