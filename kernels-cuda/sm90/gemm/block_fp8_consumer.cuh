// The mixed-input GEMM's consumer for block FP8, which serves a layer whose experts get few rows each.
//
// Nothing is decoded, so WGMMA reads both operands from shared memory. Since the tokens are its columns, a tile's
// multiplies, promotions and epilogue take time only for the tokens that it has.
#pragma once

#include "common/tile_sums.cuh"
#include "sm90/gemm/mixed_gemm.cuh"

namespace nv {

// One consumer warp's part of one tile.
template <class C, int TOKENS> class BlockFp8Consumer : TileSums<C, TOKENS> {
  using Sums = TileSums<C, TOKENS>;
  using Sums::shared, Sums::tile, Sums::warp, Sums::lane, Sums::accum, Sums::ACCUM;

 public:
  using Sums::Sums;

  DEVICE void run(PipelineState<C::STAGES>& state) {
    const int k_blocks = uniform(tile.k_blocks);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, state.advance()) {
      shared.pipeline.consumer_wait(state);
      // cp.async wrote the gathered rows through the generic proxy, and WGMMA reads them through the async proxy.
      if constexpr (C::GATHERS) fence_proxy_async_shared();
      multiply_and_promote(state.stage);
      shared.pipeline.consumer_release(state.stage);
    }
    this->epilogue();
  }

 private:
  // FP8 WGMMA drops small terms, so each stage is summed on its own, then scaled and added in FP32.
  DEVICE void multiply_and_promote(int stage) {
    const auto& codes = shared.codes[stage];
    float partial[2][ACCUM];
    wgmma_fence();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 weights = smem_descriptor(codes.b[half] + warp / 4 * WGMMA_M * TILE_K), tokens = smem_descriptor(codes.a);
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32) wgmma_e4m3(partial[half], weights + k / 16, tokens + k / 16, k > 0);
      wgmma_commit();
    }
    wgmma_wait<1>();
    promote(partial[0], stage, 0);
    wgmma_wait<0>();
    promote(partial[1], stage, 1);
  }

  DEVICE void promote(float (&partial)[ACCUM], int stage, int half) {
    fence_operands(partial);
    const float of_weights = float_of(shared.b_scales[stage][half][0]);
#pragma unroll
    for (int i = 0; i < ACCUM; i += 4) {
      const float2 of_tokens = *reinterpret_cast<const float2*>(&shared.a_factors[stage][factor_place(2 * i) + lane % 4 * 4]);
#pragma unroll
      for (int j = i; j < i + 4; ++j) accum[half][j] = fmaf(partial[j], of_weights * (j % 2 ? of_tokens.y : of_tokens.x), accum[half][j]);
    }
  }
};

}  // namespace nv
