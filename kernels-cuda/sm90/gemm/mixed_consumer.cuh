// The mixed-input GEMM's consumer for the BF16 tensor cores.
//
// The weights are decoded and scaled in registers, and multiplied as BF16 by activations that an earlier kernel
// expanded to BF16. The sums stay in the tensor cores' FP32 accumulators, and need no promotion.
#pragma once

#include "sm90/gemm/decoders.cuh"
#include "sm90/gemm/epilogue.cuh"
#include "sm90/gemm/mixed_gemm.cuh"

namespace sm90 {

// One consumer warp's part of one tile.
//
// The operands are swapped (swap-AB). The weights are WGMMA's 64 rows, since only that operand can come from
// registers, and the tokens are its columns, of which it takes any multiple of 8. So of each 8 tokens a lane
// holds accumulators [0] and [1] for weight row lane / 4, and [2] and [3] for the row eight further on.
template <class C, int TOKENS> class Bf16Consumer {
  using Shared = MixedShared<C>;
  static constexpr int ACCUM = TOKENS / 2, PANEL_K = Shared::PANEL_K;
  // One batch of WGMMAs covers this many blocks of 32. Narrow WGMMAs are short, and leave registers for more.
  static constexpr int BLOCKS = C::STAGE_K / MX_BLOCK, BATCH = (TOKENS > 64 && !C::LONG_BATCHES) || BLOCKS == 2 ? 1 : 2;

  const MixedGemmParams& p;
  Shared& shared;
  const Tile& tile;
  int warp, lane = unhoisted_lane_index();
  float accum[2][ACCUM] = {};
  u32 operands[2][BATCH][2][2][4];  // The indices are the buffer, the block, the half of the tile and each 16 of k.
  typename C::Decoder decoder;

 public:
  DEVICE Bf16Consumer(const MixedGemmParams& p, Shared& shared, const Tile& tile, int warp)
      : p(p), shared(shared), tile(tile), warp(warp), decoder{Decoder<C>{p, shared, tile, warp, lane}} {}

  DEVICE void run(PipelineState<C::STAGES>& state) {
    mainloop(state);
    epilogue();
  }

 private:
  // The mainloop for few tokens uses mma.sync, which the compiler can mix in with the decoding. A warp waits at
  // each WGMMA until it starts, and that costs more than a narrow WGMMA is worth.
  DEVICE void mainloop(PipelineState<C::STAGES>& state) requires(TOKENS <= 32) {
    const int k_blocks = uniform(tile.k_blocks);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, state.advance()) {
      wait_for_stage(state);
      if (decoder.is_slow) multiply_stage<false>(state.stage);
      else multiply_stage<true>(state.stage);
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

  DEVICE void epilogue() {
    if constexpr (C::GATED) {
      activate();
      // These are the next GEMM's activations, so they are stored in its decoded order and padded to whole blocks of k.
      store_half<C::Decoder::ORDER>(accum[0], tile.first_column, ceil_div(p.work.n, TILE_K) * TILE_K);
    } else if (!C::MX && p.out_is_f32) {
      store_floats();
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) store_half<ORDER_PLAIN>(accum[half], tile.first_column + half * SLAB_ROWS, p.work.n);
    }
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

  template <bool FAST> DEVICE void multiply_stage(int stage) {
    const auto& codes = shared.codes[stage];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      u32 tokens[TOKENS / 8][4], weights[2][4];
      const int run = block % 2 * 4 + lane / 8;
#pragma unroll
      for (int i = 0; i < TOKENS / 8; ++i)
        ldmatrix_x4(tokens[i], shared_address(codes.a[block / 2]) + (8 * i + lane % 8) * 128 + (run ^ lane % 8) * 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decoder.template decode<FAST>(weights, codes.b[half], half, block);
#pragma unroll
        for (int i = 0; i < TOKENS / 4; ++i) {
          const int step = i / (TOKENS / 8), eight = i % (TOKENS / 8);
          mma_bf16(&accum[half][4 * eight], weights[step], tokens[eight][2 * step], tokens[eight][2 * step + 1]);
        }
      }
    }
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

  DEVICE void activate() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int column = tile.first_column + warp * WARP_ROWS + lane / 4 + 8 * row;
      const bool exists = column < p.work.n, biased = exists && p.biases[0].address;
      const float of_gate = biased ? bias_at(p.biases[0], tile.group, column) : 0;
      const float of_up = biased ? bias_at(p.biases[1], tile.group, column) : 0;
#pragma unroll
      for (int j = 0; j < ACCUM / 2; ++j) {
        const int i = j / 2 * 4 + row * 2 + j % 2;
        accum[0][i] = exists ? activate_quickly(p.activation, accum[0][i] + of_gate, accum[1][i] + of_up) : 0;
      }
    }
  }

  // Each eight lanes store one sector of a row.
  DEVICE void store_floats() {
#pragma unroll
    for (int i = 0; i < ACCUM / 2; ++i) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2, first = tile.first_column + warp * WARP_ROWS + lane / 4;
      float* row = reinterpret_cast<float*>(locate(p.out, tile.group, tile.first_row + token));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = first + j / 2 * SLAB_ROWS + j % 2 * 8;
        if (token < tile.rows && column < p.work.n) row[column] = accum[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
      }
    }
  }

  // The warpgroup turns its 64 columns into rows of 128 bytes in shared memory, and stores those. In ORDER_LANES,
  // the two warpgroups' columns take turns by fours.
  template <int ORDER> DEVICE void store_half(const float (&values)[ACCUM], int first_column, int end_column) {
    auto& buffer = shared.store_buffers[warp / 4];
    const int thread = warp % 4 * WAVE + lane;
    const auto place_of = [](int column) {
      const int place = decoded_place(column, ORDER);
      return ORDER == ORDER_LANES ? place / 8 * 4 + place % 4 : place;
    };
    const int places[2] = {place_of(warp % 4 * WARP_ROWS + lane / 4), place_of(warp % 4 * WARP_ROWS + lane / 4 + 8)};
    const int column = first_column + warp / 4 * WGMMA_M + thread % 8 * 8;
#pragma unroll
    for (int first = 0; first < TOKENS; first += C::BUFFER_ROWS) {
      const int end = smaller(first + C::BUFFER_ROWS, TOKENS);
      warpgroup_sync(warp);
#pragma unroll
      for (int i = first / 2; i < end / 2; i += 2) {
        const u32 pair = round_to_bf16(values[i], values[i + 1]);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int within = lane % 4 * 2 + j, place = places[i / 2 % 2];
          reinterpret_cast<u16*>(&buffer[i / 4 * 8 - first + within][place / 8 ^ within])[place % 8] = u16(pair >> 16 * j);
        }
      }
      warpgroup_sync(warp);
#pragma unroll
      for (int row = first; row < end; row += 16) {
        const int token = row + thread / 8;
        if (token >= tile.rows || column >= end_column) continue;
        const uint4 eight = buffer[token - first][thread % 8 ^ token % 8];
        u8* to = locate(p.out, tile.group, tile.first_row + token);
        if constexpr (ORDER == ORDER_LANES) {
          uint2* fours = reinterpret_cast<uint2*>(to) + first_column / 4 + thread % 8 * 4 + warp / 4;
          fours[0] = {eight.x, eight.y}, fours[2] = {eight.z, eight.w};
        } else {
          reinterpret_cast<uint4*>(to)[column / 8] = eight;
        }
      }
    }
  }
};

}  // namespace sm90
