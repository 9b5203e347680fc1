// What every NVIDIA kernel starts from: its parameter structs and the PTX wrappers.
#pragma once

// Each generated header needs those before it.
#include "params/groups.h"
#include "params/rows.h"
#include "params/mx_convert.h"
#include "params/swiglu.h"
#include "params/nv/gemm.h"

#include "common.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copies.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"
#include "ptx/warp.cuh"

namespace nv {

using namespace ptx;

DEVICE u8* locate(const Rows& rows, int group, int row) {
  return rows.first + group * rows.group_stride + row * rows.row_stride;
}

// The token that a sorted row is gathered from.
DEVICE u32 token_of(const Gather& gather, int row) {
  if (!gather.row_slots) return row;
  return smaller<u32>(u32(gather.row_slots[row]) / gather.top_k, gather.tokens - 1);
}

// The dynamic shared memory is aligned to 1024 bytes, because the swizzle repeats at that distance.
template <class Shared, int BYTES> DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= BYTES);
  extern __shared__ __align__(1024) u8 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

}  // namespace nv
