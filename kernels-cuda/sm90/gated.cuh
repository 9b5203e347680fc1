// What every GEMM that starts an expert shares: finding a sorted row's token, and the activation.
#pragma once

#include "packs.cuh"
#include "sm90/ptx.cuh"

namespace sm90 {

DEVICE u32 token_of(const Gather& gather, int row) {
  if (!gather.row_slots) return row;
  return smaller<u32>(u32(gather.row_slots[row]) / gather.top_k, gather.tokens - 1);
}

// TMA cannot gather, so a warp copies up to ROWS sorted rows from their tokens, eight lanes to a row.
template <int ROWS> struct GatheredRows {
  static constexpr int OWN = ceil_div(ROWS, WAVE), AT_ONCE = WAVE / 8;

  const Gather& gather;
  int rows;
  u32 own[OWN];  // the tokens of rows lane, lane + 32 and so on
  u32 copied[ROWS / AT_ONCE];

  DEVICE GatheredRows(const Gather& gather, int first_row, int rows) : gather(gather), rows(rows) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < OWN; ++i) own[i] = lane + i * WAVE < rows ? token_of(gather, first_row + lane + i * WAVE) : 0;
#pragma unroll
    for (int i = 0; i < ROWS / AT_ONCE; ++i) copied[i] = wave_read(own[i * AT_ONCE / WAVE], i * AT_ONCE % WAVE + lane / 8);
  }

  // 128 bytes of each row from `offset` on, in TMA's swizzle, with zeros past the row's end. Rows of
  // whole panels may go on into further ones, which lie `panel_bytes` apart.
  template <int PANELS = 1> DEVICE void copy(void* to, u32 offset, u32 panel_bytes = 0) {
    const int lane = unhoisted_lane_index(), own_rows = rows - lane / 8;
    // Addresses kept from one call to the next would take twice the registers.
    pin(copied);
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
        copy_async_or_zero((swizzled ^ row % 8 * 16) + row * 128 + panel * panel_bytes, first + panel * 128, inside);
    }
  }
};

DEVICE float bias_at(const Matrices& biases, int expert, int column) {
  const u8* row = row_of(biases, expert);
  if (biases.kind == KIND_F32) return reinterpret_cast<const float*>(row)[column];
  const u16 bits = reinterpret_cast<const u16*>(row)[column];
  return biases.kind == KIND_F16 ? widen_f16(bits) : float_of(u32(bits) << 16);
}

// `activate` to within a few ulp of FP32 and in half the instructions. The result is quantized next.
DEVICE float activate_quickly(const Activation& f, float gate, float up) {
  constexpr float LOG2_E = 1.4426950408889634f;
  float power;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(f.limit));
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(f.limit));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * (-LOG2_E * f.alpha)));
  return gate * reciprocal_estimate(1 + power) * (up + f.up_offset);
}

}  // namespace sm90
