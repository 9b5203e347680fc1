// Quantize, dequantize and shuffle for the MX formats. The tiling covers the output's padding, which
// is written like any other block.
#include "mx_block.cuh"
#include "tiles.cuh"

namespace {

using Params = MxConvertParams;

constexpr int STEPS = MX_TILE_ROWS / 2;

static_assert(MX_TILE_COLUMNS == HALF_WAVE * PACK);

DEVICE Piece padding() { return {{}, ONE_SCALE}; }

DEVICE bool holds_data(const Params& p, Place at) {
  return at.row < p.rows && at.column < smaller(at.end, p.columns);
}

DEVICE Piece load_piece(const Params& p, int matrix, Place at) {
  return holds_data(p, at) ? ::load_piece(p.from_codes, p.from_scales, p.fp4, matrix, at.row, at.column) : padding();
}

DEVICE void store_piece(const Params& p, int matrix, Place at, Piece piece) {
  if (at.column >= at.end) return;
  if (at.column % MX_BLOCK == 0) *locate(p.to_scales, matrix, at.row, at.column / MX_BLOCK) = piece.scale;
  if (at.row >= p.to_codes.rows) return;
  u8* codes = locate(p.to_codes, matrix, at.row, at.column >> p.fp4);
  if (p.fp4)
    *reinterpret_cast<u32*>(codes) = piece.codes.words[0];
  else
    *reinterpret_cast<Pack<1>*>(codes) = piece.codes;
}

// Issues all of a tile's loads before its first store.
template <class Load, class Store> DEVICE void convert(const Params& p, Load load, Store store) {
  pdl_launch_and_wait();
  for_each_wave_tile<MX_TILE_ROWS, MX_TILE_COLUMNS>(p.tiling, [&](const Tile& tile) {
    decltype(load(0, Place{})) loaded[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) loaded[step] = load(tile.matrix, place_in(p.tiling, tile, step));
#pragma unroll
    for (int step = 0; step < STEPS; ++step) store(tile.matrix, place_in(p.tiling, tile, step), loaded[step]);
  });
}

template <int KIND, bool WIDE> DEVICE void mx_quantize(const Params& p) {
  const auto load = [&](int matrix, Place at) {
    const int end = holds_data(p, at) ? p.columns : 0;
    return load_pack<BYTES_OF<KIND>, WIDE>(row_of(p.floats, at.row, matrix), at.column, end);
  };
  convert(p, load, [&](int matrix, Place at, Pack<BYTES_OF<KIND>> pack) {
    Piece piece = encode(widen<KIND>(pack), p.fp4, p.scale_offset);
    if (!holds_data(p, at)) piece.scale = ONE_SCALE;
    store_piece(p, matrix, at, piece);
  });
}

template <int KIND, bool WIDE> DEVICE void mx_dequantize(const Params& p) {
  const auto load = [&](int matrix, Place at) { return load_piece(p, matrix, at); };
  convert(p, load, [&](int matrix, Place at, Piece piece) {
    u8* row = row_of(p.floats, at.row, matrix);
    store_pack<BYTES_OF<KIND>, WIDE>(row, at.column, at.end, round_to<KIND>(decode(piece, p.fp4)));
  });
}

}  // namespace

TYPED_KERNELS(mx_quantize, MxConvertParams, 4)
TYPED_KERNELS(mx_dequantize, MxConvertParams, 4)

KERNEL(ROW_THREADS) mx_shuffle(const MxConvertParams p) {
  const auto load = [&](int matrix, Place at) { return load_piece(p, matrix, at); };
  convert(p, load, [&](int matrix, Place at, Piece piece) { store_piece(p, matrix, at, piece); });
}
