// The FP8 operands of the backward pass's GEMMs. A block takes a square of 128x128 values, and each
// thread keeps 8x8 of them in registers, so that it has whole packs along both axes.
#include "backward.cuh"
#include "fp8_codes.cuh"
#include "mx_block.cuh"

namespace {

constexpr int SIDE = SQUARE / PACK;
static_assert(SIDE == HALF_WAVE && SIDE * SIDE == ROW_THREADS);

// Which of the square's 16x16 patches a thread has.
DEVICE int patch_down() { return thread_index() / SIDE; }
DEVICE int patch_along() { return thread_index() % SIDE; }

struct Patch {
  Floats rows[PACK];

  DEVICE Floats column(int index) const {
    Floats values;
#pragma unroll
    for (int i = 0; i < PACK; ++i) values.of[i] = rows[i].of[index];
    return values;
  }
};

DEVICE u32 largest_of(const Floats& values) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < PACK; ++i) largest = larger(largest, magnitude_bits(values.of[i]));
  return largest;
}

DEVICE Pack<1> encode_by(Floats values, float inverse) {
  const float inverses[1] = {inverse};
  return encode(values, inverses);
}

DEVICE float& scale_at(const Fp8Matrices& m, int matrix, int row, int column) {
  return m.scales[matrix * m.scale_strides[0] + row * m.scale_strides[1] + column * m.scale_strides[2]];
}

// A square's codes by column, so that half a wave can store a whole line. The XOR spreads both the
// writes and the reads over the banks.
struct Staging {
  // The halves of a pack lie apart, since early gfx1250 chips must not pair 8-byte accesses.
  u32 words[2][SQUARE][SIDE];

  DEVICE void put(int column, Pack<1> codes) {
#pragma unroll
    for (int half = 0; half < 2; ++half) words[half][patch_along() * PACK + column][patch_down() ^ patch_along()] = codes.words[half];
  }

  // The square's columns become rows of `out`, of which this many rows and columns exist.
  DEVICE void store(u8* out, i64 row_stride, int rows, int columns) {
    sync_block();
#pragma unroll
    for (int row = patch_down(); row < SQUARE; row += SIDE) {
      const int at = patch_along() ^ row / PACK;
      store_pack<1, true>(out + row * row_stride, patch_along() * PACK, row < rows ? columns : 0, {words[0][row][at], words[1][row][at]});
    }
    sync_block();
  }
};

DEVICE Floats rounded_to(int kind, Floats values) {
  if (kind == KIND_F32) return values;
  return kind == KIND_F16 ? widen<KIND_F16>(round_to<KIND_F16>(values)) : widen<KIND_BF16>(round_to<KIND_BF16>(values));
}

// USUAL is for BF16 in aligned packs, whose loads then overlap.
template <bool USUAL> DEVICE Patch load_sorted(const SortedFloats& source, int first_row, int column) {
  // Each of 8 lanes looks up one of the patch's rows.
  const Term own = term_of(source, first_row + lane_index() % PACK);
  const auto lane_of = [](int row) { return lane_index() / PACK * PACK + row; };
  Patch patch;
  Pack<2> packs[PACK];
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const int row = wave_read(own.row, lane_of(i)), end = row < 0 ? 0 : source.columns;
    if constexpr (USUAL)
      packs[i] = load_pack<2, true>(row_of(source.floats, row), column, end);
    else
      patch.rows[i] = load_any(source.floats, row, column, end);
  }
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    if constexpr (USUAL) patch.rows[i] = widen<KIND_BF16>(packs[i]);
    if (!source.weights) continue;
    const float factor = wave_read(own.factor, lane_of(i));
#pragma unroll
    for (int j = 0; j < PACK; ++j) patch.rows[i].of[j] *= column < source.columns ? factor : 0;
    patch.rows[i] = rounded_to(USUAL ? KIND_BF16 : source.floats.kind, patch.rows[i]);
  }
  return patch;
}

DEVICE void store_rows(const GatherParams& p, const Patch& patch, int first_row, int column) {
  const int rows = p.source.order.rows, own = lane_index() % PACK;
  u32 own_largest = 0;
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const u32 largest = wave_max<SIDE>(largest_of(patch.rows[i]));
    if (i == own) own_largest = largest;
  }
  const float scale = scale_for(own_largest, p.power_of_two), inverse = 1 / scale;
  if (patch_along() < PACK && first_row + own < rows) scale_at(p.rows, 0, first_row + own, column / SQUARE) = scale;
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const Pack<1> codes = encode_by(patch.rows[i], wave_read(inverse, lane_index() - own + i));
    store_pack<1, true>(row_of(p.rows.codes, first_row + i), column, first_row + i < rows ? p.rows.columns : 0, codes);
  }
}

