// Deals out the tiles that hold valid rows, evenly however the rows are spread over the matrices.
// Neighbouring workers get neighbouring columns.
#pragma once

#include "packs.cuh"

constexpr int ROW_WAVES = ROW_THREADS / WAVE;

struct Tile {
  int matrix, row, column;
  int valid_rows;  // of the matrix
};

// Every lane of a wave passes the same `worker`, and gets the same tiles.
template <int ROWS, int COLUMNS, class Visit>
DEVICE void for_each_tile(const Tiling& t, u32 worker, u32 workers, Visit visit) {
  const u32 across = ceil_div<u32>(t.columns, COLUMNS);
  const auto tiles_in = [&](int rows) { return ceil_div<u32>(rows, ROWS) * across; };
  // With counts, each lane looks at one matrix of a window that slides along the batch.
  int window = -WAVE, lane_rows = 0;
  u32 window_end = 0, lane_end = 0;
  for (u32 index = worker; index < t.tiles; index += workers) {
    int matrix = 0, valid_rows = t.rows;
    u32 within = index;
    if (t.counts.address) {
      while (index >= window_end) {
        window += WAVE;
        if (window >= t.matrices) return;
        const int own = window + lane_index();
        lane_rows = own < t.matrices ? int(clamp<i64>(integer_at(t.counts, own), 0, t.rows)) : 0;
        lane_end = window_end + wave_prefix_sum(tiles_in(lane_rows));
        window_end = wave_read(lane_end, WAVE - 1);
      }
      const int owner = count_ones(wave_ballot(lane_end <= index));
      matrix = window + owner;
      valid_rows = wave_read(lane_rows, owner);
      within -= wave_read(lane_end, owner) - tiles_in(valid_rows);
    } else if (t.matrices > 1) {
      matrix = index / tiles_in(t.rows);
      within -= matrix * tiles_in(t.rows);
    }
    const u32 down = within / across;
    visit(Tile{matrix, int(down * ROWS), int((within - down * across) * COLUMNS), valid_rows});
  }
}

template <int ROWS, int COLUMNS, class Visit> DEVICE void for_each_wave_tile(const Tiling& t, Visit visit) {
  for_each_tile<ROWS, COLUMNS>(t, block_index() * ROW_WAVES + wave_index(), block_count() * ROW_WAVES, visit);
}

// In a tile of 128 columns, half a wave spans a row. This is a lane's place in its `step`th row.
constexpr int HALF_WAVE = WAVE / 2;

struct Place {
  int row, column;
  int end;  // the matrix's columns, or 0 if the row is not valid
};

DEVICE Place place_in(const Tiling& t, const Tile& tile, int step) {
  const int row = tile.row + 2 * step + lane_index() / HALF_WAVE;
  return {row, tile.column + lane_index() % HALF_WAVE * PACK, row < tile.valid_rows ? t.columns : 0};
}
