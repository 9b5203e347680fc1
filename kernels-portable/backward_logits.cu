// The derivatives of the router's scoring rules. A wave takes a token, and each lane some of its experts.
#include "backward.cuh"

#include "params/router.h"

namespace {

using Params = LogitsGradientParams;

// Of a score by its own logit, but for the part that a softmax has for every logit.
DEVICE float slope_of(const Params& p, float score) {
  if (p.scoring == SCORING_SOFTMAX) return score;
  if (p.scoring == SCORING_SIGMOID) return score * (1 - score);
  // The sigmoid of the logit is 1 - exp(-score^2), which would cancel near 0.
  const float x = score * score;
  if (x < 0.1f) return score / 2 * (1 + x * (-1.0f / 2 + x * (1.0f / 6 + x * (-1.0f / 24 + x * (1.0f / 120)))));
  return (1 - exponential(-x)) / (2 * score);
}

}  // namespace

RESIDENT_KERNEL(ROW_THREADS, 4) backward_logits(const Params p) {
  pdl_launch_and_wait();
  for_each_wave_item(p.tokens, [&](i64 token) {
    const int first = int(token) * p.top_k, end = first + p.top_k;
    float weighted = 0, total = 0;
    for (int slot = first; slot < end; ++slot) {
      if (u64(integer_at(p.ids, slot)) >= u64(p.experts)) continue;
      weighted += p.scores[slot] * (p.weights_gradient[slot] * p.scale);
      total += p.scores[slot];
    }
    total += p.epsilon;
    for (int expert = lane_index(); expert < p.experts; expert += WAVE) {
      float sum = 0;
      for (int slot = first; slot < end; ++slot) {
        if (integer_at(p.ids, slot) != expert) continue;
        const float slope = slope_of(p, p.scores[slot]), gradient = p.weights_gradient[slot] * p.scale;
        sum += p.renormalize ? slope / total * (gradient - weighted / total) : slope * gradient;
      }
      if (p.all_scores) sum -= weighted * p.all_scores[(i64(expert / p.length) * p.tokens + token) * p.length + expert % p.length];
      p.out[token * p.experts + expert] = sum;
    }
  });
}

RESIDENT_KERNEL(ROW_THREADS, 4) backward_ids(const EveryIdParams p) {
  pdl_launch_and_wait();
  for_each_wave_item(i64(p.runs) * p.tokens, [&](i64 row) {
    for (int at = lane_index(); at < p.length; at += WAVE) p.out[row * p.length + at] = int(row / p.tokens) * p.length + at;
  });
}