struct alignas(16) ColumnScales {
  u32 largest[ROW_WAVES][SQUARE];
  float inverses[SQUARE];
};

// Each expert's rows are a transposed matrix of their own.
DEVICE void store_columns(const GatherParams& p, const Patch& patch, int row, int column, ColumnScales& scales,
                          Staging& staging) {
  const SlotOrder& order = p.source.order;
  const int expert = order.row_experts[row], width = p.source.columns;
  if (!is_below(expert, order.experts)) return;
  const i64 first = order.first_rows[expert], count = order.row_counts[expert];
  if (first < 0 || first > row || first + count < row + SQUARE || first + count > order.rows || (first | count) % SQUARE) return;

#pragma unroll
  for (int j = 0; j < PACK; ++j) {
    const u32 own = largest_of(patch.column(j)), both = larger(own, wave_read(own, lane_index() ^ SIDE));
    if (lane_index() < SIDE) scales.largest[wave_index()][patch_along() * PACK + j] = both;
  }
  sync_block();
  if (const int own = thread_index(); own < SQUARE) {
    u32 largest = 0;
#pragma unroll
    for (int wave = 0; wave < ROW_WAVES; ++wave) largest = larger(largest, scales.largest[wave][own]);
    const float scale = scale_for(largest, p.power_of_two);
    scales.inverses[own] = 1 / scale;
    if (column + own < width) scale_at(p.columns, 0, column + own, row / SQUARE) = scale;
  }
  sync_block();
#pragma unroll
  for (int j = 0; j < PACK; ++j) staging.put(j, encode_by(patch.column(j), scales.inverses[patch_along() * PACK + j]));
  staging.store(p.columns.codes.address + width * first + column * count + (row - first), count, width - column, SQUARE);
}

template <bool USUAL> DEVICE void gather(const GatherParams& p) {
  SHARED ColumnScales scales;
  SHARED Staging staging;
  pdl_launch_and_wait();
  const SortedFloats& source = p.source;
  const int across = ceil_div(source.columns, SQUARE), rows = source.order.rows;
  for (i64 index = block_index(); index < i64(ceil_div(rows, SQUARE)) * across; index += block_count()) {
    const int row = int(index / across) * SQUARE, column = int(index % across) * SQUARE;
    if (!is_below(source.order.row_slots[row], source.order.slots)) continue;
    const int own_row = row + patch_down() * PACK, own_column = column + patch_along() * PACK;
    const Patch patch = load_sorted<USUAL>(source, own_row, own_column);
    if (p.floats.address) {
#pragma unroll
      for (int i = 0; i < PACK; ++i)
        store_any<true>(p.floats, own_row + i, own_column, own_row + i < rows ? source.columns : 0, patch.rows[i]);
    }
    if (p.rows.codes.address) store_rows(p, patch, own_row, own_column);
    if (p.columns.codes.address) store_columns(p, patch, row, column, scales, staging);
  }
}

using Transpose = TransposeWeightParams;

DEVICE float group_scale(const Transpose& p, int expert, int row, int group) {
  if (!p.scales.address) return 1;
  const u8* at = locate(p.scales, expert, row, group * (p.scale_kind < 0 ? 1 : p.scale_kind == KIND_F32 ? 4 : 2));
  if (p.scale_kind == KIND_F32) return *reinterpret_cast<const float*>(at);
  if (p.scale_kind == KIND_F16) return widen_f16(*reinterpret_cast<const u16*>(at));
  if (p.scale_kind == KIND_BF16) return float_of(u32(*reinterpret_cast<const u16*>(at)) << 16);
  if (p.scale_kind == SCALES_E8M0) return float_of(*at == NAN_SCALE ? NAN_BITS : larger(u32(*at) << 23, 1u << 22));
  float scale, unused;
  widen_e4m3(*at, scale, unused);
  return scale;
}

