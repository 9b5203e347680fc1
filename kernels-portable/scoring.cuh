// The router's scoring rules, and the keys by which it ranks experts.
#pragma once

#include "packs.cuh"

#include "params/router.h"

// A key is an integer with the order of its rank. NaN is below every number.
constexpr u32 EXCLUDED = 0, NAN_KEY = 1;

DEVICE u32 key_of(float rank) {
  const u32 bits = rank == 0 ? 0 : bits_of(rank);
  return rank != rank ? NAN_KEY : bits & SIGN_BIT ? ~bits : bits | SIGN_BIT;
}

DEVICE float rank_of(u32 key) { return float_of(key & SIGN_BIT ? key & ~SIGN_BIT : ~key); }

// ln(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
DEVICE float log_one_plus(float x) {
  const float s = x / (2 + x);
  float series = 0;
#pragma unroll
  for (int odd = 15; odd > 0; odd -= 2) series = multiply_add(series, s * s, 2.0f / odd);
  return s * series;
}

DEVICE float sqrt_softplus(float x) { return square_root(larger(x, 0.0f) + log_one_plus(exponential(-larger(x, -x)))); }

// What a softmax needs to know of the other logits.
struct Normalizer {
  float largest, sum;
};

DEVICE float score_of(const ChoiceParams& p, float logit, Normalizer all) {
  if (p.scoring == SCORING_SOFTMAX) return exponential(logit - all.largest) / all.sum;
  if (p.scoring == SCORING_SIGMOID) return 1 / (1 + exponential(-logit));
  return sqrt_softplus(logit);
}
