// The twelve warps of a GEMM block, and how they start.
#pragma once

#include "sm90/scheduler.cuh"

namespace sm90 {

// Warps 0 to 7 multiply: two warpgroups, each with 64 rows of WGMMA's first operand, 16 to a warp.
constexpr int MATH_WARPS = 8;
constexpr int MATH_THREADS = MATH_WARPS * WAVE;
constexpr int WARP_ROWS = 16;
constexpr int GROUP_ROWS = 64;
constexpr int SCHEDULER_WARP = 8;
constexpr int TMA_WARP = 9;
// This one and the next copy what TMA cannot: scales, and gathered rows.
constexpr int COPY_WARP = 10;

// Of each block's first weights: about what memory delivers while a kernel starts.
constexpr int PREFETCH_BYTES = 128 * 1024;

// `Block` has the kernel's parameters, its shared memory and a method for each role.
template <class Block> DEVICE void run_roles(Block block, const Work& work) {
  // A thread of each of the three warpgroups starts with a third of this, in steps of 8.
  constexpr int REGISTERS = 512 / Block::RESIDENT / 24 * 24, MATH_REGISTERS = (REGISTERS - Block::LOAD_REGISTERS) / 2;
  const int warp = uniform(wave_index());
  if (warp == SCHEDULER_WARP) {
    block.shared.stages.init(1 + Block::COPY_WARPS * WAVE, MATH_WARPS << work.paired);
    block.shared.queue.ring.init(1, MATH_WARPS + 1 + Block::COPY_WARPS);
    block.init_barriers();
    publish_barriers();
  } else if (warp == TMA_WARP && work.k_blocks > 0) {
    block.prefetch_maps();
  }
  sync_block();
  if (cluster_size() > 1) meet_cluster();

  if (warp < MATH_WARPS) {
    grow_registers<MATH_REGISTERS>();
    only_await_predecessor();
    start_successor();
    block.multiply(warp);
  } else {
    shrink_registers<Block::LOAD_REGISTERS>();
    // The first tile's weights can be on their way to L2 while the kernel before this one finishes.
    if (warp == TMA_WARP && work.known_early) {
      if (const Tile& first = block.shared.queue.await({}); first.rows > 0) block.prefetch_weights(first);
      __syncwarp();
    }
    if (warp != SCHEDULER_WARP || !work.known_early) only_await_predecessor();
    if (warp == SCHEDULER_WARP) {
      TileQueue::Place place;
      for_each_tile<typename Block::Order>(work, [&](const Tile& tile) { block.shared.queue.push(place, block.own_part(tile)); });
      block.shared.queue.push(place, Tile{NO_MORE_TILES});
    } else if (warp == TMA_WARP) {
      block.load();
    } else if (warp - COPY_WARP < Block::COPY_WARPS) {
      block.copy(warp - COPY_WARP);
      await_copies();
    }
  }
  // A block's barriers have to outlive the other blocks' arrivals on them.
  if (cluster_size() > 1) meet_cluster();
}

// The swizzle repeats every 1024 bytes of the address.
template <class Shared, int BYTES> DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= BYTES);
  extern __shared__ __align__(1024) u8 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

DEVICE u8* locate(const Rows& rows, int group, int row) {
  return rows.first + group * rows.group_stride + row * rows.row_stride;
}

}  // namespace sm90
