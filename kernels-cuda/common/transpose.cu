// The tensor cores read FP8 codes only with k last, so this runs before a GEMM whose operands have it first.
#include "common/prelude.cuh"

// Each thread turns 4x4 bytes at a time, and shared memory lets warps read and write whole lines.
KERNEL(TRANSPOSE_THREADS) nv_transpose(const TransposeParams p) {
  constexpr int WAVES = TRANSPOSE_THREADS / WAVE, SQUARES = WAVE / WAVES;
  static_assert(TRANSPOSE_TILE == 4 * WAVE);
  SHARED u32 words[4][WAVE][WAVE + 1];
  pdl_launch_and_wait();
  const u32 across = ceil_div(p.rows, TRANSPOSE_TILE), down = ceil_div(p.k, TRANSPOSE_TILE);
  const int first_row = block_index() % across * TRANSPOSE_TILE;
  const int first_k = block_index() / across % down * TRANSPOSE_TILE;
  const i64 matrix = block_index() / across / down;
  const int lane = lane_index(), row = first_row + 4 * lane;
  const u8* from = p.from + matrix * p.matrix_stride + row;
  const bool whole_words = (u64(from) | p.k_stride) % 4 == 0 && row + 4 <= p.rows;

  u32 in[SQUARES][4] = {};
#pragma unroll
  for (int i = 0; i < 4 * SQUARES; ++i) {
    const int k = first_k + wave_index() * 4 * SQUARES + i;
    if (k >= p.k) continue;
    const u8* bytes = from + k * p.k_stride;
    if (whole_words) {
      in[i / 4][i % 4] = *reinterpret_cast<const u32*>(bytes);
    } else {
      for (int j = 0; j < smaller(4, p.rows - row); ++j) in[i / 4][i % 4] |= u32(bytes[j]) << 8 * j;
    }
  }
#pragma unroll
  for (int square = 0; square < SQUARES; ++square) {
    const u32* w = in[square];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 byte_of_each = 0x40 + 0x11 * j;
      words[j][lane][wave_index() * SQUARES + square] =
          __byte_perm(__byte_perm(w[0], w[1], byte_of_each), __byte_perm(w[2], w[3], byte_of_each), 0x5410);
    }
  }
  sync_block();
  if (first_k + 4 * lane >= p.k) return;
  for (int i = wave_index(); i < smaller(TRANSPOSE_TILE, p.rows - first_row); i += WAVES)
    reinterpret_cast<u32*>(p.to + (matrix * p.rows + first_row + i) * p.k + first_k)[lane] = words[i % 4][i / 4][lane];
}
