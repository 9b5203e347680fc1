// Hands a persistent workgroup its tiles, for dense and grouped problems alike.
#pragma once

#include "gfx1250/isa.cuh"
#include "groups.cuh"
#include "params/rows.h"

#include "gfx1250/params.h"

// Rows `row..row + rows` of A times rows `column..column + columns` of one group's B.
struct Tile {
  int group;  // or ZEROED_ROWS
  u32 row, rows;
  u32 column, columns;
  // The workgroups of the cluster that share this tile's A, and its B.
  u32 a_mask, b_mask;

  // The edge of a problem can leave part of a cluster with nothing to do.
  DEVICE bool empty() const { return rows == 0 || columns == 0; }
};

// A cluster of workgroups takes a square block of tiles, and a row of blocks is a strip. Blocks are
// numbered span by span, and cluster c takes blocks c, c + clusters and so on. Whole waves call it.
template <class Config> class Scheduler {
  static constexpr u32 SIDE = Config::CLUSTER_SIDE;
  static constexpr u32 CLUSTER_SIZE = SIDE * SIDE;
  static constexpr u32 BLOCK_ROWS = Config::TILE_M * SIDE;
  static constexpr u32 BLOCK_COLUMNS = Config::TILE_N * SIDE;
  // Blocks that run at the same time lie in a band of this many strips, so that they share L2.
  static constexpr u32 BAND = 16 / SIDE;

 public:
  DEVICE explicit Scheduler(const GemmParams& p) : p_(p), block_(block_index() / CLUSTER_SIZE) {}

  // Returns false once there are no more.
  DEVICE bool next(Tile& tile) {
    const u32 across = ceil_div(p_.n, BLOCK_COLUMNS);
    strip_ += block_ / across;
    block_ %= across;
    Span span;
    u32 strip;
    if (!find_span(span, strip)) return false;

    const u32 band_top = strip / BAND * BAND;
    const u32 height = smaller(BAND, ceil_div(u32(span.rows), BLOCK_ROWS) - band_top);
    const u32 in_band = (strip - band_top) * across + block_;
    tile = place(span, (band_top + in_band % height) * BLOCK_ROWS, in_band / height * BLOCK_COLUMNS);
    block_ += p_.workgroups / CLUSTER_SIZE;
    return true;
  }

 private:
  // Finds the span that holds `strip_`, and the strip's place in it. Each lane looks at one span,
  // and the search resumes where the last one ended.
  DEVICE bool find_span(Span& span, u32& strip) {
    if (p_.group_kind == GEMM_DENSE) {
      span = {0, 0, p_.m};
      strip = strip_;
      return strip_ < ceil_div(u32(p_.m), BLOCK_ROWS);
    }
    const GroupTable table = {p_.group_first, p_.group_second, p_.group_kind,
                              p_.groups,      p_.m,            p_.group_alignment};
    for (const int count = uniform(span_count(table)); first_span_ < count; first_span_ += WAVE) {
      const int index = first_span_ + lane_index();
      const Span own = index < count ? span_at(table, index, count) : Span{};
      const u32 strips = ceil_div(u32(own.rows), BLOCK_ROWS);
      const u32 end = wave_prefix_sum(strips);
      if (const u32 beyond = wave_ballot(end > strip_)) {
        const int owner = __builtin_ctz(beyond);
        span = {read_lane(own.group, owner), read_lane(own.first_row, owner),
                read_lane(own.rows, owner)};
        strip = strip_ - read_lane(end - strips, owner);
        return true;
      }
      strip_ -= read_lane(end, WAVE - 1);
    }
    return false;
  }

  // This workgroup's part of the block whose corner is (`top`, `left`) within the span.
  DEVICE Tile place(const Span& span, u32 top, u32 left) const {
    const u32 rank = u32(block_index()) % CLUSTER_SIZE, down = rank / SIDE, across = rank % SIDE;
    const u32 row = smaller(top + down * Config::TILE_M, u32(span.rows));
    const u32 column = smaller(left + across * Config::TILE_N, p_.n);
    Tile tile = {.group = span.group,
                 .row = span.first_row + row,
                 .rows = smaller(Config::TILE_M, span.rows - row),
                 .column = column,
                 .columns = smaller(Config::TILE_N, p_.n - column)};
    if constexpr (CLUSTER_SIZE > 1) {
      for (u32 peer = 0; peer < SIDE; ++peer) {
        tile.a_mask |= u32(left + peer * Config::TILE_N < p_.n) << (down * SIDE + peer);
        tile.b_mask |= u32(top + peer * Config::TILE_M < u32(span.rows)) << (peer * SIDE + across);
      }
    }
    return tile;
  }

  const GemmParams& p_;
  // The next block: strips are counted from the start of `first_span_`, so that nothing overflows.
  int first_span_ = 0;
  u32 strip_ = 0;
  u32 block_;
};
