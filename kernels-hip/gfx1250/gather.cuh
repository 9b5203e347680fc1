// Gathers the rows of A for a gated GEMM, so that no token is copied for each of its experts.
//
// A tensor DMA can gather only 8 rows, whose numbers must be in scalar registers. So all four waves
// use asynchronous loads instead, for which each lane has an address of its own.
#pragma once

#include "gfx1250/stage.cuh"

template <class Config> class Gather {
  using Stage = PipelineStage<Config>;
  static constexpr u32 PIECES = STEP_ELEMENTS / PIECE_BYTES, ROWS_AT_ONCE = GEMM_THREADS / PIECES;
  static constexpr int CODE_LOADS = Config::TILE_M / ROWS_AT_ONCE;
  static_assert(!Config::GATED || Config::TILE_M <= GEMM_THREADS, "a thread gathers one row's scales");

 public:
  // For each step.
  static constexpr int LOADS = CODE_LOADS + 1;

  DEVICE explicit Gather(const GemmParams& p) : p_(p) {}

  DEVICE void aim(const Tile& tile) {
#pragma unroll
    for (int load = 0; load < CODE_LOADS; ++load)
      rows_[load] = p_.a + token(tile, load * ROWS_AT_ONCE + thread_index() / PIECES) * p_.a_row_stride;
    const u32 own = token(tile, thread_index()), down = Config::MX ? own % SCALE_BLOCK_ROWS : 0;
    scales_ = p_.a_scales + (own - down) * p_.a_scales_row_stride + down * sizeof(int);
    step_ = 0;
  }

  // Starts loading the next step into the stage at this LDS address. After a tile's last step it
  // loads that one again, so that the mainloop has no branch.
  DEVICE void load(u32 stage) {
    const u32 step = smaller(step_++, (p_.k - 1) / STEP_ELEMENTS);
    const u32 row = thread_index() / PIECES, byte = thread_index() % PIECES * PIECE_BYTES;
    // Beyond `k`, the weights are zero. A row's last codes are finite unless their scale is NaN.
    const u32 along = smaller(step * STEP_ELEMENTS + byte, p_.k - PIECE_BYTES);
    const u32 first = stage + __builtin_offsetof(Stage, a) + row * PADDED_ROW_BYTES + byte;
#pragma unroll
    for (int load = 0; load < CODE_LOADS; ++load)
      start_async_load<PIECE_BYTES>(rows_[load] + along, first + load * ROWS_AT_ONCE * PADDED_ROW_BYTES);
    start_async_load<sizeof(int)>(scales_ + step * p_.a_scales_step,
                                  stage + __builtin_offsetof(Stage, a_scales) + thread_index() * sizeof(int));
  }

 private:
  // Rows beyond the tile's repeat its last one. The sort wrote the slots, but from ids that another
  // stream may have changed meanwhile, so they are cut to the tokens that exist.
  DEVICE u32 token(const Tile& tile, u32 row) const {
    const Gating& gating = p_.gating;
    const u32 sorted = tile.row + smaller(row, tile.rows - 1);
    return gating.row_slots ? smaller(u32(gating.row_slots[sorted]) / gating.top_k, gating.tokens - 1) : sorted;
  }

  const GemmParams& p_;
  const u8* rows_[CODE_LOADS];
  const u8* scales_;
  u32 step_;
};
