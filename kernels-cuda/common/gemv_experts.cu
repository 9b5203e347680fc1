// The experts for a few tokens, as two GEMV kernels. A slot is one token's choice of one expert. Each slot reads
// its own expert's weights, so nothing is sorted. Slots that share an expert run side by side, and meet in L2.
// A shared expert of the same format can join both kernels, with a slot for each token.
#include "common/gemv_dot.cuh"

#include "params/nv/layer.h"

using namespace nv;

namespace {

constexpr int DROPPED = -1;
// With PDL, a block of the down kernel loads as many weights as its registers hold while it waits. Without, more blocks
// with fewer registers are faster.
constexpr bool LOADS_EARLY = __CUDA_ARCH__ == 900;
template <Format F> constexpr int DOWN_RESIDENT = LOADS_EARLY || F == Format::BF16 ? GEMV_RESIDENT : BITS<F> == 8 ? 3 : 4;

// Returns the index among the experts that this device holds. The shared expert has no ids.
DEVICE int expert_of(const GemvHalf& p, int slot) {
  if (!p.ids.address) return 0;
  const u64 expert = u64(integer_at(p.ids, slot)) - p.first_expert;
  return expert < p.experts ? int(expert) : DROPPED;
}

DEVICE float weight_of(const GemvHalf& p, int slot) { return p.routing_weights ? p.routing_weights[slot] : 1; }

// A weighted input is rounded to the type of the hidden states.
DEVICE Floats input_of(const GemvHalf& p, int slot, int token, int column) {
  Floats values = load_any(p.input, token, column, p.k);
  if (!p.weights_input) return values;
#pragma unroll
  for (int i = 0; i < PACK; ++i) values.of[i] = column < p.k ? values.of[i] * weight_of(p, slot) : 0;
  if (p.input.kind == KIND_BF16) return widen<KIND_BF16>(round_to<KIND_BF16>(values));
  return p.input.kind == KIND_F16 ? widen<KIND_F16>(round_to<KIND_F16>(values)) : values;
}

DEVICE void share(const float (&sums)[2], float* rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = wave_reduce<4>(sums[half], [](float a, float b) { return a + b; });
    if (lane_quarter() == 0) rows[lane_row() + 8 * half] = sum;
  }
}

// A block makes 16 activations of one slot. Only ANY has every formula, and can weight its input.
template <Format F, bool ANY> DEVICE void activate_slot(const GemvHalf& p, u32 block) {
  SHARED DotInput inputs[GEMV_WARPS];
  SHARED WarpSums<2 * GEMV_COLUMNS> all;
  const u32 slots = p.tokens * p.top_k, slot = block % slots, token = slot / p.top_k;
  const int first_row = block / slots * GEMV_COLUMNS, warp = wave_index();
  const DotRows<F> rows[2] = {{p.weights[0], p.group_scales[0], u32(first_row)}, {p.weights[1], p.group_scales[1], u32(first_row)}};
  inputs[warp].init();
  // The down kernel reads the ids, the routing weights and its weights before its own wait. Earlier kernels wrote
  // those, and it cannot start until every block has allowed it, so one block's release covers them.
  if (block_index() == 0) {
    pdl_release_dependents();
  } else {
    pdl_wait();
    pdl_launch_dependents();
  }
  const int expert = expert_of(p, slot);
  if (expert == DROPPED) return;

  float sums[2][2] = {};
  for (int k = warp * DOT_K; k < p.k; k += GEMV_WARPS * DOT_K) {
    // INT4's zero points leave registers for only one side's weights at a time.
    constexpr int AT_ONCE = F == Format::INT4 ? 1 : 2;
    DotWeights<F> weights[2];
#pragma unroll
    for (int side = 0; side < AT_ONCE; ++side) weights[side].load(rows[side], expert, k, p.k - k);
    const int column = k + lane_index() * PACK;
    const Floats input = ANY ? input_of(p, slot, token, column) : load_any(p.input, token, column, p.k);
    const float scale = inputs[warp].fill<F, true>(input, p.scale_rule);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (side >= AT_ONCE) weights[side].load(rows[side], expert, k, p.k - k);
      weights[side].add_product(sums[side], inputs[warp], scale);
    }
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) share(sums[side], all.of[warp] + side * GEMV_COLUMNS);
  sync_block();
  if (thread_index() >= GEMV_COLUMNS) return;
  const int row = first_row + thread_index();
  const auto total = [&](int side) {
    return all.total(side * GEMV_COLUMNS + thread_index()) + (p.biases[0].address ? bias_at(p.biases[side], expert, row) : 0);
  };
  reinterpret_cast<float*>(row_of(p.out, slot))[row] =
      ANY ? activate_any(p.activation, p.formula, total(0), total(1)) : activate_quickly(p.activation, total(0), total(1));
}

template <Format F, bool ANY> DEVICE void gate_and_up(const GemvExpertsParams& p) {
  if (block_index() < p.own_blocks) activate_slot<F, ANY>(p.own, block_index());
  else activate_slot<F, ANY>(p.joined, block_index() - p.own_blocks);
}

