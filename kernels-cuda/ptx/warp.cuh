// Instructions that concern one warp or one warpgroup.
#pragma once

#include "vendor.cuh"

namespace ptx {

// Tells the compiler that all lanes agree, so that the value can live in a uniform register.
DEVICE int uniform(int value) { return wave_read(value, 0); }

// These two keep the compiler from moving what depends on the thread out of a loop, where it would hold registers.
DEVICE int unhoisted_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

DEVICE int unhoisted_wave_index() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread / WAVE;
}

// Keeps the compiler from taking a value apart, and holding or redoing its parts in a loop. The whole warp calls it.
DEVICE u32 pinned(u32 value) { return wave_read(value, lane_index()); }

// Returns true in exactly one lane. The whole warp calls it.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int REGISTERS> DEVICE void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// As `sync_block`, but the warps may be in different branches.
DEVICE void sync_block_unaligned() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Each warpgroup has a named barrier of its own. Barrier 0 is the whole block's.
DEVICE void warpgroup_sync(int warp) { asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory"); }

// Both consumer warpgroups meet at the next one.
DEVICE void consumers_sync() { asm volatile("bar.sync 3, 256;" ::: "memory"); }

}  // namespace ptx
