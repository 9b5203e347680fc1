// Puts activations into the order of k that the weights' decoder has. `nv_expand` also scales FP8 ones and
// expands them to BF16, and `nv_round` turns floats, or FP8 codes without their scales, into BF16.
#include "mx_block.cuh"
#include "common/decode_codes.cuh"
#include "common/mx_fold.cuh"
#include "common/prelude.cuh"
#include "tiles.cuh"

namespace {

// An FP32 scale as a power of two, which BF16 can take exactly, times a mantissa. That is in [1, 2)
// unless the power had to be limited to keep every code within BF16's normal range.
struct SplitScale {
  float power, mantissa;
};

DEVICE SplitScale split_scale(const ExpandParams& p, int matrix, int row, int block) {
  const Scales& scales = p.block_scales;
  if (block * MX_TILE_COLUMNS >= p.tiling.columns) return {1, 1};
  const float scale = scales.first[matrix * scales.group_stride + row * scales.row_stride + block * scales.block_stride];
  const u32 exponent = bits_of(scale) & INFINITY_BITS;
  if (scale == 0 || exponent == INFINITY_BITS) return {scale, 1};
  const float power = clamp(float_of(exponent), 0x1p-117f, 0x1p118f);
  return {power, scale / power};
}

DEVICE i64 row_start(const Tiling& tiling, const Tile& tile, const Place& at) { return (i64(tile.matrix) * tiling.rows + at.row) * tiling.columns; }

constexpr int STEPS = MX_TILE_ROWS / 2;

}  // namespace

KERNEL(ROW_THREADS) nv_expand(const ExpandParams p) {
  SHARED uint4 scratch[ROW_WAVES][WAVE];
  pdl_launch_and_wait();
  const Tiling& tiling = p.tiling;
  for_each_wave_tile<MX_TILE_ROWS, MX_TILE_COLUMNS>(tiling, [&](const Tile& tile) {
    Piece pieces[STEPS] = {};
    float powers[STEPS] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Place at = place_in(tiling, tile, step);
      if (at.end == 0) continue;
      if (!p.block_scales.first) {
        pieces[step] = load_piece(p.codes, p.mx_scales, false, tile.matrix, at.row, at.column), powers[step] = 1;
        continue;
      }
      const int block = tile.column / MX_TILE_COLUMNS;
      const SplitScale own = split_scale(p, tile.matrix, at.row, block), next = split_scale(p, tile.matrix, at.row, block + 1);
      pieces[step] = {*reinterpret_cast<const Pack<1>*>(locate(p.codes, tile.matrix, at.row, at.column)), ONE_SCALE};
      powers[step] = own.power;
      const i64 line = i64(tile.matrix) * (tiling.columns / MX_TILE_COLUMNS) + block;
      if (at.column == tile.column) p.ratios[line * tiling.rows + at.row] = own.mantissa / next.mantissa;
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      Floats values = decode(pieces[step], false);
#pragma unroll
      for (float& value : values.of) value *= powers[step];
      const uint4 ordered = nv::to_decoded_order(values.of, p.order ? ORDER_FP4 : ORDER_FP8, scratch[wave_index()]);
      const Place at = place_in(tiling, tile, step);
      if (at.end > 0) *reinterpret_cast<uint4*>(p.out + sizeof(u16) * (row_start(tiling, tile, at) + at.column)) = ordered;
    }
  });
}

// Its rows are padded with zeros to whole tiles.
KERNEL(ROW_THREADS) nv_round(const ExpandParams p) {
  SHARED uint4 scratch[ROW_WAVES][WAVE];
  pdl_launch_and_wait();
  const int padded = ceil_div(p.tiling.columns, MX_TILE_COLUMNS) * MX_TILE_COLUMNS;
  for_each_wave_tile<MX_TILE_ROWS, MX_TILE_COLUMNS>(p.tiling, [&](const Tile& tile) {
    Matrices matrix = p.floats;
    matrix.address += tile.matrix * matrix.matrix_stride;
#pragma unroll 2
    for (int step = 0; step < STEPS; ++step) {
      const Place at = place_in(p.tiling, tile, step);
      const auto codes = [&] { return load_pack<1, true>(locate(p.codes, tile.matrix, at.row, 0), at.column, at.end); };
      const Floats values = matrix.address ? load_any(matrix, at.row, at.column, at.end) : decode({codes(), ONE_SCALE}, false);
      const uint4 ordered = nv::to_decoded_order(values.of, p.order, scratch[wave_index()]);
      if (at.end > 0) reinterpret_cast<uint4*>(p.out)[((i64(tile.matrix) * p.tiling.rows + at.row) * padded + at.column) / PACK] = ordered;
    }
  });
}

#if __CUDA_ARCH__ >= 900
KERNEL(ROW_THREADS) nv_reorder(const ExpandParams p) {
  pdl_launch_and_wait();
  for_each_wave_tile<MX_TILE_ROWS, MX_TILE_COLUMNS>(p.tiling, [&](const Tile& tile) {
    uint2 codes[STEPS] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Place at = place_in(p.tiling, tile, step);
      if (at.end > 0) codes[step] = *reinterpret_cast<const uint2*>(locate(p.codes, tile.matrix, at.row, at.column));
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Place at = place_in(p.tiling, tile, step);
      const nv::CodeRun run = nv::to_folded_order({codes[step], at.column});
      if (at.end > 0) *reinterpret_cast<uint2*>(p.out + row_start(p.tiling, tile, at) + run.column) = run.codes;
    }
  });
}
#endif
