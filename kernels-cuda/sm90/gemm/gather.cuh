// A gated GEMM may gather its sorted rows straight from their tokens.
#pragma once

#include "sm90/prelude.cuh"

namespace nv {

// TMA cannot gather, so a warp copies up to ROWS sorted rows from their tokens, eight lanes to a row.
template <int ROWS> struct GatheredRows {
  static constexpr int OWN = ceil_div(ROWS, WAVE), AT_ONCE = WAVE / 8;

  const Gather& gather;
  int rows;
  u32 own[OWN];  // These are the tokens of rows lane, lane + 32 and so on.
  u32 copied[ROWS / AT_ONCE];

  DEVICE GatheredRows(const Gather& gather, int first_row, int rows) : gather(gather), rows(rows) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < OWN; ++i) own[i] = lane + i * WAVE < rows ? token_of(gather, first_row + lane + i * WAVE) : 0;
#pragma unroll
    for (int i = 0; i < ROWS / AT_ONCE; ++i) copied[i] = wave_read(own[i * AT_ONCE / WAVE], i * AT_ONCE % WAVE + lane / 8);
  }

  // Copies 128 bytes of each row from `offset` on, in TMA's swizzle, with zeros past the row's end. Rows of
  // whole panels may go on into further ones, which lie `panel_bytes` apart.
  template <int PANELS = 1> DEVICE void copy(void* to, u32 offset, u32 panel_bytes = 0) {
    const int lane = unhoisted_lane_index(), own_rows = rows - lane / 8;
    // Addresses kept from one call to the next would take twice the registers.
    fence_operands(copied);
    offset += lane % 8 * 16;
    const bool inside = offset < gather.row_bytes;
    const u8* from = gather.rows + (inside ? offset : 0);
    const u32 swizzled = shared_address(to) + lane / 8 * 128 + (lane % 8 ^ lane / 8) * 16;
#pragma unroll
    for (int row = 0; row < ROWS; row += AT_ONCE) {
      if (row >= own_rows) break;
      const u8* first = from + u64(copied[row / AT_ONCE]) * gather.row_bytes;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        cp_async_zfill((swizzled ^ row % 8 * 16) + row * 128 + panel * panel_bytes, first + panel * 128, inside);
    }
  }
};

}  // namespace nv
