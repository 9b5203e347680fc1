// The gfx1250 instructions that the GEMM is built on, and the differences between compilers.
#pragma once

#include "vendor.cuh"

// The values are the WMMA's format codes.
enum class Format { FP8 = 0, FP4 = 4 };

// One WMMA multiplies 16 rows by 16 rows over 128 elements.
constexpr int FRAGMENT_ROWS = 16;
constexpr int STEP_ELEMENTS = 128;

// Lane l holds row l % 16. Registers 4j to 4j + 3 are the 16 bytes at 32j + 16 (l / 16) of that
// row, so FP4 fills the first eight.
using Fragment = Vector<int, 16>;
constexpr int PIECE_BYTES = 16;

// Register v of lane l is row 8 (l / 16) + v of the first operand times row l % 16 of the second.
using Accumulator = Vector<float, 8>;

// The second operand is FP8. Lane l of a scale register has the four E8M0 scales of one row; each
// `HALF` says which 16 lanes belong to that operand.
template <Format FIRST_FORMAT, int FIRST_HALF, int SECOND_HALF>
DEVICE Accumulator scaled_wmma(Fragment first, int first_scales, Fragment second,
                                          int second_scales, Accumulator sum) {
  constexpr int E8M0 = 0;
  return __builtin_amdgcn_wmma_scale_f32_16x16x128_f8f6f4(
      int(FIRST_FORMAT), first, int(Format::FP8), second, 0, sum, FIRST_HALF, E8M0, first_scales,
      SECOND_HALF, E8M0, second_scales, false, false);
}

// A tensor DMA from global memory to LDS: `rows` runs of `row_bytes`, which land back to back.
// Sizes and addresses are multiples of 4, and every field is the same in all lanes.
struct TensorLoad {
  u64 source;
  u64 row_stride;
  u32 row_bytes;
  u32 rows;
  // Whether to skip PAD_BYTES of LDS after every PAD_INTERVAL.
  bool padded;
  // The workgroups of the cluster that ask for the same bytes; 0 outside a cluster.
  u32 multicast_mask;

  static constexpr int PAD_INTERVAL = 128;
  static constexpr int PAD_BYTES = 16;

  // The source with the descriptor's type above it, which no address carries into.
  DEVICE u64 typed_source() const {
    constexpr u64 IMAGE_TYPE = 2ull << 62;
    return source | IMAGE_TYPE;
  }

  // The part of the descriptor that stays the same as the source moves. The tile is the whole tensor.
  DEVICE Vector<int, 8> shape() const {
    constexpr u32 WORD_ELEMENTS = 2 << 16;
    constexpr u32 PADDING =
        1 << 20 | __builtin_ctz(PAD_INTERVAL / 8) << 22 | (PAD_BYTES / 4 - 1) << 25;
    const u32 words = row_bytes / 4;
    const u64 stride = row_stride / 4;
    return {int(multicast_mask | WORD_ELEMENTS | (padded ? PADDING : 0)),
            int(words << 16),
            int(rows << 16),
            int(words << 16),
            int(rows),
            int(stride),
            int(stride >> 32 & 0xFFFF),
            0};
  }

  // Ends the tensor's rows after `bytes`. The rest of each row of the tile is then filled with zeros.
  DEVICE static void cut_rows(Vector<int, 8>& shape, u32 bytes) { shape[1] = bytes / 4 << 16; }
};

DEVICE void start_tensor_load(u64 typed_source, Vector<int, 8> shape, u32 lds) {
  const Vector<u32, 4> place = {1, lds, u32(typed_source), u32(typed_source >> 32)};
#if __has_builtin(__builtin_amdgcn_tensor_load_to_lds_d2)
  __builtin_amdgcn_tensor_load_to_lds_d2(Vector<int, 4>(place), shape, 0);
#else
  __builtin_amdgcn_tensor_load_to_lds(place, shape, Vector<int, 4>{}, Vector<int, 4>{},
                                      Vector<int, 8>{}, 0);
#endif
}

// Waits until at most `PENDING` of this wave's tensor loads have yet to land. The other waves
// learn of it through a barrier.
template <int PENDING>
DEVICE void wait_for_tensor_loads() {
  __builtin_amdgcn_s_wait_tensorcnt(PENDING);
}

// The same for `start_async_load`, whose counter has six bits.
template <int PENDING>
DEVICE void wait_for_async_loads() {
  static_assert(PENDING < 63);
  __builtin_amdgcn_s_wait_asynccnt(PENDING);
}

// Waits for this wave's own reads and writes of LDS.
DEVICE void wait_for_lds() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local"); }

// The two halves of a workgroup barrier, which order LDS accesses only.
DEVICE void barrier_signal() {
  wait_for_lds();
  s_barrier_signal();
}

DEVICE void barrier_wait() {
  s_barrier_wait();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// Stops the compiler from moving instructions across this point.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Moves a value that is the same in all lanes to a scalar register.
DEVICE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }

DEVICE int read_lane(int value, int lane) { return __builtin_amdgcn_readlane(value, lane); }
