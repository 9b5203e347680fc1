// Runs before a GEMM whose operands TMA cannot read with one descriptor each.
#include "common/tile_scheduler.cuh"
#include "sm90/prelude.cuh"

using namespace nv;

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
