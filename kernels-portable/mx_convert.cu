// Quantize, dequantize and shuffle for the MX formats. A lane holds 8 elements, and four lanes share
// a scale. The tiling covers the output's padding, which is written like any other block.
#include "tiles.cuh"

#include "params/mx_convert.h"

namespace {

using Params = MxConvertParams;

constexpr int BLOCK = 32, STEPS = MX_TILE_ROWS / 2;
constexpr u32 ONE_SCALE = 127, NAN_SCALE = 0xFF;

static_assert(MX_TILE_COLUMNS == HALF_WAVE * PACK);

// A lane's codes, of which FP4 fills the first word, and their block's scale.
struct Piece {
  Pack<1> codes;
  u32 scale;
};

DEVICE Piece padding() { return {{}, ONE_SCALE}; }

// The twin of `Plane::locate`.
DEVICE u8* locate(const MxPlane& plane, int matrix, int row, int byte) {
  const int down = row & (plane.tile_rows - 1), along = byte & (plane.tile_bytes - 1);
  return plane.address + matrix * plane.matrix_stride + (row - down) * plane.row_stride +
         i64(byte - along) * plane.tile_rows + down * plane.tile_bytes + along;
}

DEVICE bool holds_data(const Params& p, Place at) {
  return at.row < p.rows && at.column < smaller(at.end, p.columns);
}

DEVICE Piece load_piece(const Params& p, int matrix, Place at) {
  Piece piece = padding();
  if (!holds_data(p, at)) return piece;
  const u8* codes = locate(p.from_codes, matrix, at.row, at.column >> p.fp4);
  if (p.fp4)
    piece.codes.words[0] = *reinterpret_cast<const u32*>(codes);
  else
    piece.codes = *reinterpret_cast<const Pack<1>*>(codes);
  piece.scale = *locate(p.from_scales, matrix, at.row, at.column / BLOCK);
  return piece;
}

DEVICE void store_piece(const Params& p, int matrix, Place at, Piece piece) {
  if (at.column >= at.end) return;
  if (at.column % BLOCK == 0) *locate(p.to_scales, matrix, at.row, at.column / BLOCK) = piece.scale;
  if (at.row >= p.to_codes.rows) return;
  u8* codes = locate(p.to_codes, matrix, at.row, at.column >> p.fp4);
  if (p.fp4)
    *reinterpret_cast<u32*>(codes) = piece.codes.words[0];
  else
    *reinterpret_cast<Pack<1>*>(codes) = piece.codes;
}

// Counts the midpoints that a value has passed. A tie passes only those below an even code.
DEVICE u32 e2m1_code(float value) {
  const float x = float_of(bits_of(value) & ~SIGN_BIT);
  const u32 magnitude = (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5);
  return bits_of(value) >> 31 << 3 | magnitude;
}

DEVICE float e2m1_value(u32 code) {
  const u32 magnitude = code & 7, half = bits_of(0.5f);
  return float_of((magnitude < 2 ? magnitude * half : half + (magnitude << 22)) | (code & 8) << 28);
}

// The twin of `mx_block::quantize`.
DEVICE Piece encode(const Params& p, Floats values) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < PACK; ++i) largest = larger(largest, bits_of(values.of[i]) & ~SIGN_BIT);
  largest = wave_max<BLOCK / PACK>(largest);
  if (largest >= INFINITY_BITS) return {{}, NAN_SCALE};
  Piece piece = {{}, (larger(largest, p.scale_offset) - p.scale_offset) >> 23};
  const float inverse = float_of((2 * ONE_SCALE - piece.scale) << 23);
#pragma unroll
  for (int i = 0; i < PACK; i += 2) {
    const float first = clamp(values.of[i] * inverse, -448.0f, 448.0f);
    const float second = clamp(values.of[i + 1] * inverse, -448.0f, 448.0f);
    if (p.fp4)
      piece.codes.words[0] |= (e2m1_code(first) | e2m1_code(second) << 4) << 4 * i;
    else
      piece.codes.words[i / 4] |= u32(round_to_e4m3(first, second)) << i % 4 * 8;
  }
  return piece;
}

DEVICE Floats decode(const Params& p, Piece piece) {
  // The smallest scale is a subnormal float.
  const u32 scale = piece.scale == NAN_SCALE ? NAN_BITS : larger(piece.scale << 23, 1u << 22);
  Floats values;
#pragma unroll
  for (int i = 0; i < PACK; i += 2) {
    if (p.fp4) {
      values.of[i] = e2m1_value(piece.codes.words[0] >> 4 * i);
      values.of[i + 1] = e2m1_value(piece.codes.words[0] >> (4 * i + 4));
    } else {
      widen_e4m3(u16(piece.codes.words[i / 4] >> i % 4 * 8), values.of[i], values.of[i + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < PACK; ++i) values.of[i] *= float_of(scale);
  return values;
}

// Issues all of a tile's loads before its first store.
template <class Load, class Store> DEVICE void convert(const Params& p, Load load, Store store) {
  await_predecessor();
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
    Piece piece = encode(p, widen<KIND>(pack));
    if (!holds_data(p, at)) piece.scale = ONE_SCALE;
    store_piece(p, matrix, at, piece);
  });
}

template <int KIND, bool WIDE> DEVICE void mx_dequantize(const Params& p) {
  const auto load = [&](int matrix, Place at) { return load_piece(p, matrix, at); };
  convert(p, load, [&](int matrix, Place at, Piece piece) {
    u8* row = row_of(p.floats, at.row, matrix);
    store_pack<BYTES_OF<KIND>, WIDE>(row, at.column, at.end, round_to<KIND>(decode(p, piece)));
  });
}

}  // namespace

TYPED_KERNELS(mx_quantize, MxConvertParams, 4)
TYPED_KERNELS(mx_dequantize, MxConvertParams, 4)

KERNEL(ROW_THREADS) mx_shuffle(const MxConvertParams p) {
  const auto load = [&](int matrix, Place at) { return load_piece(p, matrix, at); };
  convert(p, load, [&](int matrix, Place at, Piece piece) { store_piece(p, matrix, at, piece); });
}
