// Memory is idle while a layer routes and sorts its tokens. Under PDL the gated GEMM's blocks are resident by then, so
// they bring the weights that they will probably read first into L2. A wrong guess costs only that idle bandwidth.
#pragma once

#include "sm90/prelude.cuh"

namespace nv {

// One thread of each block calls this, and the blocks take the pieces in turn.
DEVICE void prefetch_weights(const Prefetch& of) {
#pragma unroll 1
  for (u32 piece = block_index(); piece < of.pieces; piece += block_count())
    prefetch_l2_bulk(locate(of.codes, piece / of.matrix_pieces, 0) + piece % of.matrix_pieces * PREFETCH_PIECE, PREFETCH_PIECE);
}

}  // namespace nv
