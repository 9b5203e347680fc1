// Copies a strided slab in units of 1 to 16 bytes. A thread divides once to find its place, and
// reaches the rest of its units by constant strides.
#include "common.cuh"
#include "params/write_slice.h"

namespace {

constexpr int MAX_AXES = sizeof(WriteSliceParams::sizes) / sizeof(u64);

// A scalar, since clang keeps an array of structs in memory.
using Unit16 = unsigned __int128;

template <class Unit> DEVICE void write_slice(const WriteSliceParams& p) {
  pdl_launch_and_wait();
  u8* window = p.to;
  if (p.position) {
    // A negative position becomes one that is too large.
    const u64 position = p.position_bytes == 8 ? *static_cast<const i64*>(p.position)
                                               : i64(*static_cast<const i32*>(p.position));
    const u64 steps = position >> p.position_shift;
    if (position > p.last_position || steps << p.position_shift != position) return;
    window += steps * p.position_step;
  }

  const u64 threads = u64(block_count()) * WRITE_SLICE_THREADS;
  for (u64 place = u64(block_index()) * WRITE_SLICE_THREADS + thread_index(); place < p.places;
       place += threads) {
    u8* to = window;
    const u8* from = p.from;
    u64 rest = place, along_cut = 0;
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; ++axis) {
      const bool outermost = axis + 1 == p.rank;
      u64 index = rest;
      if (!outermost) {
        rest /= p.sizes[axis];
        index -= rest * p.sizes[axis];
      }
      to += index * p.to_strides[axis];
      from += index * p.from_strides[axis];
      if (axis == p.cut_axis) along_cut = index;
      if (outermost) break;
    }

    const u64 remaining = p.cut_size - along_cut;
    Unit units[WRITE_SLICE_PARTS];
#pragma unroll
    for (u32 part = 0; part < WRITE_SLICE_PARTS; ++part)
      if (part * p.part_size < remaining)
        units[part] = *reinterpret_cast<const Unit*>(from + part * p.part_from);
#pragma unroll
    for (u32 part = 0; part < WRITE_SLICE_PARTS; ++part)
      if (part * p.part_size < remaining) *reinterpret_cast<Unit*>(to + part * p.part_to) = units[part];
  }
}

}  // namespace

KERNEL(WRITE_SLICE_THREADS) write_slice_1(const WriteSliceParams p) { write_slice<u8>(p); }
KERNEL(WRITE_SLICE_THREADS) write_slice_2(const WriteSliceParams p) { write_slice<u16>(p); }
KERNEL(WRITE_SLICE_THREADS) write_slice_4(const WriteSliceParams p) { write_slice<u32>(p); }
KERNEL(WRITE_SLICE_THREADS) write_slice_8(const WriteSliceParams p) { write_slice<u64>(p); }
KERNEL(WRITE_SLICE_THREADS) write_slice_16(const WriteSliceParams p) { write_slice<Unit16>(p); }
