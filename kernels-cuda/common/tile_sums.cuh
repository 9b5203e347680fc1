// One warp's part of one tile of a mixed-input GEMM: its sums, their product by mma.sync, and the epilogue.
#pragma once

#include "common/block_scale.cuh"
#include "common/decoders.cuh"
#include "common/epilogue.cuh"

namespace nv {

// The operands are swapped (swap-AB). The weights are the instruction's rows, since WGMMA takes only that operand from
// registers, and the tokens are its columns, of which it takes any multiple of 8. So of each 8 tokens a lane holds
// accumulators [0] and [1] for weight row lane / 4, and [2] and [3] for the row eight further on.
template <class C, int TOKENS> struct TileSums {
  static constexpr int ACCUM = TOKENS / 2, BLOCKS = C::STAGE_K / MX_BLOCK;

  const MixedGemmParams& p;
  typename C::Shared& shared;
  const Tile& tile;
  int warp, lane = unhoisted_lane_index();
  float accum[2][ACCUM] = {};
  typename C::Decoder decoder;
  // The lane's row of eight tokens, and its run among their first four of 16 bytes.
  u32 token_offset = pinned(u32(lane) % 8 * PANEL_BYTES + (u32(lane) / 8 ^ u32(lane) % 8) * 16);

  DEVICE TileSums(const MixedGemmParams& p, typename C::Shared& shared, const Tile& tile, int warp)
      : p(p), shared(shared), tile(tile), warp(warp), decoder{Decoder<C>{p, shared, tile, warp, lane}} {}

  // Loads either half of a panel's row, for eight tokens.
  DEVICE void load_eight(u32 (&tokens)[4], const u8* panel, int eight, int half) const {
    ldmatrix_x4(tokens, shared_address(panel) + (token_offset ^ half * PANEL_BYTES / 2) + 8 * eight * PANEL_BYTES);
  }

  // Adds the product of a stage that the decoder has begun. It calls `await_tokens` once the first weights are decoded.
  DEVICE void multiply_stage(float (&sums)[2][ACCUM], int stage, auto await_tokens) {
    if (decoder.is_slow) multiply_decoded<false>(sums, stage, await_tokens);
    else multiply_decoded<true>(sums, stage, await_tokens);
  }

  template <bool FAST> DEVICE void multiply_decoded(float (&sums)[2][ACCUM], int stage, auto await_tokens) {
    // There are registers for only so many eights of tokens at a time.
    constexpr int EIGHTS = C::RESIDENT > 1 && MixedLayout<C>::HAS_GROUP_SCALES ? 2 : 4;
    const auto& codes = shared.codes[stage];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      u32 tokens[EIGHTS][4], weights[2][2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) decoder.template decode<FAST>(weights[half], codes.b[half], half, block);
      if (block == 0) await_tokens();
#pragma unroll
      for (int first = 0; first < TOKENS / 8; first += EIGHTS) {
        const int eights = smaller(TOKENS / 8 - first, EIGHTS);
#pragma unroll
        for (int i = 0; i < eights; ++i) load_eight(tokens[i], codes.a[block / 2], first + i, block % 2);
#pragma unroll
        for (int i = 0; i < 4 * EIGHTS; ++i) {
          const int half = i / (2 * EIGHTS), step = i / EIGHTS % 2, eight = i % EIGHTS;
          if (eight < eights) mma_bf16(&sums[half][4 * (first + eight)], weights[half][step], tokens[eight][2 * step], tokens[eight][2 * step + 1]);
        }
      }
    }
  }

