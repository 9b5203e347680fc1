// The pipeline of the decode layer's two GEMMs. Warps 0 to 3 are the consumer warpgroup, and the next four produce.
#pragma once

#include "sm90/layer/decode.cuh"
#include "sm90/pipeline/warp_roles.cuh"

namespace sm90 {

// Two producers load a half of the weights each, one loads their scales, and one loads the inputs.
constexpr int FIRST_WEIGHT_WARP = 4, WEIGHT_SCALE_WARP = 6, INPUT_WARP = 7, FIRST_SPARE_WARP = 8;

// Consecutive tiles of one expert, in the order in which they are multiplied.
struct TileRun {
  // The second half of a tile has the next weights, or else the next rows.
  const DecodeWeights* weights;
  int weights_step, expert, row, row_step;
  // The rows that exist, and the range of tiles along k.
  int rows;
  u32 first, end;
  // Their inputs are these tiles further on.
  const DecodeInputs& inputs;
  u32 input_offset;
};

// A stage holds one tile. The pipeline takes what is left of BYTES.
template <int WIDTH, int BYTES> struct DecodePipeline {
  static constexpr int HALF_BYTES = DECODE_HALF_ROWS * DECODE_K, INPUT_BYTES = WIDTH * DECODE_K;
  static constexpr int STAGES = (BYTES - 1024) / (2 * HALF_BYTES + INPUT_BYTES + WIDTH * 4 + 32);
  using State = PipelineState<STAGES>;

  struct alignas(1024) Codes {
    u8 weights[2][HALF_BYTES], inputs[INPUT_BYTES];
  } codes[STAGES];
  struct alignas(16) StageScales {
    float inputs[WIDTH], weights[2];
  } scales[STAGES];
  Pipeline<STAGES> barriers;

  // One thread of each warp calls this.
  DEVICE void init() {
    // There are three TMA loads, two scales of weights, and a copy for each four scales of inputs.
    for (int stage = wave_index(); stage < STAGES; stage += blockDim.x / WAVE) barriers.full[stage].init(5 + WIDTH / 4), barriers.empty[stage].init(4 * RELEASING_LANES);
  }

  // Has the warp call `load` with each tile and its stage. One warp alone is slow, so nothing else is done in this loop.
  DEVICE void fill(const TileRun& run, State& state, auto load) {
#pragma unroll 1
    for (u32 tile = run.first; tile < run.end; ++tile, state.advance()) {
      barriers.producer_acquire(state);
      load(tile, state.stage, barriers.full[state.stage]);
    }
  }

  // `for_each_run` calls its argument with each of the block's `TileRun`s.
  DEVICE void produce(int warp, auto for_each_run) {
    State state;
    if (warp < WEIGHT_SCALE_WARP) {
      const int half = warp - FIRST_WEIGHT_WARP;
      for_each_run([&](const TileRun& run) {
        const TmaDescriptor* descriptor = &run.weights[half * run.weights_step].codes;
        fill(run, state, [&](u32 tile, int stage, Mbarrier& full) {
          if (!elect_one()) return;
          tma_load<CacheHint::EVICT_FIRST>(codes[stage].weights[half], descriptor, {int(tile * DECODE_K), run.row + half * run.row_step, run.expert}, full);
          full.arrive_and_expect_tx(HALF_BYTES);
        });
      });
    } else if (warp == WEIGHT_SCALE_WARP) {
      const int half = lane_index() % 2;
      for_each_run([&](const TileRun& run) {
        // TMA gives zeros for rows past the last, so any scale serves them.
        const Scales& all = run.weights[half * run.weights_step].scales;
        const float* line = all.first + run.expert * all.group_stride + smaller(run.row + half * run.row_step, run.rows - 1) / DECODE_K * all.row_stride;
        const i64 step = all.block_stride;
        fill(run, state, [&](u32 tile, int stage, Mbarrier& full) {
          if (lane_index() < 2) cp_async(&scales[stage].weights[half], line + tile * step), full.arrive_after_cp_async();
          // A lane that does not arrive could otherwise fall a whole phase behind.
          __syncwarp();
        });
      });
      cp_async_wait_all();
    } else {
      for_each_run([&](const TileRun& run) {
        fill(run, state, [&](u32 tile, int stage, Mbarrier& full) {
          const u64 first_token = u64(run.input_offset + tile) * WIDTH;
          if (elect_one()) tma_load_bytes(codes[stage].inputs, run.inputs.codes + first_token * DECODE_K, INPUT_BYTES, full), full.arrive_and_expect_tx(INPUT_BYTES);
          // TMA would need a proxy fence after the consumers' plain loads, which takes longer than a tile.
          if (const int own = lane_index() * 4; own < WIDTH) {
            cp_async_zfill(shared_address(scales[stage].inputs + own), reinterpret_cast<const u8*>(run.inputs.scales + first_token + own), true);
            full.arrive_after_cp_async();
          }
          __syncwarp();
        });
      });
      cp_async_wait_all();
    }
  }

  // The mainloop. Of each 8 tokens a lane sums [0] and [1] for row lane / 4 of its warp's 16, and [2] and [3] for the row
  // eight further. An input whose scale is 0 is not in use, and its codes may be anything.
  DEVICE void multiply(float (&accum)[WIDTH / 2], State& state, int tiles, int warp) {
#pragma unroll 1
    for (; tiles >= 2; tiles -= 2) multiply_batch<2>(accum, state, warp);
    if (tiles > 0) multiply_batch<1>(accum, state, warp);
  }

  // FP8 WGMMA drops small terms, so each tile is summed on its own, then scaled and added in FP32.
  template <int TILES> DEVICE void multiply_batch(float (&accum)[WIDTH / 2], State& state, int warp) {
    float partials[TILES][WIDTH / 2];
    int stages[TILES];
#pragma unroll
    for (int i = 0; i < TILES; ++i, state.advance()) {
      barriers.consumer_wait(state);
      stages[i] = state.stage;
    }
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < DECODE_K; k += 32) {
#pragma unroll
      for (int i = 0; i < TILES; ++i) {
        const u32 offset = stages[i] * (sizeof(Codes) / 16) + k / 16;
        wgmma_e4m3(partials[i], smem_descriptor(codes[0].weights) + offset, smem_descriptor(codes[0].inputs) + offset, k > 0);
      }
    }
    wgmma_commit();
    wgmma_wait();
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      fence_operands(partials[i]);
      const StageScales& of = scales[stages[i]];
      const float of_weights = of.weights[warp / 2];
#pragma unroll
      for (int j = 0; j < WIDTH / 2; j += 4) {
        const float2 of_inputs = reinterpret_cast<const float2*>(of.inputs)[j + lane_index() % 4];
#pragma unroll
        for (int n = j; n < j + 4; ++n)
          if (const float of_input = n % 2 ? of_inputs.y : of_inputs.x; of_input != 0) accum[n] = fmaf(partials[i][n], of_input * of_weights, accum[n]);
      }
    }
#pragma unroll
    for (int stage : stages) barriers.consumer_release(stage);
  }
};

}  // namespace sm90
