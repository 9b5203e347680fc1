// The parts of an epilogue that the GEMMs and the GEMVs share: the bias, the activation and a plain store.
#pragma once

#include "packs.cuh"
#include "common/prelude.cuh"

namespace nv {

DEVICE float bias_at(const Matrices& biases, int expert, int column) {
  const u8* row = row_of(biases, expert);
  if (biases.kind == KIND_F32) return reinterpret_cast<const float*>(row)[column];
  const u16 bits = reinterpret_cast<const u16*>(row)[column];
  return biases.kind == KIND_F16 ? widen_f16(bits) : float_of(u32(bits) << 16);
}

// Computes `activate` to within a few ulp of FP32 and in half the instructions. The result is quantized next.
DEVICE float activate_quickly(const Activation& f, float gate, float up) {
  constexpr float LOG2_E = 1.4426950408889634f;
  float power;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(f.limit));
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(f.limit));
#else
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(f.limit), "f"(-f.limit));
#endif
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * (-LOG2_E * f.alpha)));
  return gate * reciprocal_estimate(1 + power) * (up + f.up_offset);
}

// Adds `c` if there is one, and rounds four adjacent sums into the output.
template <class Params> DEVICE void store_four(const Params& p, int group, int row, int column, float4 sums) {
  if (p.out_is_f32) {
    if (p.c.first) {
      const float4 c = reinterpret_cast<const float4*>(locate(p.c, group, row))[column / 4];
      sums = {sums.x + c.x, sums.y + c.y, sums.z + c.z, sums.w + c.w};
    }
    reinterpret_cast<float4*>(locate(p.out, group, row))[column / 4] = sums;
  } else {
    if (p.c.first) {
      const uint2 c = reinterpret_cast<const uint2*>(locate(p.c, group, row))[column / 4];
      sums = {sums.x + __uint_as_float(c.x << 16), sums.y + __uint_as_float(c.x & 0xffff0000),
              sums.z + __uint_as_float(c.y << 16), sums.w + __uint_as_float(c.y & 0xffff0000)};
    }
    reinterpret_cast<uint2*>(locate(p.out, group, row))[column / 4] = {
        round_to_bf16(sums.x, sums.y), round_to_bf16(sums.z, sums.w)};
  }
}

}  // namespace nv
