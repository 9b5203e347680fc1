// The decode layer runs a whole block-FP8 MoE block for up to 16 tokens, where only the reading of the weights counts.
//
//   1. `decode_input.cu` computes the router's logits and quantizes the tokens.
//   2. `decode_gated.cu` chooses the experts, in every block for itself, and runs gate, up and the activation.
//   3. `decode_down.cu` runs down, and adds up each token's experts in its accumulators.
//
// Weights are WGMMA's 64 rows, and all of the tokens are its columns. So an expert that has any token is multiplied by
// every token, and nothing is sorted or gathered. No cluster waits for another, so the kernels cannot hang beside
// other work.
#pragma once

#include "sm90/gemm/block_scale.cuh"
#include "sm90/gemm/epilogue.cuh"

#include "params/router.h"
#include "sm90/params/decode.h"

namespace sm90 {

// The k of a tile, which one scale covers.
constexpr u32 DECODE_K = 128;

DEVICE u32 k_tiles(u32 k) { return ceil_div(k, DECODE_K); }

// Where a token's code lies in tiles of `width` tokens.
DEVICE u8* code_at(const DecodeInputs& inputs, u32 width, u32 tile, u32 token, u32 k) {
  return inputs.codes + (u64(tile) * width + token) * DECODE_K + (k ^ token % 8 * 16);
}

}  // namespace sm90
