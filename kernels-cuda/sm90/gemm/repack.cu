// Kernels that run before the GEMM, for operands that TMA cannot read as they are.
#include "sm90/pipeline/tile_scheduler.cuh"

using namespace sm90;

// Gives each group of a K-grouped GEMM its own TMA descriptors, since its rows are as long as its range of k.
// They are all written before the GEMM starts, so none changes under a load in flight.
KERNEL(WAVE) sm90_group_descriptors(const __grid_constant__ GroupDescriptorsParams p) {
  pdl_launch_and_wait();
  int blocks_before = 0;
  for (int first = 0; first < p.work.groups.groups; first += WAVE) {
    const KRange range = next_k_ranges(p.work, first, blocks_before);
    if (range.k_blocks == 0) continue;
    const u32 length = range.k_blocks * TILE_K;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      TmaDescriptor* descriptor = p.descriptors + 2 * i64(first + lane_index()) + operand;
      const u8* codes = p.codes[operand] + i64(p.rows[operand]) * range.first_k_block * TILE_K;
      *descriptor = p.whole[operand];
      asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;\n"
                   "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 0, %2;\n"
                   "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %3;"
                   ::"l"(descriptor), "l"(codes), "r"(length), "l"(u64(length)) : "memory");
    }
  }
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

// Each thread turns 4x4 bytes at a time, and shared memory lets warps read and write whole lines.
KERNEL(TRANSPOSE_THREADS) sm90_transpose(const TransposeParams p) {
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
