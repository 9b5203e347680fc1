// The gated activations, masked or not.
#include "activation.cuh"
#include "tiles.cuh"

#include "params/swiglu.h"

namespace {

static_assert(SWIGLU_COLUMNS == HALF_WAVE * PACK);

DEVICE void deinterleave(Floats& gate, Floats& up) {
  const Floats both[2] = {gate, up};
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    gate.of[i] = both[2 * i / PACK].of[2 * i % PACK];
    up.of[i] = both[2 * i / PACK].of[2 * i % PACK + 1];
  }
}

DEVICE void add_biases(const SwiGluParams& p, int matrix, const Place& at, Floats& gate, Floats& up) {
  const int expert = p.row_experts ? p.row_experts[i64(matrix) * p.tiling.rows + at.row] : matrix;
  if (u32(expert) >= u32(p.experts)) return;
  add_to(gate, load_any(p.gate_bias, expert, at.column, at.end));
  add_to(up, load_any(p.up_bias, expert, at.column, at.end));
}

// PLAIN leaves out the limits, the biases and the interleaving.
template <int KIND, bool WIDE, bool PLAIN, bool OTHER = false> DEVICE void activate_tiles(const SwiGluParams& p) {
  constexpr int STEPS = SWIGLU_ROWS / 2, BYTES = BYTES_OF<KIND>;
  const bool interleaved = !PLAIN && p.interleaved;
  pdl_launch_and_wait();
  for_each_wave_tile<SWIGLU_ROWS, SWIGLU_COLUMNS>(p.tiling, [&](const Tile& tile) {
    Pack<BYTES> first[STEPS], second[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Place at = place_in(p.tiling, tile, step);
      const u8* row = row_of(p.gate_up, at.row, tile.matrix);
      const int column = interleaved ? 2 * at.column : at.column, end = at.column < at.end ? 2 * at.end : 0;
      first[step] = load_pack<BYTES, WIDE>(row, column, end);
      second[step] = load_pack<BYTES, WIDE>(row, column + (interleaved ? PACK : p.tiling.columns), end);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Place at = place_in(p.tiling, tile, step);
      Floats gate = widen<KIND>(first[step]), up = widen<KIND>(second[step]), result;
      if (interleaved) deinterleave(gate, up);
      if (!PLAIN && p.gate_bias.address && at.end > 0) add_biases(p, tile.matrix, at, gate, up);
#pragma unroll
      for (int i = 0; i < PACK; ++i)
        result.of[i] = PLAIN   ? silu(gate.of[i], 1) * up.of[i]
                       : OTHER ? activate_other(p.formula, gate.of[i], up.of[i])
                               : activate(gate.of[i], up.of[i], p.limit, p.alpha, p.up_offset);
      store_pack<BYTES, WIDE>(row_of(p.out, at.row, tile.matrix), at.column, at.end, round_to<KIND>(result));
    }
  });
}

template <int KIND, bool WIDE> DEVICE void swiglu_plain(const SwiGluParams& p) { activate_tiles<KIND, WIDE, true>(p); }
template <int KIND, bool WIDE> DEVICE void swiglu_general(const SwiGluParams& p) { activate_tiles<KIND, WIDE, false>(p); }
template <int KIND, bool WIDE> DEVICE void swiglu_other(const SwiGluParams& p) { activate_tiles<KIND, WIDE, false, true>(p); }

}  // namespace

TYPED_KERNELS(swiglu_plain, SwiGluParams, 5)
TYPED_KERNELS(swiglu_general, SwiGluParams, 4)
TYPED_KERNELS(swiglu_other, SwiGluParams, 3)
