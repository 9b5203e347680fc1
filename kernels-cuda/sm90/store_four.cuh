// The way out for the FP8 GEMMs' sums that TMA does not take.
#pragma once

#include "sm90/ptx.cuh"

namespace sm90 {

// Adds c if there is one, and rounds four adjacent sums into the output.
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

}  // namespace sm90
