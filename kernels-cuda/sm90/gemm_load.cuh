// The warps that fill the GEMM's stages.
#pragma once

#include "sm90/gated.cuh"
#include "sm90/gemm_shared.cuh"

namespace sm90 {

// A pair loads `b` in halves, so that each block can load one for both. So does a gated GEMM, where they
// are the same columns of the gate and up weights.
template <class C> struct HalvesOfB {
  static constexpr int ROWS = C::TILE_N / 2;

  const GemmParams& p;
  const Tile& tile;
  const TmaDescriptor* whole;

  DEVICE const TmaDescriptor* map(int half) const { return C::GATED && half ? &p.gating.up : whole; }
  DEVICE Box box(int half, int k) const {
    return {k, tile.first_column + (C::GATED ? 0 : half * ROWS), tile.group * p.b_per_group};
  }
};

// Where a tile's codes of `a` or `b` are. A K-grouped GEMM may have maps for each group's part of k.
struct Source {
  const TmaDescriptor* map;
  int first_k;

  template <class C> static DEVICE Source of(const GemmParams& p, const Tile& tile, int side) {
    if (!C::ROW_SCALES || !p.group_descriptors || tile.k_blocks == 0) return {&p.a + side, tile.first_k_block * TILE_K};
    const TmaDescriptor* map = p.group_descriptors + 2 * i64(tile.group) + side;
    acquire_map(map);
    return {map, 0};
  }
};

// Has one lane call `load` with each block of a tile's k, its stage, and the barrier that awaits its
// `bytes`. A lone warp takes about 8 clocks for an instruction, and a small tile's stage lasts only
// 250. So `a` and `b` have a warp each, and every choice is made outside this loop.
template <class C, class Load>
DEVICE void fill_stages(GemmShared<C>& shared, Cursor<C::STAGES>& stage, int first, int end, int bytes, Load load) {
#pragma unroll 1
  for (int block = first; block < end; ++block, stage.advance()) {
    shared.stages.await_freed(stage);
    if (elect_one()) {
      load(block, stage.slot, shared.stages.filled[stage.slot]);
      shared.stages.filled[stage.slot].arrive_expecting(bytes);
    }
  }
}

template <class C> DEVICE void load_b(const GemmParams& p, GemmShared<C>& shared) {
  constexpr int HALF_BYTES = C::TILE_N / 2 * TILE_K;
  const u64 policy = cache_policy(p.b_is_streamed);
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    const Source source = Source::of<C>(p, tile, 1);
    const HalvesOfB<C> b = {p, tile, source.map};
    const auto fill = [&](int bytes, auto load) {
      const int draw = Tickets::last_undrawn(tile);
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        if (part == 1) shared.tickets.want(p.work);
        fill_stages(shared, stage, part ? draw : 0, part ? tile.k_blocks : draw, bytes, load);
      }
    };
    if (uniform(tile.shares_b)) {
      const int half = uniform(cluster_rank());
      fill(2 * HALF_BYTES, [&](int block, int slot, Barrier& filled) {
        const Box box = b.box(half, source.first_k + block * TILE_K);
        tma_load_for_pair(shared.codes[slot].b + half * HALF_BYTES, b.map(half), box, filled, policy);
      });
    } else if (!C::GATED && !p.work.multicast) {
      fill(2 * HALF_BYTES, [&](int block, int slot, Barrier& filled) {
        tma_load(shared.codes[slot].b, source.map, b.box(0, source.first_k + block * TILE_K), filled, policy);
      });
    } else if (uniform(tile.rows) > 0) {
      fill(2 * HALF_BYTES, [&](int block, int slot, Barrier& filled) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          tma_load(shared.codes[slot].b + half * HALF_BYTES, b.map(half), b.box(half, source.first_k + block * TILE_K), filled, policy);
      });
    } else {
      fill(0, [](int, int, Barrier&) {});
    }
  }, p.work.early == EARLY_WEIGHTS);
  if (p.work.multicast) shared.stages.await_all_freed(stage);
}

// With the scales that are mapped. Only the rows in use are loaded: the others multiply stale data,
// and are never stored.
template <class C> DEVICE void load_a(const GemmParams& p, GemmShared<C>& shared) {
  constexpr int SCALE_BYTES = sizeof(float) * (C::TILE_M + SCALE_SLACK + (C::ROW_SCALES ? C::TILE_N : 0));
  const u64 policy = cache_policy(false);
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    const Source source = Source::of<C>(p, tile, 0);
    const int rows = uniform((tile.rows + p.a_box_rows - 1) & -p.a_box_rows), matrix = tile.group * p.a_per_group;
    const auto load_codes = [&](int block, int slot, Barrier& filled, int row) {
      const Box box = {source.first_k + block * TILE_K, tile.first_row + row, matrix};
      tma_load(shared.codes[slot].a + row * TILE_K, source.map, box, filled, policy);
    };
    const auto load_scales = [&](int block, int slot, Barrier& filled) {
      const int line = tile.first_k_block + block;
      tma_load(shared.scales[slot].a, &p.scale_descriptors[0], {tile.first_row & -SCALE_SLACK, line, matrix}, filled, policy);
      if constexpr (C::ROW_SCALES)
        tma_load(shared.scales[slot].b, &p.scale_descriptors[1], {tile.first_column, line, tile.group * p.b_per_group}, filled, policy);
    };
    const bool with_scales = p.scales_use_tma && rows > 0;
    const int bytes = rows * TILE_K + (with_scales ? SCALE_BYTES : 0);
    if (with_scales && rows == p.a_box_rows) {
      fill_stages(shared, stage, 0, tile.k_blocks, bytes, [&](int block, int slot, Barrier& filled) {
        load_codes(block, slot, filled, 0);
        load_scales(block, slot, filled);
      });
    } else {
      fill_stages(shared, stage, 0, tile.k_blocks, bytes, [&](int block, int slot, Barrier& filled) {
#pragma unroll 1
        for (int row = 0; row < rows; row += p.a_box_rows) load_codes(block, slot, filled, row);
        if (with_scales) load_scales(block, slot, filled);
      });
    }
  });
}