  DEVICE void epilogue() {
    if constexpr (C::GATED && C::FP8_TOKENS) {
      activate();
      store_quantized();
    } else if constexpr (C::GATED) {
      activate();
      // These are the next GEMM's activations, so they are stored in its decoded order and padded to whole blocks of k.
      store_half<C::Decoder::ORDER>(accum[0], tile.first_column, ceil_div(p.work.n, TILE_K) * TILE_K);
    } else if (!C::MX && (p.out_is_f32 || (C::BLOCK_FP8 && p.c.first))) {
      store_directly();
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) store_half<ORDER_PLAIN>(accum[half], tile.first_column + half * SLAB_ROWS, p.work.n);
    }
  }

  DEVICE void activate() {
    const Matrices* biases = weights_of(p, tile).biases;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int column = tile.first_column + warp * WARP_ROWS + lane / 4 + 8 * row;
      const bool exists = column < p.work.n, biased = exists && biases[0].address;
      const float of_gate = biased ? bias_at(biases[0], tile.group, column) : 0;
      const float of_up = biased ? bias_at(biases[1], tile.group, column) : 0;
#pragma unroll
      for (int j = 0; j < ACCUM / 2; ++j) {
        const int i = j / 2 * 4 + row * 2 + j % 2;
        accum[0][i] = exists ? activate_quickly(p.activation, accum[0][i] + of_gate, accum[1][i] + of_up) : 0;
      }
    }
  }

  // A tile's 128 activations of a token share a scale, so they meet in shared memory. Half a warp then takes each token.
  DEVICE void store_quantized() {
    const int column = lane % 16 * PACK;
#pragma unroll
    for (int first = 0; first < TOKENS; first += C::BUFFER_ROWS) {
      const int end = smaller(first + C::BUFFER_ROWS, TOKENS);
      consumers_sync();
#pragma unroll
      for (int i = first / 2; i < end / 2; ++i)
        shared.unquantized[i / 4 * 8 - first + lane % 4 * 2 + i % 2][warp * WARP_ROWS + lane / 4 + i / 2 % 2 * 8] = accum[0][i];
      consumers_sync();
#pragma unroll 1
      for (int pair = first + 2 * warp; pair < smaller(end, tile.rows); pair += 2 * CONSUMER_WARPS) {
        const int token = pair + lane / 16, row = tile.first_row + token;
        const Floats values = widen<KIND_F32>(*reinterpret_cast<const Pack<4>*>(&shared.unquantized[token - first][column]));
        const BlockScale of_block(largest_bits<TILE_K / PACK>(values.of), p.power_of_two);
        if (token >= tile.rows || tile.first_column + column >= p.work.n) continue;
        if (column == 0) p.out_scales[tile.first_column / TILE_K * p.out_scale_stride + row] = of_block.scale;
        *reinterpret_cast<uint2*>(locate(p.out, 0, row) + tile.first_column + column) = of_block.encode(values.of);
      }
    }
  }

  // For what the shared memory's buffers cannot do: FP32 results, and an addend. Eight lanes store adjacent values.
  DEVICE void store_directly() {
#pragma unroll
    for (int i = 0; i < ACCUM / 2; ++i) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2, first = tile.first_column + warp * WARP_ROWS + lane / 4;
      u8* row = locate(p.out, tile.group, tile.first_row + token);
      const u8* c = C::BLOCK_FP8 && p.c.first ? locate(p.c, tile.group, tile.first_row + token) : nullptr;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = first + j / 2 * SLAB_ROWS + j % 2 * 8;
        const float sum = accum[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
        if (token >= tile.rows || column >= p.work.n) continue;
        if (!C::BLOCK_FP8 || p.out_is_f32) reinterpret_cast<float*>(row)[column] = c ? sum + reinterpret_cast<const float*>(c)[column] : sum;
        else reinterpret_cast<u16*>(row)[column] = round_to_bf16(sum + float_of(reinterpret_cast<const u16*>(c)[column] << 16), 0);
      }
    }
  }

  // Writes the warp's 16 columns of eight tokens into those tokens' swizzled rows.
  template <int ORDER> DEVICE void transpose_eight(const float* values, uint4 (*rows)[8]) const {
    const u32 pairs[2] = {round_to_bf16(values[0], values[1]), round_to_bf16(values[2], values[3])};
    if constexpr (ORDER == ORDER_PLAIN && __CUDA_ARCH__ == 900) {
      stmatrix_x2_transposed(shared_address(&rows[lane % 8][warp % 4 * 2 + lane / 8 % 2 ^ lane % 8]), pairs[0], pairs[1]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = lane % 4 * 2 + i % 2, decoded = decoded_place(warp % 4 * WARP_ROWS + lane / 4 + i / 2 * 8, ORDER);
        const int place = ORDER == ORDER_LANES ? decoded / 8 * 4 + decoded % 4 : decoded;
        reinterpret_cast<u16*>(&rows[token][place / 8 ^ token])[place % 8] = u16(pairs[i / 2] >> 16 * (i % 2));
      }
    }
  }

  // The warpgroup turns its 64 columns into rows of 128 bytes in shared memory, and stores those. In ORDER_LANES,
  // the two warpgroups' columns take turns by fours.
  template <int ORDER> DEVICE void store_half(const float (&values)[ACCUM], int first_column, int end_column) {
    auto& buffer = shared.store_buffers[warp / 4];
    const int thread = warp % 4 * WAVE + lane;
    const int column = first_column + warp / 4 * WGMMA_M + thread % 8 * 8;
    u8* const first_row = locate(p.out, tile.group, tile.first_row + thread / 8);
#pragma unroll
    for (int first = 0; first < TOKENS; first += C::BUFFER_ROWS) {
      const int end = smaller(first + C::BUFFER_ROWS, TOKENS);
      warpgroup_sync(warp);
#pragma unroll
      for (int token = first; token < end; token += 8) transpose_eight<ORDER>(values + token / 2, buffer + token - first);
      warpgroup_sync(warp);
#pragma unroll
      for (int row = first; row < end; row += 16) {
        const int token = row + thread / 8;
        if (token >= tile.rows || column >= end_column) continue;
        const uint4 eight = buffer[token - first][thread % 8 ^ token % 8];
        u8* to = first_row + row * p.out.row_stride;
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

}  // namespace nv
