// Loading and storing PACK adjacent elements of a row. With WIDE a pack is whole and aligned, and
// takes accesses of up to 16 bytes; without, it goes element by element and may be cut short.
#pragma once

#include "common.cuh"
#include "params/rows.h"

template <int BYTES> struct alignas(BYTES == 1 ? 8 : 16) Pack {
  u32 words[PACK * BYTES / 4];
};

struct Floats {
  float of[PACK];
};

template <int KIND> constexpr int BYTES_OF = KIND == KIND_F32 ? 4 : 2;

template <int BYTES> struct Unsigned { using Type = u32; };
template <> struct Unsigned<2> { using Type = u16; };
template <> struct Unsigned<1> { using Type = u8; };

DEVICE u8* row_of(const Matrices& m, int row, int matrix = 0) {
  return m.address + matrix * m.matrix_stride + row * m.row_stride;
}

DEVICE i64 integer_at(const Integers& values, int index) {
  return values.bytes_each == 8 ? reinterpret_cast<const i64*>(values.address)[index]
                                : reinterpret_cast<const i32*>(values.address)[index];
}

// Elements from `end` on are not read, and are zero. So an `end` of 0 skips a row.
template <int BYTES, bool WIDE> DEVICE Pack<BYTES> load_pack(const u8* row, int column, int end) {
  const auto* first = reinterpret_cast<const typename Unsigned<BYTES>::Type*>(row) + column;
  Pack<BYTES> pack = {};
  if constexpr (WIDE) {
    if (column < end) pack = *reinterpret_cast<const Pack<BYTES>*>(first);
  } else {
#pragma unroll
    for (int i = 0; i < PACK; ++i)
      if (column + i < end) pack.words[i * BYTES / 4] |= u32(first[i]) << (i * BYTES % 4 * 8);
  }
  return pack;
}

template <int BYTES, bool WIDE> DEVICE void store_pack(u8* row, int column, int end, Pack<BYTES> pack) {
  auto* first = reinterpret_cast<typename Unsigned<BYTES>::Type*>(row) + column;
  if constexpr (WIDE) {
    if (column < end) *reinterpret_cast<Pack<BYTES>*>(first) = pack;
  } else {
#pragma unroll
    for (int i = 0; i < PACK; ++i)
      if (column + i < end) first[i] = pack.words[i * BYTES / 4] >> (i * BYTES % 4 * 8);
  }
}

template <int KIND> DEVICE Floats widen(Pack<BYTES_OF<KIND>> pack) {
  Floats values;
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const u32 word = pack.words[i * BYTES_OF<KIND> / 4];
    if constexpr (KIND == KIND_F32) values.of[i] = float_of(word);
    if constexpr (KIND == KIND_F16) values.of[i] = widen_f16(u16(word >> i % 2 * 16));
    if constexpr (KIND == KIND_BF16) values.of[i] = float_of(i % 2 ? word & 0xFFFF0000 : word << 16);
  }
  return values;
}

template <int KIND> DEVICE Pack<BYTES_OF<KIND>> round_to(Floats values) {
  Pack<BYTES_OF<KIND>> pack;
#pragma unroll
  for (int i = 0; i < PACK * BYTES_OF<KIND> / 4; ++i) {
    if constexpr (KIND == KIND_F32) pack.words[i] = bits_of(values.of[i]);
    if constexpr (KIND == KIND_F16) pack.words[i] = round_to_f16(values.of[2 * i], values.of[2 * i + 1]);
    if constexpr (KIND == KIND_BF16) pack.words[i] = round_to_bf16(values.of[2 * i], values.of[2 * i + 1]);
  }
  return pack;
}

// For operands whose type and alignment the kernel was not compiled for. Loads do not overlap.
DEVICE Floats load_any(const Matrices& m, int row, int column, int end) {
  const u8* at = row_of(m, row);
  if (m.kind == KIND_F32)
    return widen<KIND_F32>(m.wide ? load_pack<4, true>(at, column, end) : load_pack<4, false>(at, column, end));
  const Pack<2> pack = m.wide ? load_pack<2, true>(at, column, end) : load_pack<2, false>(at, column, end);
  return m.kind == KIND_F16 ? widen<KIND_F16>(pack) : widen<KIND_BF16>(pack);
}

template <bool WIDE> DEVICE void store_any(const Matrices& m, int row, int column, int end, Floats values) {
  u8* at = row_of(m, row);
  if (m.kind == KIND_F32) return store_pack<4, WIDE>(at, column, end, round_to<KIND_F32>(values));
  store_pack<2, WIDE>(at, column, end, m.kind == KIND_F16 ? round_to<KIND_F16>(values) : round_to<KIND_BF16>(values));
}

DEVICE void add_to(Floats& sums, Floats values) {
#pragma unroll
  for (int i = 0; i < PACK; ++i) sums.of[i] += values.of[i];
}

// Stamps out `<name>_<type>_<wide|narrow>` for a `template <int KIND, bool WIDE>` function. `blocks` of
// the wide 16-bit kernels fit a multiprocessor; the others need more registers.
#define TYPED_KERNEL(name, Params, type, KIND, blocks)                                            \
  RESIDENT_KERNEL(ROW_THREADS, blocks) name##_##type##_wide(const Params p) { name<KIND, true>(p); } \
  RESIDENT_KERNEL(ROW_THREADS, 1) name##_##type##_narrow(const Params p) { name<KIND, false>(p); }
#define TYPED_KERNELS(name, Params, blocks)            \
  TYPED_KERNEL(name, Params, bf16, KIND_BF16, blocks)  \
  TYPED_KERNEL(name, Params, f16, KIND_F16, blocks)    \
  TYPED_KERNEL(name, Params, f32, KIND_F32, blocks / 2)