DEVICE const float* first_scale(const Scales& scales, const Tile& tile, int row) {
  return scales.first + tile.group * scales.group_stride + row * scales.row_stride +
         tile.first_k_block * scales.block_stride;
}

// Those that TMA does not load are copied one by one, which is why they may have any strides.
template <bool MAPPED, class C> DEVICE void copy_scales(const GemmParams& p, GemmShared<C>& shared, int lanes) {
  const int lane = lane_index();
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    // Of a gated tile's four runs of columns, the last two are those of the up weights.
    const Scales& weights = C::GATED && lane >= 2 ? p.gating.up_scales : p.b_scales;
    const int column = tile.first_column + (C::GATED && lane < 4 ? 0 : lane * (C::ROW_SCALES ? 1 : SCALE_COLUMNS));
    const int end_column = smaller(tile.first_column + C::TILE_N, p.work.n);
    const i64 b_step = weights.block_stride;
    const float* a = first_scale(p.a_scales, tile, tile.first_row + lane);
    const float* b = first_scale(weights, tile, C::ROW_SCALES ? column : column / TILE_K);
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance()) {
      shared.stages.await_freed(stage);
      auto& to = shared.scales[stage.slot];
      if (!MAPPED) {
#pragma unroll
        for (int i = 0; i < C::TILE_M; i += WAVE)
          if (lane + i < tile.rows) copy_async(to.of_rows(tile) + lane + i, a + i * p.a_scales.row_stride);
      }
#pragma unroll
      for (int i = 0; i < GemmShared<C>::B_SCALES; i += WAVE)
        if (column + i < end_column) copy_async(&to.b[lane + i], b + i * p.b_scales.row_stride);
      // A lane that does not arrive could otherwise fall a whole lap behind.
      __syncwarp();
      if (lane < lanes) shared.stages.filled[stage.slot].arrive_after_copies();
      a += p.a_scales.block_stride, b += b_step;
    }
  }, MAPPED && p.work.early == EARLY_WEIGHTS);
}

// Adding to the output reads it, and all blocks finish their tiles at about the same time. So its rows
// are brought into L2 a few at a time, during a tile's last blocks of k.
template <class C> DEVICE void prefetch_addend(const GemmParams& p, GemmShared<C>& shared) {
  constexpr int ROWS = 16;
  const int width = p.out_is_f32 ? 4 : 2;
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    const int bytes = smaller(C::TILE_N, p.work.n - tile.first_column) * width;
    const u8* first = locate(p.c, tile.group, tile.first_row) + i64(tile.first_column) * width;
    for (int left = tile.k_blocks - 1; left >= 0; --left, stage.advance()) {
      shared.stages.await_freed(stage);
      if (elect_one()) shared.stages.filled[stage.slot].arrive();
      if (const int row = left * ROWS + lane_index(); lane_index() < ROWS && row < tile.rows) prefetch_bytes(first + row * p.c.row_stride, bytes);
    }
  });
}

template <class C> DEVICE void gather_rows(const GemmParams& p, GemmShared<C>& shared, int first_row) {
  using Gathered = GatheredRows<smaller(C::TILE_M, GROUP_ROWS)>;
  const int lane = lane_index();
  Cursor<C::STAGES> stage;
  for_each_queued(shared.queue, [&](const Tile& tile) {
    Gathered gathered(p.gating.gather, tile.first_row + first_row, tile.rows - first_row);
    // Lanes 0 and 2 of the first warp also copy the scales of the gate and up weights.
    const Scales& weights = lane == 0 ? p.b_scales : p.gating.up_scales;
    const bool copies_b = first_row == 0 && (lane == 0 || lane == 2) && tile.rows > 0;
    const float* b = first_scale(weights, tile, tile.first_column / TILE_K);
    const i64 b_step = weights.block_stride;
    for (int block = tile.first_k_block; block < tile.first_k_block + tile.k_blocks; ++block, stage.advance()) {
      shared.stages.await_freed(stage);
      gathered.copy(shared.codes[stage.slot].a + first_row * TILE_K, block * TILE_K);
#pragma unroll
      for (int i = 0; i < Gathered::OWN; ++i) {
        const float* scale = p.a_scales.first + u64(gathered.own[i]) * u32(p.work.k_blocks) + block;
        if (lane + i * WAVE < gathered.rows) copy_async(shared.scales[stage.slot].of_rows(tile) + first_row + lane + i * WAVE, scale);
      }
      if (copies_b) copy_async(&shared.scales[stage.slot].b[lane], b);
      b += b_step;
      shared.stages.filled[stage.slot].arrive_after_copies();
    }
  });
}

}  // namespace sm90
