// The mixed-input GEMM, a persistent and warp-specialized kernel. `C` is one row of variants.rs.
//
// Hopper has no instruction for 4-bit codes or for a scale per 32 elements, so the consumers decode the weights in
// registers. `C::Consumer` is `Bf16Consumer`, or for the FP8 tensor cores `MxFp8Consumer` or `BlockFp8Consumer`.
#pragma once

#include "sm90/gemm/mixed_producers.cuh"

namespace nv {

// What `run_warp_specialized` needs to know. `Fp8Gemm` explains each member.
template <class C> struct MixedGemm {
  using Raster = Rasterization<C::TILE_M, MixedShared<C>::TILE_N, 16>;
  static constexpr int RESIDENT = C::RESIDENT;
  static constexpr bool GATED = C::GATED;
  static constexpr int PRODUCER_REGISTERS = RESIDENT > 1 ? 48 : C::GATHERS ? 56 : 40;

  const MixedGemmParams& p;
  MixedShared<C>& shared;

  DEVICE int extra_producers() const {
    return C::GATHERS || shared.HAS_FACTORS || shared.HAS_GROUP_SCALES || (C::MX && !p.scales_use_tma) ? 2 : 0;
  }
  DEVICE int extra_arrivals() const { return extra_producers() * WAVE; }
  DEVICE void init_barriers() {}

  DEVICE void prefetch_descriptor(int warp) {
    if (warp < 2) prefetch_tma_descriptor(&p.b[0].descriptors[warp]);
    else if (warp < 4 && p.scales_use_tma) prefetch_tma_descriptor(&p.b[0].scale_descriptors[warp - 2]);
    else if (warp == 4 && !C::GATHERS) prefetch_tma_descriptor(&p.a);
  }

  DEVICE Tile own_part(const Tile& tile) { return tile; }

  DEVICE void main_producer() {
    if (p.b_is_streamed) produce_by_tma<CacheHint::EVICT_FIRST>(p, shared);
    else produce_by_tma<CacheHint::NONE>(p, shared);
  }

  DEVICE void extra_producer(int index) { produce_by_cp_async(p, shared, index); }

  DEVICE void consumer(int warp) {
    PipelineState<C::STAGES> state;
    bool is_first = true;
    for_each_queued_tile(shared.queue, [&](const Tile& tile) {
      with_width(typename C::Widths{}, tile, [&]<int WIDTH>() { typename C::template Consumer<WIDTH>(p, shared, tile, warp).run(state); });
      if (GATED && is_first) shared.handover.arrive();
      is_first = false;
    });
  }
};

template <class C> DEVICE void mixed_gemm(const MixedGemmParams& p) {
  run_warp_specialized(MixedGemm<C>{p, shared_memory<MixedShared<C>, C::SHARED_BYTES>()}, p.work);
}

}  // namespace nv
