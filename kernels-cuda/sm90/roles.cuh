// The twelve warps of a GEMM block, and how they start.
#pragma once

#include "sm90/head_start.cuh"

namespace sm90 {

// Warps 0 to 7 multiply: two warpgroups, each with 64 rows of WGMMA's first operand, 16 to a warp.
constexpr int MATH_WARPS = 8;
constexpr int MATH_THREADS = MATH_WARPS * WAVE;
constexpr int WARP_ROWS = 16;
constexpr int GROUP_ROWS = 64;
constexpr int SCHEDULER_WARP = 8;
constexpr int TMA_WARP = 9;
// This one and the next share the loading, and copy what TMA cannot: scales, and gathered rows.
constexpr int FIRST_HELPER = 10;

template <class Block> DEVICE void schedule(Block& block, const Work& work) {
  if (work.early == EARLY_NOTHING) only_await_predecessor();
  const int ready_rows = Block::GATED ? 0 : HeadStart::take(work);
  TileQueue::Place place;
  int queued = 0;
  const auto push = [&](const Tile& tile) {
    block.shared.queue.push(place, tile);
    if constexpr (Block::GATED) block.shared.head_start.give(work, tile, queued++);
  };
  for_each_tile<typename Block::Order>(work, block.shared.tickets, [&](Tile tile) {
    tile.is_ready = ready_rows > 0 && tile.first_row + tile.rows <= ready_rows;
    push(block.own_part(tile));
  });
  push(Tile{NO_MORE_TILES});
  release_successor();
}

// `Block` has the kernel's parameters, its shared memory and a method for each role.
template <class Block> DEVICE void run_roles(Block block, const Work& work) {
  // A thread of each of the three warpgroups starts with a third of this, in steps of 8.
  constexpr int REGISTERS = 512 / Block::RESIDENT / 24 * 24, MATH_REGISTERS = (REGISTERS - Block::LOAD_REGISTERS) / 2;
  const int warp = uniform(wave_index());
  // A warp takes about 60 clocks to set up a barrier, so all of them share that work.
  if (elect_one()) {
    block.shared.stages.init(warp, 1 + block.helper_arrivals(), MATH_WARPS << work.multicast);
    block.shared.queue.ring.init(warp, 1, MATH_WARPS + 1 + block.helpers());
    if (warp == TMA_WARP) block.shared.tickets.init();
    if (warp == SCHEDULER_WARP && Block::GATED) block.shared.head_start.stored.init(MATH_WARPS);
    if (warp == FIRST_HELPER) block.init_barriers();
    publish_barriers();
  }
  sync_block();
  if (cluster_size() > 1) meet_cluster();

  if (warp < MATH_WARPS) {
    if (work.k_blocks > 0 && elect_one()) block.prefetch_map_of(warp);
    grow_registers<MATH_REGISTERS>();
    // Otherwise they touch no memory before a loader has waited for what it needs.
    if (work.early < EARLY_WEIGHTS) only_await_predecessor();
    block.multiply(warp);
  } else {
    shrink_registers<Block::LOAD_REGISTERS>();
    if (warp == SCHEDULER_WARP) {
      schedule(block, work);
    } else if (warp == TMA_WARP) {
      block.load();
    } else if (warp - FIRST_HELPER < block.helpers()) {
      block.help(warp - FIRST_HELPER);
      await_copies();
    }
  }
  // No block leaves while what it sent is on its way. This does not wait for arrivals from other blocks,
  // which must not find their barrier gone: the warps that use those barriers have waited for the last.
  if (cluster_size() > 1) meet_cluster();
}

// The swizzle repeats every 1024 bytes of the address.
template <class Shared, int BYTES> DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= BYTES);
  extern __shared__ __align__(1024) u8 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

}  // namespace sm90
