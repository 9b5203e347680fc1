// The decode layer's first kernel. Its first blocks compute the router's logits, and the others quantize the tokens.
#include "common/gemv.cuh"
#include "sm90/layer/decode.cuh"

using namespace nv;

namespace {

constexpr int THREADS = DECODE_INPUT_THREADS, WARPS = THREADS / WAVE;

// A block takes 8 experts, 8 tokens and one part of the hidden axis.
DEVICE void logits(const DecodeInputParams& p) {
  constexpr int SIDE = 8, DEPTH = 32, IN_FLIGHT = 4;
  SHARED float partials[WARPS][SIDE * SIDE];
  const u32 across = ceil_div(p.experts, SIDE), part = block_index() % LOGIT_PARTS, tile = block_index() / LOGIT_PARTS;
  const int first_expert = tile % across * SIDE, first_token = tile / across * SIDE;
  const int part_k = ceil_div(p.hidden, LOGIT_PARTS * DEPTH) * DEPTH, end = smaller<int>((part + 1) * part_k, p.hidden);
  const int first_k = part * part_k + wave_index() * DEPTH + lane_quarter() * PACK;
  const u8* weights = row_of(p.router_weight, smaller(first_expert + lane_row(), p.experts - 1));
  const u8* token = row_of(p.hidden_states, first_token + lane_row());
  const bool has_token = first_token + lane_row() < p.tokens;
  for (int k = first_k; k < end && lane_quarter() == 0; k += WARPS * DEPTH) prefetch_l2(weights + 2 * k);
  pdl_launch_and_wait();

  const int expert = first_expert + thread_index() / SIDE;
  const bool is_biased = part == 0 && thread_index() < SIDE * SIDE && expert < p.experts && p.logit_bias.address;
  float accum[4] = {}, logit = is_biased ? bias_at(p.logit_bias, 0, expert) : 0;
#pragma unroll 1
  for (int k = first_k; k - lane_quarter() * PACK < end; k += IN_FLIGHT * WARPS * DEPTH) {
    Pack<2> a[IN_FLIGHT], b[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      a[i] = load_pack<2, true>(weights, k + i * WARPS * DEPTH, end);
      b[i] = load_pack<2, true>(token, k + i * WARPS * DEPTH, has_token ? end : 0);
    }
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i) {
      const u32 *of_a = a[i / 2].words + i % 2 * 2, *of_b = b[i / 2].words + i % 2 * 2;
      mma_bf16(accum, {of_a[0], 0, of_a[1], 0}, of_b[0], of_b[1]);
    }
  }
  reinterpret_cast<float2*>(partials[wave_index()])[lane_index()] = {accum[0], accum[1]};
  sync_block();
  const int own_token = first_token + thread_index() % SIDE;
  if (thread_index() >= SIDE * SIDE || expert >= p.experts || own_token >= p.tokens) return;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) logit += partials[warp][thread_index()];
  p.logits[(own_token * p.experts + expert) * LOGIT_PARTS + part] = logit;
}

// A warp takes 256 values of one token, and fills out the last tile with zeros. It also has their part of the shared
// expert's gate.
DEVICE void quantize(const DecodeInputParams& p) {
  const u32 warp = (block_index() - p.logit_blocks) * WARPS + wave_index(), across = ceil_div(p.hidden, WAVE * PACK);
  const u32 token = warp / across, column = (warp % across * WAVE + lane_index()) * PACK, tile = column / DECODE_K;
  pdl_launch_and_wait();
  if (token >= p.tokens) return;
  const Floats values = load_any(p.hidden_states, token, column, p.hidden);
  const bool exists = tile < k_tiles(p.hidden);
  if (p.shared_gate.address) {
    const Floats gate = load_any(p.shared_gate, 0, column, p.hidden);
    float part = 0;
#pragma unroll
    for (int i = 0; i < PACK; ++i) part = fmaf(gate.of[i], values.of[i], part);
    part = wave_reduce(part, [](float a, float b) { return a + b; });
    if (lane_index() == 0) p.gate_parts[warp] = part;
  }
  float scale = 1;
  if (p.is_mx) {
    // It is quantized to MXFP8, as on every backend, and expanded again.
    const Floats rounded = decode(encode(values, false, p.scale_rule), false);
#pragma unroll
    for (int i = 0; i < PACK && exists; ++i) store_mx_input(p.quantized, p.for_fp4, tile, token, column % DECODE_K + i, rounded.of[i]);
  } else {
    const BlockScale of_tile(largest_bits<DECODE_K / PACK>(values.of), p.scale_rule);
    if (exists) *reinterpret_cast<uint2*>(code_at(p.quantized, p.width, tile, token, column % DECODE_K)) = of_tile.encode(values.of);
    scale = of_tile.scale;
  }
  if (exists && column % DECODE_K == 0) p.quantized.scales[tile * p.width + token] = scale;
}

}  // namespace

RESIDENT_KERNEL(THREADS, 4) sm90_decode_input(const __grid_constant__ DecodeInputParams p) {
  block_index() < p.logit_blocks ? logits(p) : quantize(p);
}
