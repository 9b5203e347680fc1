// The decode layer runs a whole MoE block for a few tokens, where only the reading of the weights counts.
//
//   1. `decode_input.cu` computes the router's logits and quantizes the tokens.
//   2. `decode_gated.cu` chooses the experts, in every block for itself, and runs gate, up and the activation.
//   3. `decode_down.cu` runs down, and adds up each token's experts in its accumulators.
//
// Weights are the tensor cores' rows, and all of the tokens are their columns. So an expert that has any token is
// multiplied by every token, and nothing is sorted or gathered. No cluster waits for another, so the kernels cannot hang
// beside other work.
#pragma once

#include "mx_block.cuh"
#include "common/block_scale.cuh"
#include "common/epilogue.cuh"
#include "common/decode_codes.cuh"

#include "params/router.h"
#include "params/nv/layer.h"
#include "params/nv/decode.h"

namespace nv {

// The k of a tile, which one scale covers.
constexpr u32 DECODE_K = 128;

DEVICE u32 k_tiles(u32 k) { return ceil_div(k, DECODE_K); }

// Where a byte of a token's inputs lies in their tile, in TMA's swizzle. Each input has `size` bytes.
DEVICE u32 input_offset(u32 token, u32 byte, u32 size) { return token * DECODE_K * size + (byte ^ token % 8 * 16); }

// Where an E4M3 input lies in tiles of `width` tokens.
DEVICE u8* code_at(const DecodeInputs& inputs, u32 width, u32 tile, u32 token, u32 k) {
  return inputs.codes + u64(tile) * width * DECODE_K + input_offset(token, k, 1);
}

// Stores an input for MX weights, as BF16 and in their decoded order.
DEVICE void store_mx_input(const DecodeInputs& inputs, bool fp4, u32 tile, u32 token, u32 k, float value) {
  u8* first = inputs.codes + u64(tile) * DECODE_MX_WIDTH * DECODE_K * sizeof(u16);
  *reinterpret_cast<u16*>(first + input_offset(token, mx_place(k, fp4) * sizeof(u16), sizeof(u16))) = u16(round_to_bf16(value, 0));
}

}  // namespace nv
