// The router's partial logits for at most 16 tokens, from aligned BF16 operands.
//
// `router_logits.cu` would have a block for only each 16 experts, and its waves take turns along `hidden`. Here each
// of those turns is a block of one warp, so all multiprocessors load the weight at once. `router_top_k.cu` then adds
// the parts in the waves' order, and the logits have the same bits.
#include "packs.cuh"
#include "common/router/params.cuh"

using namespace nv;

RESIDENT_KERNEL(WAVE, 1) sm80_router_parts(const RouterPartsParams p) {
  constexpr int DEPTH = 32, STRIDE = ROUTER_PARTS * DEPTH, IN_FLIGHT = 8;
  static_assert(ROUTER_PARTS == LOGITS_THREADS / WAVE && ROUTER_PARTS <= ROUTER_MAX_CHUNKS);
  const int part = block_index() % ROUTER_PARTS, first_expert = block_index() / ROUTER_PARTS * ROUTER_PART_EXPERTS;
  const int row = lane_index() / 4, quarter = lane_index() % 4;
  const u8* weights = row_of(p.weight, smaller(first_expert + row, p.experts - 1));
  // The weight is cold, and there are not registers enough to load all of it at once.
#pragma unroll 1
  for (int column = part * DEPTH + quarter * STRIDE; column < p.hidden; column += 4 * STRIDE) prefetch_l2(weights + 2 * i64(column));
  float sums[4] = {};
#pragma unroll 1
  for (int first = part * DEPTH; first < p.hidden; first += IN_FLIGHT * STRIDE) {
    Pack<2> tokens[IN_FLIGHT][2], experts[IN_FLIGHT];
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
      const int column = first + step * STRIDE + quarter * PACK;
      experts[step] = load_pack<2, true>(weights, column, p.hidden);
#pragma unroll
      for (int half = 0, token = row; half < 2; ++half, token += 8)
        tokens[step][half] = load_pack<2, true>(row_of(p.hidden_states, token), column, token < p.tokens ? p.hidden : 0);
    }
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i) {
      const u32 *top = tokens[i / 2][0].words + i % 2 * 2, *bottom = tokens[i / 2][1].words + i % 2 * 2;
      const u32* expert = experts[i / 2].words + i % 2 * 2;
      mma_bf16(sums, {top[0], bottom[0], top[1], bottom[1]}, expert[0], expert[1]);
    }
  }
#pragma unroll
  for (int half = 0, token = row; half < 2 && token < p.tokens; ++half, token += 8) {
    float* logits = p.partials.first + (part * p.tokens + token) * p.partials.row_floats + first_expert;
    reinterpret_cast<float2*>(logits)[quarter] = {sums[2 * half], sums[2 * half + 1]};
  }
}
