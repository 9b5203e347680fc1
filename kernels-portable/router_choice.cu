// From logits to experts and weights. A wave takes one token, and lane j ends up with its jth choice.
#include "scoring.cuh"

namespace {

constexpr int WAVES = CHOICE_THREADS / WAVE;

// Calls `visit(expert, logit, correction)` for each of this lane's experts.
template <class Visit> DEVICE void for_each_logit(const ChoiceParams& p, int token, Visit visit) {
#pragma unroll 1
  for (int first = lane_index() * PACK; first < p.experts; first += WAVE * PACK) {
    const Floats logits = widen<KIND_F32>(load_pack<4, false>(row_of(p.logits, token), first, p.experts));
    const Floats corrections = p.correction.address ? load_any(p.correction, 0, first, p.experts) : Floats{};
#pragma unroll
    for (int i = 0; i < PACK; ++i)
      if (first + i < p.experts) visit(first + i, logits.of[i], corrections.of[i]);
  }
}

DEVICE Normalizer normalizer_of(const ChoiceParams& p, int token) {
  float largest = -float_of(INFINITY_BITS), sum = 0;
  for_each_logit(p, token, [&](int, float logit, float) { largest = larger(largest, logit); });
  largest = wave_max(largest);
  for_each_logit(p, token, [&](int, float logit, float) { sum += exponential(logit - largest); });
  return {largest, wave_reduce(sum, [](float a, float b) { return a + b; })};
}

// Lane g judges group g.
DEVICE void exclude_groups(const ChoiceParams& p, u32* keys) {
  const int lane = lane_index(), size = p.experts / p.groups, own_size = lane < p.groups ? size : 0;
  // Each lane starts at another member, and so in another bank.
  const int start = lane % size;
  const auto member = [&](int i) -> u32& { return keys[lane * size + (start + i < size ? start + i : start + i - size)]; };
  u32 best = EXCLUDED, second = EXCLUDED;
#pragma unroll 8
  for (int i = 0; i < own_size; ++i) {
    second = larger(second, smaller(best, member(i)));
    best = larger(best, member(i));
  }
  const u32 merit = size == 1 ? best : key_of(rank_of(best) + rank_of(second));
  int better_groups = 0;
  for (int group = 0; group < p.groups; ++group) {
    const u32 other = wave_read(merit, group);
    better_groups += other > merit || (other == merit && group < lane);
  }
  if (better_groups >= p.kept_groups)
    for (int i = 0; i < own_size; ++i) member(i) = EXCLUDED;
}

// Every thread of the block takes part.
DEVICE int choose_experts(const ChoiceParams& p, int token, Normalizer all, u32* keys) {
  const bool by_score = p.correction.address || p.groups > 1;
  for_each_logit(p, token, [&](int expert, float logit, float correction) {
    keys[expert] = key_of(by_score ? score_of(p, logit, all) + correction : logit);
  });
  sync_block();
  if (p.groups > 1) {
    exclude_groups(p, keys);
    sync_block();
  }
  int own_choice = 0;
  for (int slot = 0; slot < p.top_k; ++slot) {
    u64 best = 0;
#pragma unroll 4
    for (int expert = lane_index(); expert < p.experts; expert += WAVE)
      best = larger(best, u64(keys[expert]) << 32 | ~u32(expert));
    const int chosen = ~u32(wave_max(best));
    if (chosen % WAVE == lane_index()) keys[chosen] = EXCLUDED;
    if (slot == lane_index()) own_choice = chosen;
  }
  return own_choice;
}

}  // namespace

KERNEL(CHOICE_THREADS) router_choice(const ChoiceParams p) {
  SHARED u32 keys[WAVES][MAX_ROUTED_EXPERTS];
  pdl_launch_and_wait();
  // Spare waves repeat the last token, for the sake of the barriers.
  const int own_token = block_index() * WAVES + wave_index(), token = smaller(own_token, p.tokens - 1);
  const int slot = token * p.top_k + smaller(lane_index(), p.top_k - 1);
  const Normalizer all = p.scoring == SCORING_SOFTMAX ? normalizer_of(p, token) : Normalizer{};
  const i64 id = p.given_ids.address ? integer_at(p.given_ids, slot) : choose_experts(p, token, all, keys[wave_index()]);

  float score = 0, sum = 0;
  if (u64(id) < u64(p.experts)) score = score_of(p, reinterpret_cast<const float*>(row_of(p.logits, token))[id], all);
  for (int choice = 0; choice < p.top_k; ++choice) sum += wave_read(score, choice);
  if (own_token >= p.tokens || lane_index() >= p.top_k) return;
  p.weights[slot] = (p.renormalize ? score / (sum + p.epsilon) : score) * p.scale;
  if (!p.given_ids.address) p.chosen_ids[slot] = int(id);
}
