// One block of an MX format: where it lies, and how it is encoded. A lane holds 8 elements, and four
// lanes share a scale.
#pragma once

#include "packs.cuh"

#include "params/mx_convert.h"

constexpr int MX_BLOCK = 32;
constexpr u32 ONE_SCALE = 127, NAN_SCALE = 0xFF;

// A lane's codes, of which FP4 fills the first word, and their block's scale.
struct Piece {
  Pack<1> codes;
  u32 scale;
};

// The twin of `Plane::locate`.
DEVICE u8* locate(const MxPlane& plane, int matrix, int row, int byte) {
  const int down = row & (plane.tile_rows - 1), along = byte & (plane.tile_bytes - 1);
  return plane.address + matrix * plane.matrix_stride + (row - down) * plane.row_stride +
         i64(byte - along) * plane.tile_rows + down * plane.tile_bytes + along;
}

DEVICE Piece load_piece(const MxPlane& codes, const MxPlane& scales, bool fp4, int matrix, int row, int column) {
  Piece piece = {{}, *locate(scales, matrix, row, column / MX_BLOCK)};
  const u8* first = locate(codes, matrix, row, column >> fp4);
  if (fp4)
    piece.codes.words[0] = *reinterpret_cast<const u32*>(first);
  else
    piece.codes = *reinterpret_cast<const Pack<1>*>(first);
  return piece;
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
DEVICE Piece encode(Floats values, bool fp4, u32 scale_offset) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < PACK; ++i) largest = larger(largest, bits_of(values.of[i]) & ~SIGN_BIT);
  largest = wave_max<MX_BLOCK / PACK>(largest);
  if (largest >= INFINITY_BITS) return {{}, NAN_SCALE};
  Piece piece = {{}, (larger(largest, scale_offset) - scale_offset) >> 23};
  const float inverse = float_of((2 * ONE_SCALE - piece.scale) << 23);
#pragma unroll
  for (int i = 0; i < PACK; i += 2) {
    const float first = clamp(values.of[i] * inverse, -448.0f, 448.0f);
    const float second = clamp(values.of[i + 1] * inverse, -448.0f, 448.0f);
    if (fp4)
      piece.codes.words[0] |= (e2m1_code(first) | e2m1_code(second) << 4) << 4 * i;
    else
      piece.codes.words[i / 4] |= u32(round_to_e4m3(first, second)) << i % 4 * 8;
  }
  return piece;
}

DEVICE Floats decode(Piece piece, bool fp4) {
  // The smallest scale is a subnormal float.
  const u32 scale = piece.scale == NAN_SCALE ? NAN_BITS : larger(piece.scale << 23, 1u << 22);
  Floats values;
#pragma unroll
  for (int i = 0; i < PACK; i += 2) {
    if (fp4) {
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
