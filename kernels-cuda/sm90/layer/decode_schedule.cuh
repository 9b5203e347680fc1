// Routes the tokens and lists the experts that have any. Every block of the gated kernel does this for itself, which is
// quicker than waiting for one that does.
#pragma once

#include "sm90/layer/decode.cuh"
#include "common/router/choice.cuh"

namespace nv {

template <int WIDTH, int WARPS> struct Schedule {
  static constexpr int DROPPED = -1;

  // A bit for each held expert.
  u32 reached[DECODE_HELD_EXPERTS / WAVE];
  // In ascending order, so that the order in which a token's experts are added does not depend on other tokens.
  u16 passes[WIDTH * WAVE];
  int pass_count;
  // By token and slot.
  short experts[WIDTH][WAVE];
  float weights[WIDTH][WAVE];
  Mbarrier weighed;

  DEVICE void init(const DecodeGatedParams& p) {
    if (thread_index() < DECODE_HELD_EXPERTS / WAVE) reached[thread_index()] = 0;
    if (thread_index() == WAVE) weighed.init(p.experts.tokens * WAVE);
  }

  // Unlike `sync_block`, this may be reached from different branches.
  static DEVICE void block_barrier() { asm volatile("barrier.sync 1, %0;" ::"n"(WARPS * WAVE) : "memory"); }

  // The last warps take a token each, since the first ones have the pipeline to run.
  static DEVICE int own_token() { return WARPS - 1 - uniform(wave_index()); }

  DEVICE void add_slot(const DecodeExperts& all, int token, i64 id) {
    const u64 expert = u64(id) - all.first_expert;
    const bool is_kept = lane_index() < all.top_k && expert < all.held;
    experts[token][lane_index()] = is_kept ? int(expert) : DROPPED;
    if (is_kept) atomicOr(&reached[expert / WAVE], 1u << expert % WAVE);
  }

  DEVICE void set_weight(int token, float weight) {
    weights[token][lane_index()] = weight;
    weighed.arrive();
  }

  // The whole block calls this, when every slot has been added.
  DEVICE void list_passes(const DecodeExperts& all) {
    static_assert(DECODE_HELD_EXPERTS == WAVE * WAVE);
    block_barrier();
    const int lane = lane_index(), ones = count_ones(reached[lane]);
#pragma unroll 1
    for (int word = uniform(wave_index()); word * WAVE < all.held; word += WARPS) {
      const u32 own = reached[word], before = __reduce_add_sync(~0u, lane < word ? ones : 0);
      if (own >> lane & 1) passes[before + count_ones(own & (1u << lane) - 1)] = word * WAVE + lane;
    }
    const int count = __reduce_add_sync(~0u, ones);
    if (thread_index() == WARPS * WAVE - 1) pass_count = count;
    block_barrier();
  }

  // The whole block calls this, and it waits for the previous kernel. `scratch` is later written by TMA. The weights may
  // follow after it returns.
  DEVICE void route(const DecodeGatedParams& p, float* scratch) {
    const DecodeExperts& all = p.experts;
    const int token = own_token(), slot = token * all.top_k + lane_index();
    const bool has_token = token < all.tokens, has_slot = has_token && lane_index() < all.top_k;
    if (!p.logits) {
      pdl_wait();
      const i64 id = has_slot ? integer_at(all.ids, slot) : DROPPED;
      const float weight = has_slot ? all.routing_weights[slot] : 0;
      if (has_token) add_slot(all, token, id), set_weight(token, weight);
      return list_passes(all);
    }

    const Matrices& correction = p.choice.correction;
    if (const int at = thread_index() * 32; correction.address && at < p.choice.experts * (correction.kind == KIND_F32 ? 4 : 2)) prefetch_l2(correction.address + at);
    with_chooser_type(p.choice, [&]<int SHARE>() {
      pdl_wait();
      if (!has_token) return list_passes(all);
      const float4* first = reinterpret_cast<const float4*>(p.logits) + token * p.choice.experts + lane_index();
      float* logits = scratch + token * DECODE_CHOSEN_EXPERTS;
      constexpr int AT_ONCE = smaller(SHARE, 8);
      float4 parts[AT_ONCE] = {};
      const auto load = [&](int from) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
          if ((from + i) * WAVE + lane_index() < p.choice.experts) parts[i] = first[(from + i) * WAVE];
      };
      const auto add = [&](int from) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) logits[(from + i) * WAVE + lane_index()] = (parts[i].x + parts[i].y) + (parts[i].z + parts[i].w);
      };
      if (SHARE > AT_ONCE) load(AT_ONCE), add(AT_ONCE);
      load(0);
      // This loads the correction bias, while the logits are on their way.
      const Chooser<SHARE> chooser(p.choice);
      add(0);
      __syncwarp();
      const auto picked = chooser.pick(token, logits);
      add_slot(all, token, picked.id);
      fence_proxy_async_shared();
      list_passes(all);
      const Choice choice = chooser.weigh(picked);
      set_weight(token, choice.weight);
      if (block_index() == 0) chooser.store(token, choice);
    });
  }

  // By a whole warp: whether the token goes to the expert, and with what weight. It may name an expert twice.
  DEVICE bool weight_of(int token, int expert, float& weight) const {
    weight = 0;
    const u32 slots = wave_ballot(experts[token][lane_index()] == expert);
    for (u32 left = slots; left != 0; left &= left - 1) weight += weights[token][__ffs(left) - 1];
    return slots != 0;
  }
};

}  // namespace nv
