// The persistent tile scheduler, for dense, M-grouped and K-grouped GEMMs.
//
// One warp of each block walks the groups, 32 at a time, and queues its block's tiles for the other warps.
// Work is handed to clusters in cluster tiles: one tile, or with multicast a pair of tiles. Static scheduling
// gives them to the clusters in turn, and dynamic scheduling takes each from a tile counter in global memory.
#pragma once

#include "groups.cuh"
#include "sm90/pipeline/pipeline.cuh"

namespace sm90 {

// The elements of one block of k, which is what a pipeline stage holds.
constexpr int TILE_K = 128;

struct alignas(16) Tile {
  int rows;      // NO_MORE_TILES ends the queue. A tile of 0 rows only keeps a multicast pair in step.
  int k_blocks;  // With 0, the tile is zeroed.
  int first_k_block;
  int multicasts_b;  // Whether both blocks of the cluster read the same tile of `b`.
  int group;
  int first_row;
  int first_column;
  int is_ready;  // Whether its inputs are complete even if the previous kernel is still running.
};

constexpr int NO_MORE_TILES = -1;

// A pipeline whose stages hold tiles. The scheduler warp is its producer, and all other warps consume it.
struct TileQueue {
  static constexpr int STAGES = 8;
  using State = PipelineState<STAGES>;

  Tile tiles[STAGES];
  Pipeline<STAGES> pipeline;

  DEVICE void push(State& state, const Tile& tile) {
    pipeline.producer_acquire(state);
    // Otherwise the stage could be filled and released while a lane still waits for its previous phase.
    __syncwarp();
    if (lane_index() == 0) {
      tiles[state.stage] = tile;
      pipeline.full[state.stage].arrive();
    }
    __syncwarp();
    state.advance();
  }

  // The tile stays valid until this warp releases its stage.
  DEVICE const Tile& wait(State state) {
    pipeline.consumer_wait(state);
    return tiles[state.stage];
  }

  DEVICE void release(int stage) { pipeline.consumer_release(stage); }
};

// Dynamic scheduling. Under static scheduling, tiles that take different times drift apart, until those that
// read the same weights no longer meet in L2. So a cluster fetches its next tile just before it needs it.
struct TileCounter {
  // The blocks of k that are still to be loaded when the next tile is fetched.
  static constexpr int LEAD = 4;

  float4 response;
  Mbarrier requested, responded;

  DEVICE void init() { requested.init(cluster_size()), responded.init(1); }

  // The producer of the weights calls `request` once for each tile, after this many blocks of k.
  static DEVICE int blocks_before_request(const Tile& tile) { return larger(tile.k_blocks - LEAD, 0); }
  DEVICE void request(const Work& work) {
    if (work.tile_counter && lane_index() == 0) requested.arrive_remote(0);
    __syncwarp();
  }

  // Returns the index of a cluster tile, counted over all spans. Block 0 reads the counter for its cluster.
  DEVICE u32 fetch(const Work& work, u32 phase) {
    if (cluster_rank() > 0) {
      if (lane_index() == 0) responded.arrive_and_expect_tx(sizeof(response));
      responded.wait_cluster(phase);
      return bits_of(response.x);
    }
    requested.wait(phase);
    u32 index = 0;
    if (lane_index() == 0) {
      index = cluster_count() + atomicAdd(work.tile_counter, 1);
      if (work.multicast) st_async(1, &response, {float_of(index)}, responded);
    }
    return uniform(index);
  }
};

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

// The schedule of a dense GEMM. Having no groups to walk, it finds its first tile 0.25 us sooner.
template <class Raster, class Take> DEVICE void schedule_dense_tiles(const Work& work, TileCounter& counter, Take take) {
  const Raster raster{work, work.m};
  for (u32 index = cluster_index(), phase = 0; index < raster.cluster_tiles(); phase ^= 1) {
    Tile tile = {.k_blocks = work.k_blocks};
    raster.place(index, tile);
    take(tile);
    index = work.tile_counter ? counter.fetch(work, phase) : index + cluster_count();
  }
}

// Calls `take` with each of this block's tiles, on every lane of the scheduler warp.
template <class Raster, class Take> DEVICE void schedule_tiles(const Work& work, TileCounter& counter, Take take) {
  if (work.split == SPLIT_NONE) return schedule_dense_tiles<Raster>(work, counter, take);
  const int spans = count_spans(work);
  // Rows that are only zeroed come in a second pass, where they cannot unbalance the real work.
  bool zeroing = false, any_zeroed = false;
  int k_blocks_before = 0;
  // `next` counts from the first cluster tile of the current 32 spans. The planner keeps it within 31 bits.
  u32 next = cluster_index(), passed = 0, phase = 0;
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
      next = work.tile_counter ? counter.fetch(work, phase) - passed : next + cluster_count();
    }
    next -= total, passed += total;
  }
}

// The tile loop of a producer or a consumer: calls `use` with a copy of each queued tile. The PDL wait comes
// as late as it can, so that the code of `use` has been fetched by the time that the previous kernel ends.
template <class Use> DEVICE void for_each_queued_tile(TileQueue& queue, Use use, bool all_are_ready = false) {
  for (TileQueue::State state;; state.advance()) {
    const Tile tile = queue.wait(state);
    if (tile.rows == NO_MORE_TILES) return;
    queue.release(state.stage);
    if (!all_are_ready && !tile.is_ready) pdl_wait();
    use(tile);
  }
}

}  // namespace sm90
