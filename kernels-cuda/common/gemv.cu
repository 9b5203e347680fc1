// The FP8 GEMV: a dense GEMM for a few rows. The weights are the instruction's 16 rows, and `a` its 8 columns.
#include "common/epilogue.cuh"
#include "common/gemv.cuh"

using namespace nv;

namespace {

// The blocks of k that a warp loads at once.
constexpr int AT_ONCE = 2;

// A lane's share of 128 of k: two runs of 16 codes from each of its rows.
struct Loaded {
  uint4 b[2][2] = {}, a[2] = {};
  float b_scale = 0, a_scales[2] = {};

  DEVICE Loaded() {}
  DEVICE Loaded(const GemvParams& p, int first_row, int first_column, int block) {
    if (block * SCALED_K >= p.k) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int k = block * SCALED_K + 64 * i + 16 * lane_quarter(), row = first_row + 2 * lane_quarter() + i;
      if (row < p.m) a_scales[i] = p.a_scales.first[row * p.a_scales.row_stride + block * p.a_scales.block_stride];
#pragma unroll
      for (int half = 0; half < 2; ++half) load_streaming(b[half][i], locate(p.b, 0, first_column + lane_row() + 8 * half) + k, k < p.k);
      if (k < p.k && first_row + lane_row() < p.m) a[i] = *reinterpret_cast<const uint4*>(locate(p.a, 0, first_row + lane_row()) + k);
    }
    b_scale = p.b_scales.first[first_column / SCALED_K * p.b_scales.row_stride + block * p.b_scales.block_stride];
  }

  DEVICE void add_to(float (&sums)[4]) const {
    float partial[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 upper = word_of(b[0][i / 4], i % 4), lower = word_of(b[1][i / 4], i % 4), row = word_of(a[i / 4], i % 4);
      mma_f16(partial, {e4m3_pair(upper, 0), e4m3_pair(lower, 0), e4m3_pair(upper, 1), e4m3_pair(lower, 1)},
              e4m3_pair(row, 0), e4m3_pair(row, 1));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(partial[i], a_scales[i % 2] * b_scale, sums[i]);
  }
};

}  // namespace

RESIDENT_KERNEL(GEMV_THREADS, GEMV_RESIDENT) nv_direct(const GemvParams p) {
  SHARED WarpSums<GEMV_ROWS * GEMV_COLUMNS> all;
  const u32 down = ceil_div(p.m, GEMV_ROWS);
  const int first_row = block_index() % down * GEMV_ROWS, first_column = block_index() / down * GEMV_COLUMNS;
  // A warp's first weights can be on their way to L2 while the kernel before this one finishes.
#pragma unroll
  for (int i = 0; i < AT_ONCE; ++i) {
    const int k = (wave_index() * AT_ONCE + i) * SCALED_K + lane_index() / GEMV_COLUMNS * 64;
    if (k < p.k) prefetch_l2(locate(p.b, 0, first_column + lane_index() % GEMV_COLUMNS) + k);
  }
  pdl_launch_and_wait();

  float sums[4] = {};
  for (int first = wave_index() * AT_ONCE; first * SCALED_K < p.k; first += GEMV_WARPS * AT_ONCE) {
    Loaded loaded[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) loaded[i] = Loaded(p, first_row, first_column, first + i);
#pragma unroll
    for (const Loaded& block : loaded) block.add_to(sums);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) all.of[wave_index()][(2 * lane_quarter() + i % 2) * GEMV_COLUMNS + lane_row() + i / 2 * 8] = sums[i];
  sync_block();
  const int first = 4 * thread_index(), row = first_row + first / GEMV_COLUMNS;
  if (row >= smaller(first_row + GEMV_ROWS, p.m)) return;
  store_four(p, 0, row, first_column + first % GEMV_COLUMNS, {all.total(first), all.total(first + 1), all.total(first + 2), all.total(first + 3)});
}
