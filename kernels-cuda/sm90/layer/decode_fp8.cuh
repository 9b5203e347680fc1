// The decode layer's mainloop for block FP8, on WGMMA. Its inputs are FP8 too.
#pragma once

#include "sm90/layer/decode_pipeline.cuh"

namespace nv {

template <int TOKENS> struct Fp8Decode {
  static constexpr int WIDTH = TOKENS, SPLIT = 1, SHARED_BYTES = DECODE_SHARED_BYTES[0];
  static constexpr bool IS_MX = false, FP4 = false;
  // There are three TMA loads, two scales of weights, and a copy for each four scales of inputs.
  static constexpr int ARRIVALS = 5 + WIDTH / 4;

  struct alignas(1024) Codes {
    u8 weights[2][DECODE_HALF_ROWS * DECODE_K], inputs[WIDTH * DECODE_K];
  };
  struct alignas(16) StageScales {
    float inputs[WIDTH], weights[2];
  };

  // ---- Producers ----

  static DEVICE auto weight_loader(const TileRun& run, int half) {
    const TmaDescriptor* descriptor = &run.weights_of(half).descriptor;
    return [=, &run](u32 tile, Codes& codes, StageScales&, Mbarrier& full) {
      if (!elect_one()) return;
      tma_load<CacheHint::EVICT_FIRST>(codes.weights[half], descriptor, {int(tile * DECODE_K), run.first_row(half), run.expert}, full);
      full.arrive_and_expect_tx(sizeof(codes.weights[0]));
    };
  }

  static DEVICE auto weight_scale_loader(const TileRun& run) {
    const int half = lane_index() % 2;
    // TMA gives zeros for rows past the last, so any scale serves them.
    const Scales& all = run.weights_of(half).planes.scales;
    const float* line = all.first + run.expert * all.group_stride + smaller(run.first_row(half), run.end_row - 1) / DECODE_K * all.row_stride;
    return [=, step = all.block_stride](u32 tile, Codes&, StageScales& scales, Mbarrier& full) {
      if (lane_index() < 2) cp_async(&scales.weights[half], line + tile * step), full.arrive_after_cp_async();
    };
  }

  static DEVICE auto input_loader(const TileRun& run) {
    return [&run](u32 tile, Codes& codes, StageScales& scales, Mbarrier& full) {
      const u64 first_token = u64(run.input_offset + tile) * WIDTH;
      const int bytes = run.tokens * DECODE_K;
      if (elect_one()) tma_load_bytes(codes.inputs, run.inputs.codes + first_token * DECODE_K, bytes, full), full.arrive_and_expect_tx(bytes);
      // TMA would need a proxy fence after the consumers' plain loads, which takes longer than a tile.
      if (const int own = lane_index() * 4; own < WIDTH) {
        cp_async_zfill(shared_address(scales.inputs + own), reinterpret_cast<const u8*>(run.inputs.scales + first_token + own), true);
        full.arrive_after_cp_async();
      }
    };
  }

  // ---- Consumers ----

  static DEVICE void multiply(auto& pipeline, auto& state, float (&accum)[WIDTH / 2], int stages, int warp) {
#pragma unroll 1
    for (; stages >= 2; stages -= 2) multiply_batch<2>(pipeline, state, accum, warp);
    if (stages > 0) multiply_batch<1>(pipeline, state, accum, warp);
  }

  // FP8 WGMMA drops small terms, so each tile is summed on its own, then scaled and added in FP32.
  template <int TILES> static DEVICE void multiply_batch(auto& pipeline, auto& state, float (&accum)[WIDTH / 2], int warp) {
    float partials[TILES][WIDTH / 2];
    int stages[TILES];
#pragma unroll
    for (int i = 0; i < TILES; ++i, state.advance()) {
      pipeline.barriers.consumer_wait(state);
      stages[i] = state.stage;
    }
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < DECODE_K; k += 32) {
#pragma unroll
      for (int i = 0; i < TILES; ++i) {
        const u32 offset = stages[i] * (sizeof(Codes) / 16) + k / 16;
        wgmma_e4m3(partials[i], smem_descriptor(pipeline.codes[0].weights) + offset, smem_descriptor(pipeline.codes[0].inputs) + offset, k > 0);
      }
    }
    wgmma_commit();
    wgmma_wait();
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      fence_operands(partials[i]);
      const StageScales& of = pipeline.scales[stages[i]];
      const float of_weights = of.weights[warp / 2];
#pragma unroll
      for (int j = 0; j < WIDTH / 2; j += 4) {
        const float2 of_inputs = reinterpret_cast<const float2*>(of.inputs)[j + lane_index() % 4];
#pragma unroll
        for (int n = j; n < j + 4; ++n) add_if_used(accum[n], partials[i][n], n % 2 ? of_inputs.y : of_inputs.x, of_weights);
      }
    }
#pragma unroll
    for (int stage : stages) pipeline.barriers.consumer_release(stage);
  }
};

}  // namespace nv
