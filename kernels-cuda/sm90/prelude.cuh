// What every Hopper kernel starts from: its parameter structs and the PTX wrappers.
#pragma once

// Each generated header needs those before it.
#include "params/groups.h"
#include "params/rows.h"
#include "params/mx_convert.h"
#include "sm90/params/gemm.h"

#include "common.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"

namespace sm90 {

using namespace ptx;

DEVICE u8* locate(const Rows& rows, int group, int row) {
  return rows.first + group * rows.group_stride + row * rows.row_stride;
}

}  // namespace sm90
