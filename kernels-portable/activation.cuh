// The formula of every gated activation, for any kernel that applies one.
#pragma once

#include "common.cuh"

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
