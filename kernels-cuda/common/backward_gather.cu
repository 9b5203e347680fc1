// The backward pass's gather for its usual source: aligned BF16 without routing weights. It gives the portable kernel's
// bits in a third of the instructions, because ldmatrix transposes a square of 128x128 values as it reads them.
#include "backward.cuh"
#include "common/block_scale.cuh"
#include "common/prelude.cuh"

using namespace nv;

namespace {

// Blocks go down a band of this many squares, so that the tokens' part of it stays in L2 for all of their rows.
constexpr int BAND = 8;

// The swizzle keeps apart the 8 rows of a matrix in `store_columns`, and the 2 rows of a quarter warp in `store_rows`.
struct Square {
  uint4 packs[SQUARE][SQUARE / PACK];

  DEVICE uint4& at(u32 row, u32 pack) { return packs[row][pack ^ (row / 16 % 4 * 2 + row % 2)]; }
};

// A quarter of a line of 128 values: the `lane % 4`th 16 of each 64, as pairs.
struct Quarter {
  u32 pairs[2][8];

  DEVICE BlockScale scale(bool power_of_two) const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) asm("{ .reg .b32 a; abs.bf16x2 a, %1; max.NaN.bf16x2 %0, %0, a; }" : "+r"(largest) : "r"(pairs[i / 8][i % 8]));
    return BlockScale(wave_max<4>(larger(largest << 16, largest & 0xFFFF0000)), power_of_two);
  }

  // Only `length` codes of the line are stored.
  DEVICE void store(const BlockScale& of_line, u8* line, int length) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32* own = pairs[half];
      const uint2 first = of_line.encode(widen<KIND_BF16>({own[0], own[1], own[2], own[3]}).of);
      const uint2 second = of_line.encode(widen<KIND_BF16>({own[4], own[5], own[6], own[7]}).of);
      const int at = 64 * half + lane_index() % 4 * 16;
      if (at < length) *reinterpret_cast<uint4*>(line + at) = {first.x, first.y, second.x, second.y};
    }
  }
};

// Each warp loads 16 rows.
DEVICE void load(const SortedFloats& source, Square& square, int first_row, int first_column) {
  const u32 lane = lane_index(), first = wave_index() * 16;
  const int own = term_of(source, first_row + first + lane % 16).row, column = first_column + lane % 16 * PACK;
#pragma unroll
  for (int i = 0; i < 16; i += 2) {
    const int row = wave_read(own, i + lane / 16);
    const bool exists = row >= 0 && column < source.columns;
    cp_async_zfill(shared_address(&square.at(first + i + lane / 16, lane % 16)), exists ? row_of(source.floats, row) + 2 * column : source.floats.address, exists);
  }
}

DEVICE void store_rows(const GatherParams& p, Square& square, int first_row, int first_column) {
#pragma unroll
  for (int eight = 0; eight < 2; ++eight) {
    const int line = wave_index() * 16 + 8 * eight + lane_index() / 4, row = first_row + line;
    Quarter own;
#pragma unroll
    for (int i = 0; i < 4; ++i) *reinterpret_cast<uint4*>(&own.pairs[i / 2][i % 2 * 4]) = square.at(line, i / 2 * 8 + lane_index() % 4 * 2 + i % 2);
    const BlockScale of_line = own.scale(p.power_of_two);
    if (row >= p.source.order.rows) continue;
    if (lane_index() % 4 == 0) p.rows.scales[row * p.rows.scale_strides[1] + first_column / SQUARE * p.rows.scale_strides[2]] = of_line.scale;
    own.store(of_line, row_of(p.rows.codes, row) + first_column, p.rows.columns - first_column);
  }
}

// The rows of the square's expert, which are a transposed matrix of their own. The count is 0 if the square is not among them.
struct ExpertRows {
  int first = 0, count = 0;

  DEVICE ExpertRows(const SlotOrder& order, int row) {
    const int expert = order.row_experts[row];
    if (!is_below(expert, order.experts)) return;
    first = order.first_rows[expert];
    const i64 rows = order.row_counts[expert], end = first + rows;
    if (first >= 0 && first <= row && end >= row + SQUARE && end <= order.rows && (first | rows) % SQUARE == 0) count = rows;
  }
};

DEVICE void store_columns(const GatherParams& p, Square& square, ExpertRows expert, int first_row, int first_column) {
  const u32 lane = lane_index(), width = p.source.columns;
#pragma unroll
  for (int eight = 0; eight < 2; ++eight) {
    const u32 pack = wave_index() * 2 + eight, column = first_column + pack * PACK + lane / 4;
    Quarter own;
    // Rows 2q and 2q + 1 of a matrix go to the lanes of quarter q, so they are taken from that quarter's 16.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 row = i / 2 * 64 + lane % 8 / 2 * 16 + i % 2 * 8 + lane / 8 * 2 + lane % 2;
      ldmatrix_x4_transposed(&own.pairs[i / 2][i % 2 * 4], shared_address(&square.at(row, pack)));
    }
    const BlockScale of_line = own.scale(p.power_of_two);
    if (column >= width) continue;
    if (lane % 4 == 0) p.columns.scales[column * p.columns.scale_strides[1] + first_row / SQUARE * p.columns.scale_strides[2]] = of_line.scale;
    own.store(of_line, p.columns.codes.address + i64(width) * expert.first + i64(column) * expert.count + (first_row - expert.first), SQUARE);
  }
}

}  // namespace

// The grid has a block for each square.
RESIDENT_KERNEL(ROW_THREADS, 5) nv_backward_gather(const GatherParams p) {
  SHARED Square square;
  const SlotOrder& order = p.source.order;
  const u32 across = ceil_div(p.source.columns, SQUARE), in_band = ceil_div(order.rows, SQUARE) * BAND;
  const u32 left = block_index() / in_band * BAND, within = block_index() % in_band, width = smaller<u32>(BAND, across - left);
  const int row = within / width * SQUARE, column = (left + within % width) * SQUARE;
  pdl_launch_and_wait();
  const bool is_used = is_below(order.row_slots[row], order.slots);
  load(p.source, square, row, column);
  const ExpertRows expert(order, row);
  cp_async_wait_all();
  if (!is_used) return;
  sync_block();
  if (p.rows.codes.address) store_rows(p, square, row, column);
  if (p.columns.codes.address && expert.count > 0) store_columns(p, square, expert, row, column);
}
