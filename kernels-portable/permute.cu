// Copies rows to the places that sort.cu gave them. A wave reads part of a token once, and writes it
// for each slot; other waves zero the padding.
#include "tiles.cuh"

#include "params/permute.h"

namespace {

constexpr int PACKS = PERMUTE_COLUMNS / (WAVE * PACK);

DEVICE int column_of(const Tile& tile, int pack) { return tile.column + (pack * WAVE + lane_index()) * PACK; }

template <int BYTES, bool WIDE>
DEVICE void store_row(const PermuteParams& p, const Tile& tile, int row, const Pack<BYTES> (&packs)[PACKS]) {
  if (u32(row) >= u32(p.capacity)) return;
#pragma unroll
  for (int c = 0; c < PACKS; ++c)
    store_pack<BYTES, WIDE>(row_of(p.rows, row), column_of(tile, c), p.tiling.columns, packs[c]);
}

template <int BYTES, bool WIDE> DEVICE void copy_token(const PermuteParams& p, const Tile& tile) {
  Pack<BYTES> packs[PACKS];
#pragma unroll
  for (int c = 0; c < PACKS; ++c)
    packs[c] = load_pack<BYTES, WIDE>(row_of(p.hidden_states, tile.row), column_of(tile, c), p.tiling.columns);
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += WAVE) {
    const int count = smaller(p.top_k - first, WAVE);
    const int own_row = lane_index() < count ? p.slot_rows[tile.row * p.top_k + first + lane_index()] : -1;
#pragma unroll 1
    for (int slot = 0; slot < count; ++slot) store_row<BYTES, WIDE>(p, tile, wave_read(own_row, slot), packs);
  }
}

template <int BYTES, bool WIDE> DEVICE void zero_padding(const PermuteParams& p, const Tile& tile) {
  const int expert = (tile.row - p.tokens) / p.padders, padder = (tile.row - p.tokens) % p.padders;
  const int start = p.padded_offsets[expert], end = start + p.padded_sizes[expert];
  const int count = int(p.offsets[expert + 1] - p.offsets[expert]);
  const Pack<BYTES> zeros[PACKS] = {};
#pragma unroll 1
  for (int row = start + count + padder; row < end; row += p.padders) store_row<BYTES, WIDE>(p, tile, row, zeros);
}

template <int KIND, bool WIDE> DEVICE void permute(const PermuteParams& p) {
  pdl_launch_and_wait();
  for_each_wave_tile<1, PERMUTE_COLUMNS>(p.tiling, [&](const Tile& tile) {
    if (tile.row < p.tokens)
      copy_token<BYTES_OF<KIND>, WIDE>(p, tile);
    else
      zero_padding<BYTES_OF<KIND>, WIDE>(p, tile);
  });
}

}  // namespace

TYPED_KERNELS(permute, PermuteParams, 6)