// Adds a warp's share of one token's slots to `sums`. The warps take turns with each DOT_K of each slot, and this one is
// the `turn`th.
template <Format F, int AT_ONCE> DEVICE void add_slots(const GemvHalf& p, u32 token, int first_row, u32 turn, DotInput& input, float (&sums)[2]) {
  const u32 first_slot = token * p.top_k, segments = ceil_div(p.k, DOT_K);
  const DotRows<F> rows(p.weights[0], p.group_scales[0], first_row);
  for (u32 first = turn; first < p.top_k * segments; first += AT_ONCE * GEMV_WARPS) {
    DotWeights<F> weights[AT_ONCE];
    Pack<4> activations[AT_ONCE];
    float routing_weights[AT_ONCE];
    int ends[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 index = first + i * GEMV_WARPS, slot = first_slot + index / segments, k = index % segments * DOT_K;
      const int expert = index < p.top_k * segments ? expert_of(p, slot) : DROPPED;
      ends[i] = expert == DROPPED ? 0 : p.k;
      weights[i].load(rows, expert, k, ends[i] - int(k));
      routing_weights[i] = expert == DROPPED ? 0 : weight_of(p, slot);
    }
    pdl_wait();
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 index = first + i * GEMV_WARPS;
      activations[i] = load_pack<4, true>(row_of(p.input, first_slot + index / segments), index % segments * DOT_K + lane_index() * PACK, ends[i]);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * GEMV_WARPS >= p.top_k * segments) break;
      // As in the tiled kernels, only block FP8 quantizes its activations.
      const float scale = input.fill<F, F == Format::FP8>(widen<KIND_F32>(activations[i]), p.scale_rule);
      weights[i].add_product(sums, input, scale * routing_weights[i]);
    }
  }
}

// A block makes 16 outputs of one token, from all of its slots.
template <Format F> DEVICE void down(const GemvExpertsParams& params) {
  constexpr int AT_ONCE = !LOADS_EARLY || F == Format::BF16 ? 1 : F == Format::MXFP4 ? 4 : 2;
  SHARED DotInput inputs[GEMV_WARPS];
  SHARED WarpSums<GEMV_COLUMNS> all;
  const GemvHalf& p = params.own;
  const u32 token = block_index() % u32(p.tokens), first_slot = token * p.top_k;
  const int first_row = block_index() / u32(p.tokens) * GEMV_COLUMNS, warp = wave_index();
  inputs[warp].init();
  // The gated kernel has waited for the ids and the weights, so only the activations need a wait here.
  pdl_launch_dependents();

  float sums[2] = {};
  add_slots<F, AT_ONCE>(p, token, first_row, warp, inputs[warp], sums);
  // The last warps have had the least to do.
  if (params.joined.tokens > 0) add_slots<F, 1>(params.joined, token, first_row, GEMV_WARPS - 1 - unhoisted_wave_index(), inputs[warp], sums);
  pdl_wait();
  share(sums, all.of[warp]);
  sync_block();
  if (thread_index() >= GEMV_COLUMNS) return;
  const int row = first_row + thread_index();
  float sum = all.total(thread_index());
  for (int slot = first_slot; p.biases[0].address && slot < first_slot + p.top_k; ++slot) {
    if (const int expert = expert_of(p, slot); expert != DROPPED) sum = fmaf(weight_of(p, slot), bias_at(p.biases[0], expert, row), sum);
  }
  if (params.addend.address) sum = fmaf(params.addend_weights ? params.addend_weights[token] : 1, bias_at(params.addend, token, row), sum);
  u8* out = row_of(p.out, token);
  if (p.out.kind == KIND_F32) reinterpret_cast<float*>(out)[row] = sum;
  else reinterpret_cast<u16*>(out)[row] = p.out.kind == KIND_F16 ? round_to_f16(sum, 0) : round_to_bf16(sum, 0);
}

}  // namespace

#define GEMV_KERNEL(name, blocks, ...) RESIDENT_KERNEL(GEMV_THREADS, blocks) nv_direct_##name(const GemvExpertsParams p) { __VA_ARGS__(p); }
// A block that needs more registers has its multiprocessor to itself.
#define GEMV_KERNELS(name, FORMAT)                                                                  \
  GEMV_KERNEL(name##_gated, FORMAT == Format::BF16 ? 1 : GEMV_RESIDENT, gate_and_up<FORMAT, false>) \
  GEMV_KERNEL(name##_gated_any, 1, gate_and_up<FORMAT, true>)                                       \
  GEMV_KERNEL(name##_down, DOWN_RESIDENT<FORMAT>, down<FORMAT>)

GEMV_KERNELS(fp8, Format::FP8)
GEMV_KERNELS(mxfp8, Format::MXFP8)
GEMV_KERNELS(mxfp4, Format::MXFP4)
GEMV_KERNELS(bf16, Format::BF16)
GEMV_KERNELS(fp8_row, Format::FP8_ROW)
GEMV_KERNELS(nvfp4, Format::NVFP4)
GEMV_KERNELS(int4, Format::INT4)
