// Deals the tiles of dense, M-grouped and K-grouped work to the clusters in turn. One warp of each
// block walks the groups, 32 at a time, and queues its block's tiles for the other warps.
#pragma once

#include "groups.cuh"
#include "sm90/ring.cuh"

namespace sm90 {

constexpr int TILE_K = 128;

struct alignas(16) Tile {
  int rows;      // NO_MORE_TILES ends the queue; 0 only keeps a pair in step
  int k_blocks;  // with 0 the tile is zeroed
  int first_k_block;
  int shares_b;  // with the other block of the pair
  int group;
  int first_row;
  int first_column;
  int is_ready;  // even if the kernel before is still running
};

constexpr int NO_MORE_TILES = -1;

struct TileQueue {
  static constexpr int SLOTS = 8;
  using Place = Cursor<SLOTS>;

  Tile tiles[SLOTS];
  Ring<SLOTS> ring;

  DEVICE void push(Place& at, const Tile& tile) {
    ring.await_freed(at);
    if (lane_index() == 0) {
      tiles[at.slot] = tile;
      ring.filled[at.slot].arrive();
    }
    __syncwarp();
    at.advance();
  }

  // Stays valid until this warp releases the slot.
  DEVICE const Tile& await(Place at) {
    ring.await_filled(at);
    return tiles[at.slot];
  }

  DEVICE void release(int slot) { ring.free(slot); }
};

// Tiles dealt in turn drift apart when their times differ, until those that read the same weights no
// longer meet in L2. With a counter, a cluster draws each next unit just before it needs it.
struct Tickets {
  // The blocks of k that are still to be loaded when the next ticket is drawn.
  static constexpr int LEAD = 4;

  float4 drawn;
  Barrier wanted, sent;

  DEVICE void init() { wanted.init(cluster_size()), sent.init(1); }

  // The warp that loads the weights calls `want` once for each tile, after this many blocks of k.
  static DEVICE int last_undrawn(const Tile& tile) { return larger(tile.k_blocks - LEAD, 0); }
  DEVICE void want(const Work& work) {
    if (work.tile_counter && lane_index() == 0) wanted.arrive_in(0);
    __syncwarp();
  }

