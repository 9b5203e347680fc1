// The main loop of the GEMM's two math warpgroups.
//
// WGMMA's FP8 accumulator drops small terms, so each 128 of k is summed on its own, then scaled and
// added to FP32 registers. While one warpgroup does that, the other has the tensor cores.
#pragma once

#include "sm90/gemm_shared.cuh"

namespace sm90 {

template <class C> class Multiplier {
  using Place = Chunks<C>;

 public:
  static constexpr int CHUNKS = Place::COUNT;

  DEVICE Multiplier(const GemmParams& p, GemmShared<C>& shared, int warp) : p(p), shared(shared), warp(warp) {}

  // Calls `retire` with each chunk while the tensor cores are busy with its first block of k. The
  // previous tile's product is still there then, and its stores cost little time.
  template <class Retire> DEVICE void multiply(const Tile& tile, Retire retire) {
    const int k_blocks = uniform(tile.k_blocks), rows = uniform(tile.rows);
    scale_row = tile.first_row % SCALE_SLACK + Place::row(warp, 0) + lane_index() / 4;
    // Even a tile with nothing to multiply takes this step, on stale data, to retire the one before.
    if (k_blocks > 0) await_stage(stage);
    first_step(k_blocks > 0, retire);
    if (rows <= Place::group_row(warp, 0) || k_blocks <= 1) {
#pragma unroll 1
      for (int block = 1; block < k_blocks; ++block, stage.advance()) {
        shared.stages.await_filled(stage);
        release_stage();
      }
    } else if (Place::STACKED && rows <= GROUP_ROWS) {
      take_steps<1>(k_blocks - 1);
    } else {
      take_steps<CHUNKS>(k_blocks - 1);
    }
  }

  // One chunk of the product of a tile that `multiply` has finished.
  DEVICE auto& product(const Tile& tile, int chunk) {
    if (uniform(tile.k_blocks) == 0) {
#pragma unroll
      for (float& sum : sums[chunk]) sum = 0;
    }
    return sums[chunk];
  }

 private:
  static constexpr int CHUNK_SUMS = C::CHUNK_N / 2, ROW_SETS = Place::STACKED ? 2 : 1;
  // Chunks of 128 columns start on a scale block; the others may straddle two.
  static constexpr int RUN = C::CHUNK_N == TILE_K ? TILE_K : SCALE_COLUMNS, RUNS = C::TILE_N / ROW_SETS / RUN;
  // With a scale for each column: a lane's pairs of them.
  static constexpr int PAIRS = C::ROW_SCALES ? CHUNK_SUMS / 4 : 1;
  // The widest plain tile gains 1% from shorter gaps between its WGMMAs: it takes two steps to a loop, and
  // frees each stage during the next step. The others lose more than that by loading later.
  static constexpr bool FREES_LATE = Place::STACKED && !C::ROW_SCALES;
  using Partial = float[CHUNK_SUMS];

  // What a step needs to know of its stage.
  struct Operands {
    u32 a, b;
    float row_scales[2 * ROW_SETS];
    float run_scales[RUNS];
    float2 column_scales[PAIRS];
  };

  // A stage to free, in this many blocks.
  struct Owed {
    int slot, blocks;
  };

  const GemmParams& p;
  GemmShared<C>& shared;
  int warp;
  Cursor<C::STAGES> stage;
  int scale_row;
  // If it knew that all lanes agree, ptxas would wait for these scales, to move them to uniform registers.
  int first_run = (Place::column(warp, 0) + unhoisted_lane_index()) / SCALE_COLUMNS;
  Operands ahead = {matrix_descriptor(shared.codes), matrix_descriptor(shared.codes)};
  float partials[C::BURST > 1 ? 2 : 1][CHUNK_SUMS] = {};
  float sums[CHUNKS][CHUNK_SUMS] = {};

  // Done a step ahead: shared memory is slow to answer while WGMMA reads it, and whatever a warp does
  // between its WGMMAs leaves the tensor cores idle.
  DEVICE void await_stage(Cursor<C::STAGES> at) {
    const u32 offset = at.slot * (sizeof(shared.codes[0]) / 16);
    ahead.a = matrix_descriptor(shared.codes[0].a) + Place::group_row(warp, 0) * (TILE_K / 16) + offset;
    ahead.b = matrix_descriptor(shared.codes[0].b) + Place::column(warp, 0) * (TILE_K / 16) + offset;
    shared.stages.await_filled(at);
    // Gathered rows were written by plain copies, which WGMMA's reads have to follow.
    if constexpr (C::GATHERS) fence_async();
    const auto& scales = shared.scales[at.slot];
#pragma unroll
    for (int i = 0; i < 2 * ROW_SETS; ++i) ahead.row_scales[i] = scales.a[scale_row + i % 2 * 8 + i / 2 * GROUP_ROWS];
    if constexpr (C::ROW_SCALES) {
      const float2* pairs = reinterpret_cast<const float2*>(scales.b + Place::column(warp, 0)) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) ahead.column_scales[i] = pairs[4 * i];
    } else {
#pragma unroll
      for (int i = 0; i < RUNS; ++i) ahead.run_scales[i] = scales.b[first_run + i * RUN / SCALE_COLUMNS];
    }
  }

