// The mixed-input GEMM's consumer for the BF16 tensor cores.
//
// The weights are decoded and scaled in registers, and multiplied as BF16 by activations that an earlier kernel
// expanded to BF16. The sums stay in the tensor cores' FP32 accumulators, and need no promotion.
#pragma once

#include "common/tile_sums.cuh"
#include "sm90/gemm/mixed_gemm.cuh"

namespace nv {

// One consumer warp's part of one tile.
template <class C, int TOKENS> class Bf16Consumer : TileSums<C, TOKENS> {
  using Sums = TileSums<C, TOKENS>;
  using Sums::p, Sums::shared, Sums::tile, Sums::lane, Sums::accum, Sums::decoder, Sums::ACCUM, Sums::BLOCKS;
  static constexpr int PANEL_K = MixedLayout<C>::PANEL_K;
  // One batch of WGMMAs covers this many blocks of 32. Narrow WGMMAs are short, and leave registers for more.
  static constexpr int BATCH = (TOKENS > 64 && !C::LONG_BATCHES) || BLOCKS == 2 ? 1 : 2;

  u32 operands[2][BATCH][2][2][4];  // The indices are the buffer, the block, the half of the tile and each 16 of k.

 public:
  using Sums::Sums;

  DEVICE void run(PipelineState<C::STAGES>& state) {
    mainloop(state);
    this->epilogue();
  }

 private:
  // The mainloop for few tokens uses mma.sync, which the compiler can mix in with the decoding. A warp waits at
  // each WGMMA until it starts, and that costs more than a narrow WGMMA is worth.
  DEVICE void mainloop(PipelineState<C::STAGES>& state) requires(TOKENS <= 32) {
    const int k_blocks = uniform(tile.k_blocks);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, state.advance()) {
      wait_for_stage(state);
      this->multiply_stage(accum, state.stage, [] {});
      release_stage(state.stage);
    }
    decoder.finish(accum);
  }

  // The mainloop for many tokens decodes one batch of weights while WGMMA multiplies the batch before it. No
  // WGMMA is in flight from one iteration to the next, because ptxas would run out of registers following it.
  DEVICE void mainloop(PipelineState<C::STAGES>& state) requires(TOKENS > 32) {
    const int k_blocks = uniform(tile.k_blocks);
    if (k_blocks == 0) return;
    wait_for_stage(state);
    decode_batch(state.stage, 0);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, state.advance()) {
      const auto& codes = shared.codes[state.stage];
      const u32 tokens = smem_descriptor(codes.a);
#pragma unroll
      for (int first = 0; first < BLOCKS; first += BATCH) {
        fence_accumulators();
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4 * BATCH; ++i) {
          const int k = first * MX_BLOCK + i / 2 * 16, bytes = k / PANEL_K * sizeof(codes.a[0]) + k % PANEL_K * 2;
          wgmma_bf16(accum[i % 2], operands[first / BATCH % 2][i / 4][i % 2][i / 2 % 2], tokens + bytes / 16);
        }
        wgmma_commit();
        if (first > 0) wgmma_wait<1>();
        if (first + BATCH < BLOCKS) {
          decode_batch(state.stage, first + BATCH);
        } else if (block + 1 < k_blocks) {
          wait_for_stage(state.next());
          decode_batch(state.next().stage, 0);
        }
      }
      wgmma_wait<0>();
      fence_accumulators();
      release_stage(state.stage);
    }
    decoder.finish(accum);
  }

  DEVICE void wait_for_stage(PipelineState<C::STAGES> at) {
    shared.pipeline.consumer_wait(at);
    // cp.async wrote the gathered rows through the generic proxy, and WGMMA reads them through the async proxy.
    if constexpr (C::GATED && TOKENS > 32) fence_proxy_async_shared();
    decoder.begin_stage(at.stage);
  }

  DEVICE void release_stage(int stage) {
    if constexpr (C::RESCALED) rescale(stage);
    shared.pipeline.consumer_release(stage);
  }

  // FP8 is always decoded in the fast form, and again if it needs the other. That is faster than a branch.
  DEVICE void decode_batch(int stage, int first) {
    auto& batch = operands[first / BATCH % 2];
    const auto decode_all = [&]<bool FAST>() {
#pragma unroll
      for (int i = 0; i < 2 * BATCH; ++i) decoder.template decode<FAST>(batch[i / 2][i % 2], shared.codes[stage].b[i % 2], i % 2, first + i / 2);
    };
    if (C::BITS == 8) decode_all.template operator()<true>();
    if (decoder.is_slow) decode_all.template operator()<false>();
    else if (C::BITS != 8) decode_all.template operator()<true>();
#pragma unroll
    for (int i = 0; i < 4 * BATCH; ++i) fence_operands(batch[i / 4][i / 2 % 2][i % 2]);
  }

  // Only the exponent of an FP32 scale is folded into the activations. The accumulators are kept in units
  // of the current block's mantissa, and so are multiplied by a ratio of mantissas after each block.
  DEVICE void rescale(int stage) {
#pragma unroll
    for (int i = 0; i < ACCUM; i += 4) {
      const float2 ratio = *reinterpret_cast<const float2*>(&shared.a_factors[stage][factor_place(2 * i) + lane % 4 * 4]);
#pragma unroll
      for (int j = 0; j < 8; ++j) accum[j / 4][i + j % 4] *= j % 2 ? ratio.y : ratio.x;
    }
  }

  DEVICE void fence_accumulators() {
    fence_operands(accum[0]);
    fence_operands(accum[1]);
  }
};

}  // namespace nv
