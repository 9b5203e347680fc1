// From partial logits to experts and weights, with a warp for each token. A block takes consecutive tokens,
// and can count its choices of each expert for `place_slots.cu`.
#include "common/router/params.cuh"

#include "common/router/choice.cuh"

namespace nv {
namespace {

// Adds a token's partial logits in order, and then the bias. The whole warp calls it.
template <int SHARE> DEVICE void gather_logits(const RouterChoiceParams& p, int token, const float* bias, float* logits) {
  const int row_words = p.partials.row_floats / 4;
  // There are several partial logits only while they are small.
  const u32 stride = u32(p.choice.tokens) * row_words;
  const float4* row = reinterpret_cast<const float4*>(p.partials.first) + i64(token) * row_words;
  const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
  const auto finish = [&](int word, float4 sum) {
    reinterpret_cast<float4*>(logits)[word] = p.bias.address ? add(sum, reinterpret_cast<const float4*>(bias)[word]) : sum;
  };
  if (p.partials.count == 1) {
    float4 sums[ceil_div(SHARE, 4)];
#pragma unroll
    for (int i = 0, word = lane_index(); i < ceil_div(SHARE, 4); ++i, word += WAVE) sums[i] = row[smaller(word, row_words - 1)];
#pragma unroll
    for (int i = 0, word = lane_index(); i < ceil_div(SHARE, 4); ++i, word += WAVE)
      if (word < row_words) finish(word, sums[i]);
    return;
  }
#pragma unroll 1
  for (int word = lane_index(); word < row_words; word += WAVE) {
    // Adding minus zero changes no bit.
    float4 parts[ROUTER_MAX_CHUNKS];
#pragma unroll
    for (int i = 0; i < ROUTER_MAX_CHUNKS; ++i) parts[i] = i < p.partials.count ? row[i * stride + word] : float4{-0.0f, -0.0f, -0.0f, -0.0f};
#pragma unroll
    for (int i = 1; i < ROUTER_MAX_CHUNKS; ++i) parts[0] = add(parts[0], parts[i]);
    finish(word, parts[0]);
  }
}

// The biases are cold, and they can be brought to L2 while the logits are still being made.
DEVICE void prefetch_bias(const Matrices& bias, int experts) {
  const int offset = thread_index() * 64;
  if (bias.address && offset < experts * (bias.kind == KIND_F32 ? 4 : 2)) prefetch_l2(bias.address + offset);
}

// The dynamic shared memory has a row of logits for each warp.
template <int SHARE> DEVICE void choose_for_block(const RouterChoiceParams& p, const Chooser<SHARE>& chooser, float* bias, u32* counts) {
  extern __shared__ __align__(16) float all_logits[];
  const int threads = blockDim.x, row_floats = p.partials.row_floats;
#pragma unroll 1
  for (int first = thread_index() * PACK; p.bias.address && first < row_floats; first += threads * PACK)
    *reinterpret_cast<Floats*>(bias + first) = load_any(p.bias, 0, first, p.choice.experts);
  if (p.bias.address) sync_block();

  float* logits = all_logits + wave_index() * row_floats;
  const int first_token = block_index() * p.counts.block_tokens, tokens = smaller(p.counts.block_tokens, p.choice.tokens - first_token);
#pragma unroll 1
  for (int index = uniform(wave_index()); index < tokens; index += threads / WAVE) {
    gather_logits<SHARE>(p, first_token + index, bias, logits);
    __syncwarp();
    const Choice choice = chooser.choose(first_token + index, logits);
    __syncwarp();
    chooser.store(first_token + index, choice);
    if (p.counts.first && lane_index() < p.choice.top_k) atomicAdd(&counts[u32(choice.id) / 4], 1u << u32(choice.id) % 4 * 8);
  }
}

}  // namespace
}  // namespace nv

RESIDENT_KERNEL(ROUTER_CHOICE_WARPS[__CUDA_ARCH__ != 900] * WAVE, 1) nv_router_top_k(const __grid_constant__ RouterChoiceParams p) {
  SHARED __align__(16) float bias[ROUTER_MAX_EXPERTS];
  // Four counts of a byte each.
  SHARED u32 counts[ROUTER_MAX_EXPERTS / 4];
  const int words = p.counts.row_bytes / 4;
#pragma unroll 1
  for (int word = thread_index(); word < words; word += blockDim.x) counts[word] = 0;
  nv::prefetch_bias(p.bias, p.choice.experts);
  nv::prefetch_bias(p.choice.correction, p.choice.experts);
  sync_block();
  pdl_launch_and_wait();
  nv::with_chooser<ROUTER_MAX_EXPERTS / WAVE>(p.choice, [&](const auto& chooser) { nv::choose_for_block(p, chooser, bias, counts); });
  if (!p.counts.first) return;
  sync_block();
  u32* own_counts = reinterpret_cast<u32*>(p.counts.first) + block_index() * words;
#pragma unroll 1
  for (int word = thread_index(); word < words; word += blockDim.x) own_counts[word] = counts[word];
}
