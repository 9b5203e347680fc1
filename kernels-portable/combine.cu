// The weighted sum of each token's rows. A wave takes some columns of one token.
#include "tiles.cuh"

#include "params/combine.h"

namespace {

constexpr int PACKS = COMBINE_COLUMNS / (WAVE * PACK);
constexpr int SLOTS_IN_FLIGHT = 4;

DEVICE int column_of(const Tile& tile, int pack) { return tile.column + (pack * WAVE + lane_index()) * PACK; }

// Adds up to SLOTS_IN_FLIGHT of the token's slots, from its `first` on.
template <int KIND, bool WIDE, bool BIASED>
DEVICE void add_slots(const CombineParams& p, const Tile& tile, int first, Floats (&sums)[PACKS]) {
  int rows[SLOTS_IN_FLIGHT];
  float weights[SLOTS_IN_FLIGHT];
#pragma unroll
  for (int s = 0; s < SLOTS_IN_FLIGHT; ++s) {
    const int slot = tile.row * p.top_k + first + s;
    rows[s] = first + s < p.top_k ? p.slot_rows[slot] : -1;
    weights[s] = first + s < p.top_k ? p.weights[slot] : 0;
  }
  Pack<BYTES_OF<KIND>> packs[SLOTS_IN_FLIGHT][PACKS];
  int experts[SLOTS_IN_FLIGHT];
#pragma unroll
  for (int s = 0; s < SLOTS_IN_FLIGHT; ++s) {
    // A dropped slot reads nothing, and adds zero times zero.
    const bool kept = u32(rows[s]) < u32(p.capacity);
    if (!kept) weights[s] = 0;
    experts[s] = BIASED && kept ? p.row_experts[rows[s]] : -1;
    const u8* row = row_of(p.rows, kept ? rows[s] : 0);
#pragma unroll
    for (int c = 0; c < PACKS; ++c)
      packs[s][c] = load_pack<BYTES_OF<KIND>, WIDE>(row, column_of(tile, c), kept ? p.tiling.columns : 0);
  }
#pragma unroll
  for (int s = 0; s < SLOTS_IN_FLIGHT; ++s) {
#pragma unroll
    for (int c = 0; c < PACKS; ++c) {
      Floats values = widen<KIND>(packs[s][c]);
      if (BIASED && u32(experts[s]) < u32(p.experts))
        add_to(values, load_any(p.bias, experts[s], column_of(tile, c), p.tiling.columns));
#pragma unroll
      for (int i = 0; i < PACK; ++i) sums[c].of[i] = multiply_add(weights[s], values.of[i], sums[c].of[i]);
    }
  }
}

template <int KIND, bool WIDE, bool BIASED> DEVICE void combine_tiles(const CombineParams& p) {
  const int columns = p.tiling.columns;
  pdl_launch_and_wait();
  for_each_wave_tile<1, COMBINE_COLUMNS>(p.tiling, [&](const Tile& tile) {
    Pack<BYTES_OF<KIND>> addend[PACKS] = {};
    if (p.addend.address) {
#pragma unroll
      for (int c = 0; c < PACKS; ++c)
        addend[c] = load_pack<BYTES_OF<KIND>, WIDE>(row_of(p.addend, tile.row), column_of(tile, c), columns);
    }
    Floats sums[PACKS] = {};
#pragma unroll 1
    for (int first = 0; first < p.top_k; first += SLOTS_IN_FLIGHT) add_slots<KIND, WIDE, BIASED>(p, tile, first, sums);
    const float weight = p.addend_weights ? p.addend_weights[tile.row] : 1;
#pragma unroll
    for (int c = 0; c < PACKS; ++c) {
      const Floats values = widen<KIND>(addend[c]);
#pragma unroll
      for (int i = 0; i < PACK; ++i) sums[c].of[i] = multiply_add(weight, values.of[i], sums[c].of[i]);
      store_any<WIDE>(p.out, tile.row, column_of(tile, c), columns, sums[c]);
    }
  });
}

template <int KIND, bool WIDE> DEVICE void combine_plain(const CombineParams& p) { combine_tiles<KIND, WIDE, false>(p); }
template <int KIND, bool WIDE> DEVICE void combine_biased(const CombineParams& p) { combine_tiles<KIND, WIDE, true>(p); }

}  // namespace

TYPED_KERNELS(combine_plain, CombineParams, 3)
TYPED_KERNELS(combine_biased, CombineParams, 2)
