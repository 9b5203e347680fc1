// The derivatives of the gated activations: the twin of the CPU's `backward/activation.rs`. A wave takes a slot.
#include "activation.cuh"
#include "backward.cuh"

namespace {

using Params = ActivationGradientParams;

// A function's value and its derivative.
struct Dual {
  float value, slope;
};

// The slope at a limit is kept, and a NaN passes through.
DEVICE Dual cut(Dual x, float low, float high) { return {clamp(x.value, low, high), x.value < low || x.value > high ? 0 : x.slope}; }

// limit * tanh(x / limit). Near 0 the exponential would cancel.
DEVICE Dual soft(float x, float limit) {
  const float y = x / limit, square = y * y, small = exponential(-2 * larger(y, -y));
  const float series = y * (1 + square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315))));
  const float magnitude = quotient(1 - small, 1 + small), tanh = square < 0.03f ? series : y < 0 ? -magnitude : magnitude;
  return {limit * tanh, 1 - tanh * tanh};
}

DEVICE Dual times_sigmoid(Dual x, Dual logit) {
  const float small = exponential(-larger(logit.value, -logit.value)), large = reciprocal_estimate(1 + small);
  const float sigmoid = logit.value < 0 ? small * large : large;
  // Where the sigmoid is flat, the logit's slope may have overflowed.
  const float steepness = small == 0 ? 0 : small * large * large * logit.slope;
  return {x.value * sigmoid, x.slope * sigmoid + x.value * steepness};
}

// Every activation is a function of the gate times a function of the up value.
DEVICE void factors(const Params& p, Dual& gate, Dual& up) {
  const float g = gate.value, first = p.numbers[0], second = p.numbers[1], infinity = float_of(INFINITY_BITS);
  if (p.formula == DERIVE_COEFFICIENTS) {
    gate = cut(gate, -infinity, first);
    gate = times_sigmoid(gate, {second * gate.value, second * gate.slope});
    up = cut(up, -first, first);
    up.value += p.numbers[2];
  } else if (p.formula == DERIVE_REGLU) {
    gate = {larger(g, 0.0f), g > 0 ? 1.0f : 0.0f};
  } else if (p.formula == DERIVE_GEGLU) {
    gate = times_sigmoid(gate, {g * (first + second * g * g), first + 3 * second * g * g});
  } else if (p.formula == DERIVE_SITU) {
    gate = times_sigmoid(soft(g, first), gate);
    up = soft(up.value, second);
  } else {
    gate = cut(times_sigmoid(gate, gate), -infinity, first);
    up = cut(up, -first, first);
  }
}

// Returns this lane's part of the routing weight's gradient. PLAIN is SwiGLU without biases.
template <bool PLAIN> DEVICE float through_row(const Params& p, int row, float weight) {
  u8 *const gate_up = row_of(p.gate_up, row), *const incoming = row_of(p.incoming, row);
  const int expert = !PLAIN && p.gate_bias.address ? p.order.row_experts[row] : -1, width = p.width;
  float product = 0;
  for (int column = lane_index() * PACK; column < width; column += WAVE * PACK) {
    Floats gates = widen<KIND_BF16>(load_pack<2, true>(gate_up, column, width));
    Floats ups = widen<KIND_BF16>(load_pack<2, true>(gate_up, width + column, 2 * width));
    Floats values = widen<KIND_BF16>(load_pack<2, true>(incoming, column, width));
    if (!PLAIN && is_below(expert, p.order.experts)) {
      add_to(gates, load_any(p.gate_bias, expert, column, width));
      add_to(ups, load_any(p.up_bias, expert, column, width));
    }
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      Dual gate = {gates.of[i], 1}, up = {ups.of[i], 1};
      if constexpr (PLAIN)
        gate = times_sigmoid(gate, gate);
      else
        factors(p, gate, up);
      const float gradient = weight * values.of[i], activation = gate.value * up.value;
      product += values.of[i] * activation;
      gates.of[i] = gradient * gate.slope * up.value;
      ups.of[i] = gradient * gate.value * up.slope;
      values.of[i] = weight * activation;
    }
    store_pack<2, true>(gate_up, column, width, round_to<KIND_BF16>(gates));
    store_pack<2, true>(gate_up, width + column, 2 * width, round_to<KIND_BF16>(ups));
    if (p.keeps_activations) store_pack<2, true>(incoming, column, width, round_to<KIND_BF16>(values));
  }
  return product;
}

template <bool PLAIN> DEVICE void through_slots(const Params& p) {
  pdl_launch_and_wait();
  for_each_wave_item(p.order.slots, [&](i64 slot) {
    const int row = p.order.slot_rows[slot];
    const float own = is_below(row, p.order.rows) ? through_row<PLAIN>(p, row, p.weights ? p.weights[slot] : 1) : 0;
    const float product = sum_of_wave(own);
    if (lane_index() == 0 && p.weights_gradient) p.weights_gradient[slot] = product;
    if (lane_index() == 0 && p.ones) p.ones[slot] = 1;
  });
}

}  // namespace

RESIDENT_KERNEL(ROW_THREADS, 4) backward_swiglu(const Params p) { through_slots<true>(p); }
RESIDENT_KERNEL(ROW_THREADS, 3) backward_activation(const Params p) { through_slots<false>(p); }
