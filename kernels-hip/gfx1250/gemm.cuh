// D = A x B^T on scaled WMMA, for MXFP8 A and preshuffled MXFP8 or MXFP4 B, or for block FP8. A gated
// GEMM gathers its rows of A, multiplies them by two matrices, and quantizes the activation of the pair.
//
// Four waves, one per SIMD, share a pipeline of stages in LDS, each of which holds one K step. Every
// wave is the producer of one operand and a consumer of all.
#pragma once

#include "gfx1250/epilogue.cuh"
#include "gfx1250/producer.cuh"

template <class Config>
DEVICE void gemm(const GemmParams& p) {
  using Stage = PipelineStage<Config>;
  constexpr int STAGES = Config::STAGES;
  SHARED Stage stages[STAGES];
  constexpr int STAGE_BYTES = sizeof(Stage), LAST_STAGE = (STAGES - 1) * STAGE_BYTES;

  pdl_launch_and_wait();
  keep_order();
  const u32 wave = uniform(wave_index());
  Scheduler<Config> scheduler(p);
  Tile tile;
  if (!scheduler.next(tile)) return;

  Producer<Config> producer(p, wave, lds_address(stages));
#pragma nounroll
  for (u32 offset = 0; offset <= LAST_STAGE; offset += STAGE_BYTES) {
    producer.load(offset);
    producer.advance(1);
  }
  Producer<Config>::template wait<STAGES - 1>();
  barrier_signal();
  barrier_wait();
  WaveTile<Config> part(stages, wave, lane_index());

  // Or else the mainloop would load this constant at every step.
  int to_first = -LAST_STAGE;
  pin_to_sgpr(to_first);
  u32 offset = 0;
  do {
    part.clear();
    // The producer changes tiles at other steps than the consumer. Running up to whichever comes
    // first keeps both changes out of the mainloop.
    u32 steps_left = tile.group == ZEROED_ROWS ? 0 : ceil_div<u32>(p.k, STEP_ELEMENTS);
    while (steps_left > 0) {
      const u32 steps = smaller(steps_left, producer.steps_left());
      u32 step = steps;
#pragma nounroll
      do {
        const int to_next = offset == LAST_STAGE ? to_first : STAGE_BYTES;
        // One barrier says both that this stage is empty and that the next one is full.
        const auto release = [] {
          Producer<Config>::template wait<STAGES - 2>();
          barrier_signal();
        };
        const auto acquire = [&] {
          barrier_wait();
          producer.load(offset);
        };
        part.step(to_next, release, acquire);
        offset += to_next;
      } while (--step > 0);
      part.choose_registers();
      producer.advance(steps);
      steps_left -= steps;
    }
    epilogue(p, tile, part);
  } while (scheduler.next(tile));

  // The LDS may go to another workgroup as soon as this one ends.
  Producer<Config>::template wait<0>();
}

// Only scalar arguments are preloaded into registers, so an entry point takes the fields one by one.
#define GEMM_ENTRY(symbol, Config)                                                       \
  KERNEL(GEMM_THREADS) ONE_WAVE_PER_SIMD __attribute__((flatten))                        \
  symbol(GemmParams_DECLARATIONS) {                                                       \
    gemm<Config>({GemmParams_NAMES});                                                  \
  }