  // The number of a unit, counted over all spans.
  DEVICE u32 draw(const Work& work, u32 lap) {
    if (cluster_rank() > 0) {
      if (lane_index() == 0) sent.arrive_expecting(sizeof(drawn));
      sent.wait_for_cluster(lap);
      return bits_of(drawn.x);
    }
    wanted.wait(lap);
    u32 unit = 0;
    if (lane_index() == 0) {
      unit = cluster_count() + atomicAdd(work.tile_counter, 1);
      if (work.multicast) send_to(1, &drawn, {float_of(unit)}, sent);
    }
    return uniform(unit);
  }
};

struct Depth {
  int first_k_block, k_blocks;
};

// Each lane's group's part of k, for 32 groups from `first_group`. `dealt` counts the blocks so far.
DEVICE Depth deal_depth(const Work& work, int first_group, int& dealt) {
  const int group = first_group + lane_index();
  const int wanted = group < work.groups.groups ? larger(work.groups.first[group], 0) / TILE_K : 0;
  const int through = dealt + wave_prefix_sum(wanted);
  const int start = smaller(through - wanted, work.k_blocks), end = smaller(through, work.k_blocks);
  dealt = wave_read(end, WAVE - 1);
  return {start, end - start};
}

// The order of one span's tiles. A unit is what a cluster takes: a tile, or a pair of tiles one above
// the other. Units go down a band of rows before they go right, so those in flight share data in L2.
// An odd last row of tiles is paired sideways, next to the units that read the same columns.
// Rows are spread over a span's tiles as evenly as multiples of ROW_STEP allow.
template <int TILE_M, int TILE_N, int ROW_STEP> struct SpanOrder {
  const Work& work;
  int rows;

  DEVICE int tile_rows() const { return ceil_div(rows, TILE_M); }
  DEVICE int tile_columns() const { return ceil_div(work.n, TILE_N); }
  DEVICE int unit_rows() const { return tile_rows() >> work.multicast; }
  DEVICE int odd_row() const { return tile_rows() & work.multicast; }
  DEVICE int units() const { return unit_rows() * tile_columns() + odd_row() * ceil_div(tile_columns(), 2); }

  DEVICE void place(u32 unit, Tile& tile) const {
    const int side = work.multicast ? cluster_rank() : 0;
    const u32 band_units = work.band * tile_columns();
    u32 top = unit < band_units ? 0 : unit / band_units * work.band;
    if (top > 0 && top >= unit_rows()) top -= work.band;
    unit -= top * tile_columns();
    const u32 height = smaller<u32>(work.band, unit_rows() - top);
    const u32 odd = top + height == unit_rows() ? odd_row() : 0;
    const u32 per_two_columns = 2 * height + odd;
    u32 column = 2 * (unit / per_two_columns), row = unit % per_two_columns;
    tile.shares_b = work.multicast && row >= odd;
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

// The number of spans, or 0 if all counts are. Looking at every count first brings them into L1 at
// once, where the walk below would miss on each 32 in turn.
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

// Calls `take` with each of this block's tiles, on every lane. Having no groups to walk, it finds the
// first a quarter of a microsecond sooner.
template <class Order, class Take> DEVICE void for_each_dense_tile(const Work& work, Tickets& tickets, Take take) {
  const Order order{work, work.m};
  for (u32 unit = cluster_index(), lap = 0; unit < order.units(); lap ^= 1) {
    Tile tile = {.k_blocks = work.k_blocks};
    order.place(unit, tile);
    take(tile);
    unit = work.tile_counter ? tickets.draw(work, lap) : unit + cluster_count();
  }
}

// The same for any work.
template <class Order, class Take> DEVICE void for_each_tile(const Work& work, Tickets& tickets, Take take) {
  if (work.split == SPLIT_NONE) return for_each_dense_tile<Order>(work, tickets, take);
  const int spans = count_spans(work);
  // Rows that are only zeroed come in a second pass, where they cannot unbalance the real work.
  bool zeroing = false, any_zeroed = false;
  int depth_dealt = 0;
  // Counted from the first unit of these 32 spans, whose units the planner keeps within 31 bits.
  u32 next = cluster_index(), passed = 0, lap = 0;
  for (int first = 0;; first += WAVE) {
    if (first >= spans) {
      if (zeroing || !any_zeroed) return;
      zeroing = true, first = 0;
    }
    const int index = first + lane_index();
    Span span = {index, 0, index < spans ? work.m : 0};
    Depth depth = {0, zeroing ? 0 : work.k_blocks};
    if (work.split == SPLIT_DEPTH) depth = deal_depth(work, first, depth_dealt);
    if (work.split == SPLIT_ROWS && index < spans) span = span_at(work.groups, index, spans);
    any_zeroed |= wave_ballot(span.group == ZEROED_ROWS) != 0;
    if ((span.group == ZEROED_ROWS) != zeroing) span.rows = 0;

    const u32 units = Order{work, span.rows}.units(), all_units = __reduce_add_sync(~0u, units);
    const u32 end = next < all_units ? wave_prefix_sum(units) : 0;
    for (u32 later; (later = wave_ballot(next < end)) != 0; lap ^= 1) {
      const int owner = __ffs(later) - 1;
      Tile tile;
      tile.group = larger(wave_read(span.group, owner), 0);
      tile.first_row = wave_read(span.first_row, owner);
      tile.first_k_block = wave_read(depth.first_k_block, owner);
      tile.k_blocks = wave_read(depth.k_blocks, owner);
      Order{work, wave_read(span.rows, owner)}.place(wave_read(next - end + units, owner), tile);
      take(tile);
      next = work.tile_counter ? tickets.draw(work, lap) - passed : next + cluster_count();
    }
    next -= all_units, passed += all_units;
  }
}

// Calls `use` with a copy of each of the block's tiles. The wait for the kernel before comes as late as it
// can, so that the code of `use` has been fetched by the time that it ends.
template <class Use> DEVICE void for_each_queued(TileQueue& queue, Use use, bool all_are_ready = false) {
  for (TileQueue::Place place;; place.advance()) {
    const Tile tile = queue.await(place);
    if (tile.rows == NO_MORE_TILES) return;
    queue.release(place.slot);
    if (!all_are_ready && !tile.is_ready) only_await_predecessor();
    use(tile);
  }
}

}  // namespace sm90
