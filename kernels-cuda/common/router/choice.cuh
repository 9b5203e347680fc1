// The router's top-k: one warp chooses the experts of one token, and lane j ends up with choice j.
//
// Each lane sorts the keys of SHARE adjacent experts in registers. A round of the top-k is then one
// `redux.sync` over the lanes' best keys and one vote. Experts ascend with the lanes, so the first lane
// that has the largest key has the lowest id. The ids are looked up after the last round, all at once.
#pragma once

#include "scoring.cuh"

namespace nv {

// Lanes from `top_k` on hold nothing of use. A given id that is out of range becomes -1.
struct Choice {
  int id;
  float weight;
};

// Results below 2^-126 become 0.
DEVICE float exponential_estimate(float x) {
  constexpr float LOG2_E = 1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * LOG2_E));
  return x;
}

// Batcher's odd-even merge sort.
template <int N> DEVICE void sort_descending(u32 (&keys)[N]) {
  static_assert(N <= 32);
#pragma unroll
  for (int merge = 0; merge < 5; ++merge) {
#pragma unroll
    for (int step = merge; step >= 0; --step) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int run = 1 << merge, distance = 1 << step, other = i + distance;
        const bool is_first = bool(i & distance) == (step < merge);
        if (run >= N || !is_first || other >= N || i / (2 * run) != other / (2 * run)) continue;
        const u32 low = min(keys[i], keys[other]);
        keys[i] = max(keys[i], keys[other]);
        keys[other] = low;
      }
    }
  }
}

// Each group of experts has this many adjacent lanes, which is a power of two.
DEVICE int lanes_per_group(const ChoiceParams& p) { return WAVE >> (32 - __clz(p.groups - 1)); }

// The least SHARE that `Chooser` needs. With a power of two of groups it is a 32nd of the experts.
DEVICE int experts_per_lane(const ChoiceParams& p) { return ceil_div(p.experts / p.groups, lanes_per_group(p)); }