DEVICE Floats load_weights(const Transpose& p, int expert, int row, int column) {
  Floats values = {};
  if (row >= p.outputs || column >= p.inputs) return values;
  if (p.code_kind == CODES_BF16) {
    values = widen<KIND_BF16>(*reinterpret_cast<const Pack<2>*>(locate(p.codes, expert, row, 2 * column)));
  } else if (p.code_kind == CODES_E4M3) {
    values = decode({*reinterpret_cast<const Pack<1>*>(locate(p.codes, expert, row, column)), ONE_SCALE}, false);
  } else {
    const u32 word = *reinterpret_cast<const u32*>(locate(p.codes, expert, row, column / 2));
#pragma unroll
    for (int i = 0; i < PACK; ++i)
      values.of[i] = p.code_kind == CODES_I4 ? float(i32(word << (28 - 4 * i)) >> 28) : e2m1_value(word >> 4 * i);
  }
  const int group = column >> p.group_shift;
  const float zero = p.zero_points.address ? float(i32(u32(*locate(p.zero_points, expert, row, group)) << 24) >> 24) : 0;
  const float scale = group_scale(p, expert, row, group) * (p.tensor_scales ? p.tensor_scales[expert] : 1);
#pragma unroll
  for (int i = 0; i < PACK; ++i) values.of[i] = (values.of[i] - zero) * scale;
  return values;
}

struct alignas(16) Maxima {
  u32 bits[ROW_WAVES];
};

// Each of these two stages a square whose first value is at `row` and `column`, and returns its scale.
DEVICE float stage_quantized(const Transpose& p, int expert, int row, int column, Maxima& of_wave, Staging& staging) {
  Patch patch;
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    patch.rows[i] = load_weights(p, expert, row + patch_down() * PACK + i, column + patch_along() * PACK);
    largest = larger(largest, largest_of(patch.rows[i]));
  }
  largest = wave_max(largest);
  if (lane_index() == 0) of_wave.bits[wave_index()] = largest;
  sync_block();
#pragma unroll
  for (int wave = 0; wave < ROW_WAVES; ++wave) largest = larger(largest, of_wave.bits[wave]);
  const float scale = scale_for(largest, true), inverse = 1 / scale;
#pragma unroll
  for (int j = 0; j < PACK; ++j) staging.put(j, encode_by(patch.column(j), inverse));
  return scale;
}

DEVICE float stage_codes(const Transpose& p, int expert, int row, int column, Staging& staging) {
  Pack<1> rows[PACK];
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const int own = row + patch_down() * PACK + i;
    rows[i] = load_pack<1, true>(row_of(p.fp8.codes, own, expert), column + patch_along() * PACK, own < p.outputs ? p.inputs : 0);
  }
#pragma unroll
  for (int j = 0; j < PACK; ++j) {
    Pack<1> codes = {};
#pragma unroll
    for (int i = 0; i < PACK; ++i) codes.words[i / 4] |= (rows[i].words[j / 4] >> j % 4 * 8 & 0xFF) << i % 4 * 8;
    staging.put(j, codes);
  }
  return scale_at(p.fp8, expert, row / SQUARE, column / SQUARE);
}

template <bool FP8> DEVICE void transpose(const Transpose& p) {
  SHARED Maxima of_wave;
  SHARED Staging staging;
  pdl_launch_and_wait();
  const int down = ceil_div(p.outputs, SQUARE), across = ceil_div(p.inputs, SQUARE);
  for (i64 index = block_index(); index < i64(p.experts) * down * across; index += block_count()) {
    const int expert = int(index / across / down), row = int(index / across % down) * SQUARE;
    const int column = int(index % across) * SQUARE;
    const float scale = FP8 ? stage_codes(p, expert, row, column, staging) : stage_quantized(p, expert, row, column, of_wave, staging);
    if (thread_index() == 0) scale_at(p.out, expert, column / SQUARE, row / SQUARE) = scale;
    staging.store(row_of(p.out.codes, column, expert) + row, p.out.codes.row_stride, p.inputs - column, p.out.columns - row);
  }
}

}  // namespace

RESIDENT_KERNEL(ROW_THREADS, 2) backward_gather_bf16(const GatherParams p) { gather<true>(p); }
RESIDENT_KERNEL(ROW_THREADS, 1) backward_gather_any(const GatherParams p) { gather<false>(p); }
RESIDENT_KERNEL(ROW_THREADS, 5) backward_transpose_fp8(const Transpose p) { transpose<true>(p); }
RESIDENT_KERNEL(ROW_THREADS, 2) backward_transpose_any(const Transpose p) { transpose<false>(p); }