  template <int COUNT> DEVICE void take_steps(int left) {
    await_stage(stage);
    if constexpr (C::BURST > 1) {
#pragma unroll 1
      for (; left >= C::BURST; left -= C::BURST) burst(left > C::BURST);
    }
    Owed owed = {};
    if constexpr (FREES_LATE) {
#pragma unroll 1
      for (; left > 2; left -= 2) step<COUNT>(true, owed), step<COUNT>(true, owed);
    }
#pragma unroll 1
    for (; left > 0; --left) step<COUNT>(left > 1, owed);
    if constexpr (FREES_LATE) shared.stages.free_in_cluster(owed.slot, owed.blocks);
  }

  template <class Retire> DEVICE void first_step(bool loaded, Retire retire) {
    Operands operands = ahead;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      start(partials[0], operands, chunk);
      retire(chunk);
      promote<true, 0>(partials[0], chunk, operands, loaded && chunk == CHUNKS - 1, [] {});
    }
    if (loaded) stage.advance();
  }

  // The last chunk's WGMMAs hide the wait for the next stage.
  template <int COUNT> DEVICE void step(bool more, Owed& owed) {
    Operands operands = ahead;
    const Cursor<C::STAGES> next = stage.next();
#pragma unroll
    for (int chunk = 0; chunk < COUNT; ++chunk) {
      const bool last = chunk == COUNT - 1;
      start(partials[0], operands, chunk);
      if (FREES_LATE && chunk == 0) {
        shared.stages.free_in_cluster(owed.slot, owed.blocks);
        owed = {stage.slot, 1 + p.work.multicast};
      }
      promote<false, 0>(partials[0], chunk, operands, last && !FREES_LATE, [&] {
        if (last && more) await_stage(next);
      });
    }
    stage = next;
  }

  // Steps that overlap: each is started before the one ahead of it is promoted. They cannot simply go
  // on in this way, since ptxas serializes WGMMAs that are in flight at the end of a loop's body.
  DEVICE void burst(bool more) requires(CHUNKS == 1) {
    start(partials[0], ahead, 0);
#pragma unroll
    for (int i = 0; i < C::BURST; ++i, stage.advance()) {
      Operands operands = ahead;
      if (i + 1 < C::BURST) {
        await_stage(stage.next());
        start(partials[(i + 1) % 2], ahead, 0);
        promote<false, 1>(partials[i % 2], 0, operands, true, [] {});
      } else {
        if (more) await_stage(stage.next());
        promote<false, 0>(partials[i % 2], 0, operands, true, [] {});
      }
    }
  }

  DEVICE void start(Partial& partial, const Operands& operands, int chunk) {
    const u32 a = operands.a + (Place::STACKED ? chunk * GROUP_ROWS * TILE_K / 16 : 0);
    const u32 b = operands.b + (Place::STACKED ? 0 : chunk * C::CHUNK_N * TILE_K / 16);
    pin(partial);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < TILE_K; k += 32) wgmma_e4m3(partial, a + k / 16, b + k / 16, k > 0);
    wgmma_commit();
  }

  // Calls `meanwhile` just before it waits for the partial sums.
  template <bool FIRST, int PENDING>
  DEVICE void promote(Partial& partial, int chunk, Operands& operands, bool frees_stage, auto meanwhile) requires(!C::ROW_SCALES) {
    meanwhile();
    const float* rows = operands.row_scales + (Place::STACKED ? 2 * chunk : 0);
    const float* runs = operands.run_scales + (Place::STACKED ? 0 : chunk * C::CHUNK_N / RUN);
    wgmma_wait<PENDING>();
    pin(partial);
    pin(operands.row_scales);
    if (frees_stage) release_stage();
#pragma unroll
    for (int i = 0; i < CHUNK_SUMS; ++i) add_scaled<FIRST>(sums[chunk][i], partial[i], rows[i / 2 % 2] * runs[2 * i / RUN]);
  }

  // Every sum has a scale of its own. Those are worked out while the tensor cores are still busy.
  template <bool FIRST, int PENDING>
  DEVICE void promote(Partial& partial, int chunk, Operands& operands, bool frees_stage, auto meanwhile) requires(C::ROW_SCALES) {
    Partial scales;
#pragma unroll
    for (int i = 0; i < CHUNK_SUMS; ++i) {
      const float2 columns = operands.column_scales[i / 4];
      scales[i] = operands.row_scales[2 * chunk + i / 2 % 2] * (i % 2 ? columns.y : columns.x);
    }
    pin(scales);
    meanwhile();
    wgmma_wait<PENDING>();
    pin(partial);
    if (frees_stage) release_stage();
#pragma unroll
    for (int i = 0; i < CHUNK_SUMS; ++i) add_scaled<FIRST>(sums[chunk][i], partial[i], scales[i]);
  }

  template <bool FIRST> DEVICE void add_scaled(float& sum, float partial, float scale) {
    sum = FIRST ? partial * scale : fmaf(partial, scale, sum);
  }

  // A pair's loads land in both blocks, so each block's loaders wait for the warps of both.
  DEVICE void release_stage() {
    if constexpr (C::SPLIT_K) shared.stages.free(stage.slot);
    else shared.stages.free_in_cluster(stage.slot, 1 + p.work.multicast);
  }
};

}  // namespace sm90