// A warp makes one of these, which loads the correction bias, and can then use it for many tokens.
// It does not read `p.logits`.
template <int SHARE> class Chooser {
  const ChoiceParams& p;
  int group_size, group_lanes;
  // This lane's experts. `count` may be negative, or more than SHARE.
  int first, count;
  float corrections[SHARE] = {};

  // The type is tested outside the loops, so that all of a lane's loads are in flight at once.
  DEVICE void load_corrections() {
    const Matrices& bias = p.correction;
    if (!bias.address) return;
    if (bias.kind == KIND_F32) {
      const float* own = reinterpret_cast<const float*>(bias.address) + first;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) corrections[i] = i < count ? own[i] : 0;
    } else {
      const u16* own = reinterpret_cast<const u16*>(bias.address) + first;
      u16 bits[SHARE];
#pragma unroll
      for (int i = 0; i < SHARE; ++i) bits[i] = i < count ? own[i] : 0;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) corrections[i] = bias.kind == KIND_F16 ? widen_f16(bits[i]) : float_of(u32(bits[i]) << 16);
    }
  }

  // Experts that the lane does not have get minus infinity.
  DEVICE void load_logits(const float* logits, float (&own)[SHARE]) const {
    const float none = -float_of(INFINITY_BITS);
    if constexpr (SHARE % 4 == 0) {
      if (group_size % 4 == 0) {
#pragma unroll
        for (int i = 0; i < SHARE; i += 4) {
          const float4 four = i < count ? *reinterpret_cast<const float4*>(logits + first + i) : float4{none, none, none, none};
          own[i] = four.x, own[i + 1] = four.y, own[i + 2] = four.z, own[i + 3] = four.w;
        }
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < SHARE; ++i) own[i] = i < count ? logits[first + i] : none;
  }

  DEVICE static Normalizer normalizer_of(const float (&logits)[SHARE]) {
    float largest = -float_of(INFINITY_BITS), sum = 0;
#pragma unroll
    for (float logit : logits) largest = fmaxf(largest, logit);
    largest = rank_of(__reduce_max_sync(~0u, key_of(largest)));
#pragma unroll
    for (float logit : logits) sum += exponential(logit - largest);
    return {largest, wave_reduce(sum, [](float a, float b) { return a + b; })};
  }

  // Turns the logits into what the experts are ranked by. These scores are off by about 1e-6 of themselves, which
  // is less than the logits are. The weights come from `score_of`.
  DEVICE void rank(float (&values)[SHARE], Normalizer all) const {
    if (!p.correction.address && p.groups == 1) return;
    if (p.scoring == SCORING_SIGMOID) {
#pragma unroll
      for (float& value : values) value = reciprocal_estimate(1 + exponential_estimate(-value));
    } else if (p.scoring == SCORING_SOFTMAX) {
#pragma unroll
      for (float& value : values) value = exponential_estimate(value - all.largest) * reciprocal_estimate(all.sum);
    } else {
#pragma unroll
      for (float& value : values) value = sqrt_softplus(value);
    }
#pragma unroll
    for (int i = 0; i < SHARE; ++i) values[i] += corrections[i];
  }

  // `best` and `second` are this lane's two largest keys.
  DEVICE bool group_is_kept(u32 best, u32 second) const {
#pragma unroll 1
    for (int distance = 1; distance < group_lanes; distance *= 2) {
      const u32 their_best = __shfl_xor_sync(~0u, best, distance), their_second = __shfl_xor_sync(~0u, second, distance);
      second = max(max(second, their_second), min(best, their_best));
      best = max(best, their_best);
    }
    const u32 merit = best == EXCLUDED || group_size == 1 ? best : key_of(rank_of(best) + rank_of(second));
    // The lanes of a group share the work of comparing it with every group. Of two equals the first is better.
    const int own_lane = lane_index() & -group_lanes;
    const u32 own_lanes = ~0u >> (WAVE - group_lanes) << own_lane;
    int better_groups = 0;
#pragma unroll 1
    for (int from = 0; from < WAVE; from += group_lanes * group_lanes) {
      const int lane = from + (lane_index() - own_lane) * group_lanes;
      const u32 other = wave_read(merit, lane);
      better_groups += count_ones(wave_ballot(lane < WAVE && other > merit - (lane < own_lane)) & own_lanes);
    }
    return better_groups < p.kept_groups;
  }

  DEVICE int top_k(const float (&ranks)[SHARE]) const {
    const int lane = lane_index();
    u32 keys[SHARE], sorted[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; ++i) sorted[i] = keys[i] = i < count ? key_of(ranks[i]) : EXCLUDED;
    sort_descending(sorted);
    // A lane whose best key is EXCLUDED never wins, so its other keys can stay.
    if (p.groups > 1 && !group_is_kept(sorted[0], SHARE > 1 ? sorted[1 % SHARE] : EXCLUDED)) sorted[0] = EXCLUDED;

    const u32 own_bit = 1u << lane, through_own_bit = own_bit | (own_bit - 1);
    u32 key = EXCLUDED, holders = 1;
#pragma unroll 2
    for (int slot = 0; slot < p.top_k; ++slot) {
      const u32 best = __reduce_max_sync(~0u, sorted[0]), lanes = wave_ballot(sorted[0] == best);
      const bool wins = (lanes & through_own_bit) == own_bit;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) sorted[i] = !wins ? sorted[i] : i + 1 < SHARE ? sorted[(i + 1) % SHARE] : EXCLUDED;
      if (slot == lane) key = best, holders = lanes;
    }

    const int holder = __ffs(holders) - 1;
    u32 matches = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) matches |= u32(wave_read(keys[i], holder) == key) << i;
    // Equal keys of one lane are chosen in consecutive rounds, and each takes the next match.
    const u32 key_before = __shfl_up_sync(~0u, key, 1);
    const int holder_before = __shfl_up_sync(~0u, holder, 1);
    const u32 repeats = wave_ballot(lane > 0 && lane < p.top_k && key == key_before && holder == holder_before);
    if (repeats != 0)
      for (int taken = __clz(~(repeats << (WAVE - 1 - lane))); taken > 0; --taken) matches &= matches - 1;
    return wave_read(first, holder) + __ffs(matches) - 1;
  }

 public:
  DEVICE explicit Chooser(const ChoiceParams& p) : p(p), group_size(u32(p.experts) / u32(p.groups)), group_lanes(lanes_per_group(p)) {
    const int group = lane_index() >> (__ffs(group_lanes) - 1), member = (lane_index() & (group_lanes - 1)) * SHARE;
    first = group * group_size + member;
    count = group < p.groups ? group_size - member : 0;
    load_corrections();
  }

  // A token's experts before they have weights, for a caller that needs the ids as soon as it can have them.
  struct Pick {
    int id;
    float logit, own_logits[SHARE];
  };

  // The whole warp calls these three. `logits` are the token's, with the logit bias, and are aligned to 16 bytes.
  DEVICE Choice choose(int token, const float* logits) const { return weigh(pick(token, logits)); }

  DEVICE Pick pick(int token, const float* logits) const {
    const bool has_slot = lane_index() < p.top_k;
    Pick picked;
    load_logits(logits, picked.own_logits);
    if (p.given_ids.address) {
      const u64 given = has_slot ? integer_at(p.given_ids, token * p.top_k + lane_index()) : -1;
      picked.id = given < u64(p.experts) ? int(given) : -1;
    } else {
      float values[SHARE];
#pragma unroll
      for (int i = 0; i < SHARE; ++i) values[i] = picked.own_logits[i];
      const bool ranks_by_softmax = p.scoring == SCORING_SOFTMAX && (p.correction.address || p.groups > 1);
      rank(values, ranks_by_softmax ? normalizer_of(values) : Normalizer{});
      picked.id = top_k(values);
    }
    picked.logit = has_slot && picked.id >= 0 ? logits[picked.id] : 0;
    return picked;
  }

  DEVICE Choice weigh(const Pick& picked) const {
    const int id = picked.id;
    const Normalizer all = p.scoring == SCORING_SOFTMAX ? normalizer_of(picked.own_logits) : Normalizer{};
    const float score = lane_index() < p.top_k && id >= 0 ? score_of(p, picked.logit, all) : 0;
    if (!p.renormalize) return {id, score * p.scale};
    float sum = 0;
#pragma unroll 1
    for (int from = 0; from < p.top_k; from += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += wave_read(score, from + i);
    }
    return {id, score / (sum + p.epsilon) * p.scale};
  }

  // Writes the weights, and the ids unless they were given.
  DEVICE void store(int token, Choice choice) const {
    if (lane_index() >= p.top_k) return;
    const int slot = token * p.top_k + lane_index();
    p.weights[slot] = choice.weight;
    if (!p.given_ids.address) p.chosen_ids[slot] = choice.id;
  }
};

// Calls `use<SHARE>()` with the smallest SHARE that suits `p`. The host checks that `experts_per_lane` is at most MAX_SHARE.
template <int MAX_SHARE = 16, class Use> DEVICE void with_chooser_type(const ChoiceParams& p, Use use) {
  if constexpr (MAX_SHARE > 1) {
    constexpr int SMALLER = MAX_SHARE > 4 ? MAX_SHARE / 2 : 1;
    if (p.experts <= SMALLER * lanes_per_group(p) * p.groups) return with_chooser_type<SMALLER>(p, use);
  }
  use.template operator()<MAX_SHARE>();
}

// Calls `use` with a `Chooser` of that size.
template <int MAX_SHARE = 16, class Use> DEVICE void with_chooser(const ChoiceParams& p, Use use) {
  with_chooser_type<MAX_SHARE>(p, [&]<int SHARE>() { use(Chooser<SHARE>(p)); });
}

}  // namespace nv
