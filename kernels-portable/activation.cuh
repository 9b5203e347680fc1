// The formula of every gated activation, for any kernel that applies one.
#pragma once

#include "common.cuh"

#include "params/rows.h"
#include "params/swiglu.h"

// a / b for b >= 1: one Newton step, with none of the branches of `/`.
DEVICE float quotient(float a, float b) {
  const float inverse = reciprocal_estimate(b), estimate = a * inverse;
  const float refined = multiply_add(multiply_add(-b, estimate, a), inverse, estimate);
  // The step makes NaN of an infinite operand.
  return refined == refined ? refined : estimate;
}

DEVICE float silu(float gate, float alpha) { return quotient(gate, 1 + exponential(-alpha * gate)); }

// `smaller` and `clamp` let a NaN in their first operand through.
DEVICE float activate(float gate, float up, float limit, float alpha, float up_offset) {
  return silu(smaller(gate, limit), alpha) * (clamp(up, -limit, limit) + up_offset);
}

// limit * tanh(x / limit). Near 0 the exponential would cancel, so tanh is Lambert's continued fraction there.
DEVICE float soft_limit(float x, float limit) {
  const float ratio = x / limit, square = ratio * ratio;
  if (square < 0.5f) return x * quotient(945 + square * (105 + square), 945 + square * (420 + 15 * square));
  const float size = limit * (1 - quotient(2, 1 + exponential(2 * (ratio < 0 ? -ratio : ratio))));
  return ratio < 0 ? -size : size;
}

// The activations that no coefficients describe.
DEVICE float activate_other(const Formula& f, float gate, float up) {
  switch (f.kind) {
    case FORMULA_GEGLU: return silu(gate, f.first + f.second * gate * gate) * up;
    case FORMULA_SITU: return quotient(soft_limit(gate, f.first), 1 + exponential(-gate)) * soft_limit(up, f.second);
    default: return smaller(silu(gate, 1), f.first) * clamp(up, -f.first, f.first);
  }
}
