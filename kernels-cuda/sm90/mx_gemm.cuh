// The MX GEMM. Hopper has no instruction for FP4 or for scales per 32, so weights are decoded and
// scaled in registers, and multiplied as BF16 by activations that an earlier pass expanded to BF16.
// Sums stay in the tensor cores' FP32 accumulators.
#pragma once

#include "sm90/mx_multiply.cuh"

namespace sm90 {

template <int... TOKENS> struct Widths {};

template <class C> struct MxBlock {
  using Order = SpanOrder<C::TILE_M, C::GATED ? HALF_N : 2 * HALF_N, 16>;
  static constexpr int RESIDENT = C::RESIDENT;
  static constexpr bool GATED = C::GATED;
  static constexpr int LOAD_REGISTERS = RESIDENT > 1 ? 48 : C::GATED ? 56 : 40;

  const MxGemmParams& p;
  MxShared<C>& shared;

  DEVICE int helpers() const { return C::GATED || C::RESCALED || !p.scales_use_tma ? 2 : 0; }
  DEVICE int helper_arrivals() const { return helpers() * WAVE; }
  DEVICE void init_barriers() {}

  DEVICE void prefetch_map_of(int warp) {
    if (warp >= C::GATED && warp < (p.scales_use_tma ? 5 : 3)) prefetch_map(&p.a + warp);
  }

  DEVICE Tile own_part(const Tile& tile) { return tile; }
  DEVICE void load() { load_by_tma(p, shared); }
  DEVICE void help(int helper) { copy_scales_and_rows(p, shared, helper); }

  DEVICE void multiply(int warp) {
    Cursor<C::STAGES> stage;
    bool is_first = true;
    for_each_queued(shared.queue, [&](const Tile& tile) {
      multiply_narrowest(typename C::Widths{}, tile, warp, stage);
      if (GATED && is_first) shared.head_start.note_stored();
      is_first = false;
    });
  }

 private:
  // The number of rows is known only here, so this is where the width of the WGMMAs is chosen.
  template <int WIDTH, int... WIDER>
  DEVICE void multiply_narrowest(Widths<WIDTH, WIDER...>, const Tile& tile, int warp, Cursor<C::STAGES>& stage) {
    if constexpr (sizeof...(WIDER) > 0) {
      if (uniform(tile.rows) > WIDTH) return multiply_narrowest(Widths<WIDER...>{}, tile, warp, stage);
    }
    MxTile<C, WIDTH> product(p, shared, tile, warp);
    product.multiply(stage);
    product.store();
  }
};

template <class C> DEVICE void mx_gemm(const MxGemmParams& p) {
  run_roles(MxBlock<C>{p, shared_memory<MxShared<C>, C::SHARED_BYTES>()}, p.work);
}

}  // namespace sm90
