// The tile scheduler, for dense, M-grouped and K-grouped GEMMs.
//
// A warp walks the groups, 32 at a time, and finds its block's tiles.
// Work is handed to clusters in cluster tiles: one tile, or with multicast a pair of tiles. Static scheduling
// gives them to the clusters in turn, and dynamic scheduling takes each from a tile counter in global memory.
#pragma once

#include "common/prelude.cuh"
#include "groups.cuh"

namespace nv {

// The elements of one block of k, which is what a pipeline stage holds.
constexpr int TILE_K = 128;

// The warps that multiply, and the rows of the first operand that each warpgroup and each warp has.
constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WAVE;
constexpr int WGMMA_M = 64;
constexpr int WARP_ROWS = 16;

struct alignas(16) Tile {
  int rows;      // A tile of 0 rows only keeps a multicast pair in step.
  int k_blocks;  // With 0, the tile is zeroed.
  int first_k_block;
  int multicasts_b;  // Whether both blocks of the cluster read the same tile of `b`.
  int group;
  int first_row;
  int first_column;
  int is_ready;  // Whether its inputs are complete even if the previous kernel is still running.
};

// As a tile's rows, it ends a block's tiles.
constexpr int NO_MORE_TILES = -1;

struct KRange {
  int first_k_block, k_blocks;
};

// In a K-grouped GEMM, returns the range of k of group `first_group + lane`. `blocks_before` counts the
// blocks of k of all earlier groups, and is advanced past these 32.
DEVICE KRange next_k_ranges(const Work& work, int first_group, int& blocks_before) {
  const int group = first_group + lane_index();
  const int wanted = group < work.groups.groups ? larger(work.groups.first[group], 0) / TILE_K : 0;
  const int through = blocks_before + wave_prefix_sum(wanted);
  const int start = smaller(through - wanted, work.k_blocks), end = smaller(through, work.k_blocks);
  blocks_before = wave_read(end, WAVE - 1);
  return {start, end - start};
}

// The rasterization order of the tiles of one span, which is a run of rows of one group.
//
// Cluster tiles go down a band of rows before they go right, so that those in flight share data in L2. The
// two tiles of a multicast pair lie one above the other. An odd last row of tiles is paired sideways instead,
// and comes next to the pairs that read the same columns. The span's rows are spread over its tiles as
// evenly as multiples of ROW_STEP allow.
template <int TILE_M, int TILE_N, int ROW_STEP> struct Rasterization {
  const Work& work;
  int rows;

  DEVICE int tile_rows() const { return ceil_div(rows, TILE_M); }
  DEVICE int tile_columns() const { return ceil_div(work.n, TILE_N); }
  DEVICE int cluster_rows() const { return tile_rows() >> work.multicast; }
  DEVICE int odd_row() const { return tile_rows() & work.multicast; }
  DEVICE int cluster_tiles() const { return cluster_rows() * tile_columns() + odd_row() * ceil_div(tile_columns(), 2); }

  // Sets `tile` to this block's part of the cluster tile `index`.
  DEVICE void place(u32 index, Tile& tile) const {
    const int side = work.multicast ? cluster_rank() : 0;
    const u32 per_band = work.band * tile_columns();
    u32 top = index < per_band ? 0 : index / per_band * work.band;
    if (top > 0 && top >= cluster_rows()) top -= work.band;
    index -= top * tile_columns();
    const u32 height = smaller<u32>(work.band, cluster_rows() - top);
    const u32 odd = top + height == cluster_rows() ? odd_row() : 0;
    const u32 per_two_columns = 2 * height + odd;
    u32 column = 2 * (index / per_two_columns), row = index % per_two_columns;
    tile.multicasts_b = work.multicast && row >= odd;
    if (row < odd) {
      row = tile_rows() - 1;
      column += side;
    } else {
      row -= odd;
      if (row >= height) row -= height, ++column;
      row = ((top + row) << work.multicast) + side;
    }
    const int each = ROW_STEP == TILE_M ? TILE_M : ceil_div<u32>(rows, tile_rows() * ROW_STEP) * ROW_STEP;
    tile.first_row += row * each;
    tile.first_column = column * TILE_N;
    tile.rows = column < tile_columns() ? smaller<int>(each, rows - row * each) : 0;
  }
};

// Returns the number of spans, or 0 if all of them are empty. Looking at every count first brings them into
// L1 at once, where the walk below would miss on each 32 in turn.
DEVICE int count_spans(const Work& work) {
  constexpr int BATCHES = 8;
  const GroupTable& table = work.groups;
  const int spans = span_count(table);
  if (spans <= WAVE || table.kind == GROUPS_RUNS || work.split == SPLIT_DEPTH) return spans;
  int any = spans > BATCHES * WAVE;
#pragma unroll
  for (int batch = 0; batch < BATCHES; ++batch) {
    const int index = smaller(batch * WAVE + lane_index(), spans - 1);
    any |= table.first[index] | table.second[index];
  }
  return wave_ballot(any) ? spans : 0;
}

// Calls `take` with each tile that `dealer` deals, on every lane of the warp. It gives the index of the first cluster
// tile, and of the one after each. For that it is told the phase, and the tiles that the indices no longer count.
template <class Raster> DEVICE void walk_tiles(const Work& work, auto& dealer, auto take) {
  const int spans = count_spans(work);
  // Rows that are only zeroed come in a second pass, where they cannot unbalance the real work.
  bool zeroing = false, any_zeroed = false;
  int k_blocks_before = 0;
  // `next` counts from the first cluster tile of the current 32 spans. The planner keeps it within 31 bits.
  u32 next = dealer.first(), passed = 0, phase = 0;
  for (int first = 0;; first += WAVE) {
    if (first >= spans) {
      if (zeroing || !any_zeroed) return;
      zeroing = true, first = 0;
    }
    const int index = first + lane_index();
    Span span = {index, 0, index < spans ? work.m : 0};
    KRange range = {0, zeroing ? 0 : work.k_blocks};
    if (work.split == SPLIT_DEPTH) range = next_k_ranges(work, first, k_blocks_before);
    if (work.split == SPLIT_ROWS && index < spans) span = span_at(work.groups, index, spans);
    any_zeroed |= wave_ballot(span.group == ZEROED_ROWS) != 0;
    if ((span.group == ZEROED_ROWS) != zeroing) span.rows = 0;

    const u32 count = Raster{work, span.rows}.cluster_tiles(), total = __reduce_add_sync(~0u, count);
    const u32 end = next < total ? wave_prefix_sum(count) : 0;
    for (u32 later; (later = wave_ballot(next < end)) != 0; phase ^= 1) {
      const int owner = __ffs(later) - 1;
      Tile tile;
      tile.group = larger(wave_read(span.group, owner), 0);
      tile.first_row = wave_read(span.first_row, owner);
      tile.first_k_block = wave_read(range.first_k_block, owner);
      tile.k_blocks = wave_read(range.k_blocks, owner);
      Raster{work, wave_read(span.rows, owner)}.place(wave_read(next - end + count, owner), tile);
      take(tile);
      next = dealer.after(work, next, phase, passed);
    }
    next -= total, passed += total;
  }
}

}  // namespace nv
