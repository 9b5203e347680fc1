// A pipeline is a circular buffer of stages in shared memory, which producer warps fill and consumer warps
// read. Each stage has a `full` and an `empty` mbarrier. The data itself lies beside the pipeline.
#pragma once

#include "sm90/prelude.cuh"

namespace nv {

// One warp's position in a pipeline. The phase flips each time that the stage index wraps round.
template <int STAGES> struct PipelineState {
  int stage = 0;
  u32 phase = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  DEVICE PipelineState next() const {
    PipelineState after = *this;
    after.advance();
    return after;
  }
};

// One lane releases a stage for its whole warp. compute-sanitizer's racecheck does not follow that, so
// there is a slower build for it, in which every lane arrives.
#ifdef MOEKIT_RACECHECK
constexpr int RELEASING_LANES = WAVE;
#else
constexpr int RELEASING_LANES = 1;
#endif

template <int STAGES> struct Pipeline {
  using State = PipelineState<STAGES>;

  Mbarrier full[STAGES];
  Mbarrier empty[STAGES];

  // One thread of each of the block's 12 warps calls this, with the index of its warp.
  DEVICE void init(int stage, int producer_arrivals, int consumer_warps) {
    static_assert(STAGES <= 12);
    if (stage >= STAGES) return;
    full[stage].init(producer_arrivals);
    empty[stage].init(consumer_warps * RELEASING_LANES);
  }

  // Waits until the stage is empty, which every stage is at the start.
  DEVICE void producer_acquire(State state) { empty[state.stage].wait(state.phase ^ 1); }

  // Waits until the stage is full.
  DEVICE void consumer_wait(State state) { full[state.stage].wait(state.phase); }

  // The whole warp calls this when it has read the stage.
  DEVICE void consumer_release(int stage) {
    __syncwarp();
    if (lane_index() < RELEASING_LANES) empty[stage].arrive();
  }

  // Releases the stage in each of the cluster's first `blocks` blocks, of which this block is one.
  DEVICE void consumer_release_cluster(int stage, int blocks) {
    __syncwarp();
    if constexpr (RELEASING_LANES == 1) {
      if (lane_index() < blocks) empty[stage].arrive_remote(lane_index());
    } else {
      for (int rank = 0; rank < blocks; ++rank) rank == cluster_rank() ? empty[stage].arrive() : empty[stage].arrive_remote(rank);
    }
  }

  // Waits until every stage is empty, so that no other block arrives here after this one has exited.
  // `next` is the first stage that was not filled.
  DEVICE void producer_tail(State next) {
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, next.advance()) producer_acquire(next);
  }
};

}  // namespace nv
