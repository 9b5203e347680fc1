// Conversion to and from block-scaled E4M3. Each element is read once and kept in registers.
#include "fp8_codes.cuh"
#include "tiles.cuh"

#include "params/quantize.h"

namespace {

using Params = ConversionParams;

static_assert(SCALE_BLOCK == HALF_WAVE * PACK);

// The scale of one element.
DEVICE float& scale_at(const Params& p, int matrix, int row, int column) {
  return p.scales[matrix * p.scale_strides[0] + (row >> p.block_shifts[0]) * p.scale_strides[1] +
                  (column >> p.block_shifts[1]) * p.scale_strides[2]];
}

template <int KIND, bool WIDE> DEVICE Pack<BYTES_OF<KIND>> load_floats(const Params& p, const Tile& tile, int step) {
  const Place at = place_in(p.tiling, tile, step);
  return load_pack<BYTES_OF<KIND>, WIDE>(row_of(p.floats, at.row, tile.matrix), at.column, at.end);
}

template <bool WIDE> DEVICE void store_codes(const Params& p, const Tile& tile, int step, Pack<1> codes) {
  const Place at = place_in(p.tiling, tile, step);
  store_pack<1, WIDE>(row_of(p.codes, at.row, tile.matrix), at.column, at.end, codes);
}

template <int KIND, bool WIDE> DEVICE void quantize_row(const Params& p) {
  constexpr int STEPS = CONVERSION_ROWS / 2;
  pdl_launch_and_wait();
  for_each_wave_tile<CONVERSION_ROWS, SCALE_BLOCK>(p.tiling, [&](const Tile& tile) {
    Pack<BYTES_OF<KIND>> packs[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) packs[step] = load_floats<KIND, WIDE>(p, tile, step);

    // Lane `step` of each half wave does the two divisions for that step's row.
    const int own_step = lane_index() % HALF_WAVE;
    u32 own_largest = 0;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Floats values = widen<KIND>(packs[step]);
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < PACK; ++i) largest = larger(largest, magnitude_bits(values.of[i]));
      largest = wave_max<HALF_WAVE>(largest);
      if (step == own_step % STEPS) own_largest = largest;
    }
    const float scale = scale_for(own_largest, p.power_of_two), own_inverse = 1 / scale;
    const Place own = place_in(p.tiling, tile, own_step);
    if (own_step < STEPS && own.end > 0) scale_at(p, tile.matrix, own.row, tile.column) = scale;

#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const float inverse[1] = {wave_read(own_inverse, lane_index() - own_step + step)};
      store_codes<WIDE>(p, tile, step, encode(widen<KIND>(packs[step]), inverse));
    }
  });
}

// A block takes a square tile, which has one scale, or one for each column.
template <int KIND, bool WIDE, bool PER_COLUMN> DEVICE void quantize_square(const Params& p) {
  constexpr int STEPS = SCALE_BLOCK / ROW_WAVES / 2;
  constexpr int SCALES = PER_COLUMN ? SCALE_BLOCK : 1, OWN = PER_COLUMN ? PACK : 1;
  SHARED u32 largest_of_wave[ROW_WAVES][SCALES];
  SHARED float inverse_of[SCALES];
  pdl_launch_and_wait();
  for_each_tile<SCALE_BLOCK, SCALE_BLOCK>(p.tiling, block_index(), block_count(), [&](const Tile& tile) {
    const int first_step = wave_index() * STEPS, first_scale = lane_index() * PACK % SCALES;
    Pack<BYTES_OF<KIND>> packs[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) packs[step] = load_floats<KIND, WIDE>(p, tile, first_step + step);

    u32 largest[OWN] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Floats values = widen<KIND>(packs[step]);
#pragma unroll
      for (int i = 0; i < PACK; ++i) largest[i % OWN] = larger(largest[i % OWN], magnitude_bits(values.of[i]));
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const u32 of_wave = PER_COLUMN ? larger(largest[i], wave_read(largest[i], lane_index() ^ HALF_WAVE))
                                     : wave_max(largest[i]);
      if (lane_index() * OWN < SCALES) largest_of_wave[wave_index()][first_scale + i] = of_wave;
    }
    sync_block();

    if (const int own = thread_index(); own < SCALES) {
      u32 of_block = 0;
#pragma unroll
      for (int wave = 0; wave < ROW_WAVES; ++wave) of_block = larger(of_block, largest_of_wave[wave][own]);
      const float scale = scale_for(of_block, p.power_of_two);
      inverse_of[own] = 1 / scale;
      if (tile.column + own < p.tiling.columns) scale_at(p, tile.matrix, tile.row, tile.column + own) = scale;
    }
    sync_block();

    float inverses[OWN];
#pragma unroll
    for (int i = 0; i < OWN; ++i) inverses[i] = inverse_of[first_scale + i];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      store_codes<WIDE>(p, tile, first_step + step, encode(widen<KIND>(packs[step]), inverses));
  });
}

template <int KIND, bool WIDE> DEVICE void quantize_column(const Params& p) { quantize_square<KIND, WIDE, true>(p); }
template <int KIND, bool WIDE> DEVICE void quantize_tile(const Params& p) { quantize_square<KIND, WIDE, false>(p); }

// Scales vary along the columns of a wave's tile or along its rows, never both.
template <int KIND, bool WIDE, bool PER_COLUMN> DEVICE void dequantize_tile(const Params& p, const Tile& tile) {
  constexpr int STEPS = CONVERSION_ROWS / 2;
  Pack<1> codes[STEPS];
  float scales[PER_COLUMN ? PACK : STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const Place at = place_in(p.tiling, tile, step);
    codes[step] = load_pack<1, WIDE>(row_of(p.codes, at.row, tile.matrix), at.column, at.end);
    if constexpr (!PER_COLUMN) scales[step] = scale_at(p, tile.matrix, smaller(at.row, tile.valid_rows - 1), tile.column);
  }
  if constexpr (PER_COLUMN) {
    const int column = place_in(p.tiling, tile, 0).column;
#pragma unroll
    for (int i = 0; i < PACK; ++i) scales[i] = scale_at(p, tile.matrix, tile.row, smaller(column + i, p.tiling.columns - 1));
  }
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    Floats values;
#pragma unroll
    for (int i = 0; i < PACK; i += 2) widen_e4m3(u16(codes[step].words[i / 4] >> i % 4 * 8), values.of[i], values.of[i + 1]);
#pragma unroll
    for (int i = 0; i < PACK; ++i) values.of[i] *= scales[PER_COLUMN ? i : step];
    const Place at = place_in(p.tiling, tile, step);
    store_pack<BYTES_OF<KIND>, WIDE>(row_of(p.floats, at.row, tile.matrix), at.column, at.end, round_to<KIND>(values));
  }
}

template <int KIND, bool WIDE> DEVICE void dequantize(const Params& p) {
  pdl_launch_and_wait();
  for_each_wave_tile<CONVERSION_ROWS, SCALE_BLOCK>(p.tiling, [&](const Tile& tile) {
    if (p.block_shifts[1] == 0)
      dequantize_tile<KIND, WIDE, true>(p, tile);
    else
      dequantize_tile<KIND, WIDE, false>(p, tile);
  });
}

}  // namespace

TYPED_KERNELS(quantize_row, ConversionParams, 4)
TYPED_KERNELS(quantize_column, ConversionParams, 3)
TYPED_KERNELS(quantize_tile, ConversionParams, 3)
TYPED_KERNELS(dequantize, ConversionParams, 4)
