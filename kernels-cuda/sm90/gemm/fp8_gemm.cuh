// The block-scaled FP8 GEMM, a persistent and warp-specialized kernel. `C` is one row of variants.rs.
//
// This file follows the data: shared memory, the TMA producers, the consumers' mainloop and their tile loop.
// The kernel at its end gives each warp one of those roles. The producers for what TMA cannot load are in
// fp8_cp_async.cuh, and the epilogues are in fp8_epilogue.cuh.
//
// A gated GEMM is the first half of an expert. It multiplies each sorted row, which it may gather from its
// token, by 128 columns each of the gate and up weights, and stores their activation as FP8.
#pragma once

#include "sm90/gemm/fp8_cp_async.cuh"
#include "sm90/gemm/fp8_epilogue.cuh"

namespace nv {

// ---- Shared memory ----

template <class C> struct Fp8Shared {
  static constexpr int B_SCALES = C::ROW_SCALES ? C::TILE_N : 4;
  static constexpr int STORING_WARPS = C::SPLIT_K ? 1 : C::TILE_M / WARP_ROWS;

  // WGMMA reads 64 rows of `a` even if the tile is shorter. The extra rows are bytes of `b`, and are never stored.
  struct Codes {
    u8 a[C::TILE_M * TILE_K];
    u8 b[C::TILE_N * TILE_K];
  };

  // TMA starts on a multiple of 4 rows, so the scales of `a` lie up to 3 places further on.
  struct alignas(128) StageScales {
    float a[CONSUMER_WARPS * WARP_ROWS + SCALE_SLACK];
    alignas(C::ROW_SCALES ? 128 : 16) float b[B_SCALES];

    DEVICE float* of_rows(const Tile& tile) { return a + tile.first_row % SCALE_SLACK; }
  };

  // The codes and the store buffers come first, because the swizzle repeats every 1024 bytes of the address.
  Codes codes[C::STAGES];
  union {
    StoreBuffer store_buffers[STORING_WARPS][C::STORE_BUFFERS];
    // With split-K, this holds the partial sums of this block's rows from each block of the cluster in turn.
    float4 reduction[C::SPLIT_K ? C::TILE_M + MAX_CLUSTER - 1 : 1][C::TILE_N / 4];
  };
  StageScales scales[C::STAGES];
  TileQueue queue;
  TileCounter tile_counter;
  PdlHandover handover;
  Pipeline<C::STAGES> pipeline;
  Pipeline<1> reduction_pipeline;
};

// ---- TMA producers ----

// Where a tile's codes of `a` (operand 0) or `b` (operand 1) are. A K-grouped GEMM may have TMA descriptors
// for each group's range of k.
struct TmaSource {
  const TmaDescriptor* descriptor;
  int first_k;

  template <class C> static DEVICE TmaSource of(const GemmParams& p, const Tile& tile, int operand) {
    if (!C::ROW_SCALES || !p.group_descriptors || tile.k_blocks == 0) return {operand ? &p.b : &p.a, tile.first_k_block * TILE_K};
    const TmaDescriptor* descriptor = p.group_descriptors + 2 * i64(tile.group) + operand;
    acquire_tma_descriptor(descriptor);
    return {descriptor, 0};
  }
};

// With multicast, `b` is loaded in halves, and each block loads one half for both. A gated GEMM also loads
// halves, which are the same columns of the gate and the up weights.
template <class C> struct HalvesOfB {
  static constexpr int ROWS = C::TILE_N / 2;

  const Tile& tile;
  const TmaDescriptor *whole, *up;
  int matrix;

  DEVICE HalvesOfB(const GemmParams& p, const Tile& tile, const TmaDescriptor* of_group)
      : tile(tile), whole(of_group), up(&p.gating.up), matrix(tile.group * p.b_per_group) {
    if constexpr (C::ROW_SCALES) return;
    if (tile.group == p.shared_weights.group) whole = &p.shared_weights.codes[0], up = &p.shared_weights.codes[1], matrix = 0;
    // Otherwise ptxas works the addresses out again for each load.
    const auto pinned = [](const TmaDescriptor* descriptor) { return reinterpret_cast<const TmaDescriptor*>(wave_read(u64(descriptor), 0)); };
    whole = pinned(whole), matrix = uniform(matrix);
    if constexpr (C::GATED) up = pinned(up);
  }

  DEVICE const TmaDescriptor* descriptor(int half) const { return C::GATED && half ? up : whole; }
  DEVICE TmaCoord coord(int half, int k) const { return {k, tile.first_column + (C::GATED ? 0 : half * ROWS), matrix}; }
};

// For each block of k, one lane calls `load` with the block, its stage, and the mbarrier that expects `bytes`.
// A lone warp takes about 8 clocks for an instruction, and a small tile's stage lasts only 250. So `a` and
// `b` have a warp each, and every choice is made outside this loop.
template <class C, class Load>
DEVICE void producer_loop(Fp8Shared<C>& shared, PipelineState<C::STAGES>& state, int first, int end, int bytes, Load load) {
#pragma unroll 1
  for (int block = first; block < end; ++block, state.advance()) {
    shared.pipeline.producer_acquire(state);
    if (elect_one()) {
      load(block, state.stage, shared.pipeline.full[state.stage]);
      shared.pipeline.full[state.stage].arrive_and_expect_tx(bytes);
    }
  }
}

template <CacheHint HINT, class C> DEVICE void produce_b(const GemmParams& p, Fp8Shared<C>& shared) {
  constexpr int HALF_BYTES = C::TILE_N / 2 * TILE_K;
  PipelineState<C::STAGES> state;
  for_each_queued_tile(shared.queue, [&](const Tile& tile) {
    const TmaSource source = TmaSource::of<C>(p, tile, 1);
    const HalvesOfB<C> b(p, tile, source.descriptor);
    // The loop over k runs in two parts, and the next tile is requested between them.
    const auto fill = [&](int bytes, auto load) {
      const int middle = TileCounter::blocks_before_request(tile);
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        if (part == 1) shared.tile_counter.request(p.work);
        producer_loop(shared, state, part ? middle : 0, part ? tile.k_blocks : middle, bytes, load);
      }
    };
    if (uniform(tile.multicasts_b)) {
      const int half = uniform(cluster_rank());
      fill(2 * HALF_BYTES, [&](int block, int stage, Mbarrier& full) {
        const TmaCoord at = b.coord(half, source.first_k + block * TILE_K);
        tma_load_multicast<HINT>(shared.codes[stage].b + half * HALF_BYTES, b.descriptor(half), at, full);
      });
    } else if (!C::GATED && !p.work.multicast) {
      fill(2 * HALF_BYTES, [&](int block, int stage, Mbarrier& full) {
        tma_load<HINT>(shared.codes[stage].b, b.whole, b.coord(0, source.first_k + block * TILE_K), full);
      });
    } else if (uniform(tile.rows) > 0) {
      fill(2 * HALF_BYTES, [&](int block, int stage, Mbarrier& full) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          tma_load<HINT>(shared.codes[stage].b + half * HALF_BYTES, b.descriptor(half), b.coord(half, source.first_k + block * TILE_K), full);
      });
    } else {
      fill(0, [](int, int, Mbarrier&) {});
    }
  }, p.work.early == EARLY_WEIGHTS);
  if (p.work.multicast) shared.pipeline.producer_tail(state);
}

// Loads `a`, and the scales that have TMA descriptors. Only the rows in use are loaded. The others multiply
// stale data, and are never stored.
template <class C> DEVICE void produce_a(const GemmParams& p, Fp8Shared<C>& shared) {
  constexpr int SCALE_BYTES = sizeof(float) * (C::TILE_M + SCALE_SLACK + (C::ROW_SCALES ? C::TILE_N : 0));
  PipelineState<C::STAGES> state;
  for_each_queued_tile(shared.queue, [&](const Tile& tile) {
    const TmaSource source = TmaSource::of<C>(p, tile, 0);
    const int rows = uniform((tile.rows + p.a_box_rows - 1) & -p.a_box_rows), matrix = tile.group * p.a_per_group;
    const auto load_codes = [&](int block, int stage, Mbarrier& full, int row) {
      const TmaCoord at = {source.first_k + block * TILE_K, tile.first_row + row, matrix};
      tma_load(shared.codes[stage].a + row * TILE_K, source.descriptor, at, full);
    };
    const auto load_scales = [&](int block, int stage, Mbarrier& full) {
      const int line = tile.first_k_block + block;
      // The consumers read the scales through the generic proxy, and TMA overwrites them through the async proxy.
      // The codes need no fence, since WGMMA reads them, and so they are already on their way.
      fence_proxy_async_shared();
      tma_load(shared.scales[stage].a, &p.scale_descriptors[0], {tile.first_row & -SCALE_SLACK, line, matrix}, full);
      if constexpr (C::ROW_SCALES)
        tma_load(shared.scales[stage].b, &p.scale_descriptors[1], {tile.first_column, line, tile.group * p.b_per_group}, full);
    };
    const bool with_scales = p.scales_use_tma && rows > 0;
    const int bytes = rows * TILE_K + (with_scales ? SCALE_BYTES : 0);
    if (with_scales && rows == p.a_box_rows) {
      producer_loop(shared, state, 0, tile.k_blocks, bytes, [&](int block, int stage, Mbarrier& full) {
        load_codes(block, stage, full, 0);
        load_scales(block, stage, full);
      });
    } else {
      producer_loop(shared, state, 0, tile.k_blocks, bytes, [&](int block, int stage, Mbarrier& full) {
#pragma unroll 1
        for (int row = 0; row < rows; row += p.a_box_rows) load_codes(block, stage, full, row);
        if (with_scales) load_scales(block, stage, full);
      });
    }
  });
}

// ---- Consumer mainloop ----

// A chunk is the 64 x CHUNK_N part of a tile that one WGMMA covers. Usually each warpgroup has 64 of the
// tile's rows. If its two chunks are stacked, it has half of the columns instead, and reads their scales once
// for both chunks. A tile with few rows then takes half the time, too.
template <class C> struct ChunkLayout {
  static constexpr int COUNT = C::TILE_N / C::CHUNK_N;
  static constexpr bool STACKED = COUNT == 2 && !C::GATED;

  static DEVICE int warpgroup_row(int warp, int chunk) { return (STACKED ? chunk : warp / 4) * WGMMA_M; }
  static DEVICE int row(int warp, int chunk) { return warpgroup_row(warp, chunk) + warp % 4 * WARP_ROWS; }
  static DEVICE int column(int warp, int chunk) { return (STACKED ? warp / 4 : chunk) * C::CHUNK_N; }
};

// WGMMA's FP8 accumulator drops small terms. So each step sums one block of k into partial accumulators, and
// then promotes those: it scales them and adds them to the FP32 accumulators. While one warpgroup promotes,
// the other has the tensor cores.
template <class C> class Fp8Mainloop {
  using Layout = ChunkLayout<C>;

 public:
  static constexpr int CHUNKS = Layout::COUNT;

  DEVICE Fp8Mainloop(const GemmParams& p, Fp8Shared<C>& shared, int warp) : p(p), shared(shared), warp(warp) {}

  // Multiplies one tile. It calls `previous_epilogue` with each chunk while the tensor cores are busy with the
  // first block of k. The accumulators still hold the previous tile then, and storing it costs little time.
  template <class Overlapped> DEVICE void run(const Tile& tile, Overlapped previous_epilogue) {
    const int k_blocks = uniform(tile.k_blocks), rows = uniform(tile.rows);
    scale_row = tile.first_row % SCALE_SLACK + Layout::row(warp, 0) + lane_index() / 4;
    columns_in_first_block = TILE_K - uniform(tile.first_column) % TILE_K;
    // Even a tile with nothing to multiply takes the first step, on stale data, to store the tile before it.
    if (k_blocks > 0) wait_for_stage(state);
    first_step(k_blocks > 0, previous_epilogue);
    if (rows <= Layout::warpgroup_row(warp, 0) || k_blocks <= 1) {
#pragma unroll 1
      for (int block = 1; block < k_blocks; ++block, state.advance()) {
        shared.pipeline.consumer_wait(state);
        release_stage();
      }
    } else if (Layout::STACKED && rows <= WGMMA_M) {
      later_steps<1>(k_blocks - 1);
    } else {
      later_steps<CHUNKS>(k_blocks - 1);
    }
  }

  // Returns one chunk of a tile that `run` has finished.
  DEVICE auto& accumulators(const Tile& tile, int chunk) {
    if (uniform(tile.k_blocks) == 0) {
#pragma unroll
      for (float& value : accum[chunk]) value = 0;
    }
    return accum[chunk];
  }

 private:
  static constexpr int CHUNK_ACCUM = C::CHUNK_N / 2, ROW_SETS = Layout::STACKED ? 2 : 1;
  // A run of columns has one scale. Chunks of 128 columns start on a scale block; the others may straddle two.
  static constexpr int RUN = C::CHUNK_N == TILE_K ? TILE_K : SCALE_COLUMNS, RUNS = !C::ALIGNED ? 2 : C::TILE_N / ROW_SETS / RUN;
  // If every column has a scale, a lane needs this many pairs of them.
  static constexpr int PAIRS = C::ROW_SCALES ? CHUNK_ACCUM / 4 : 1;
  // The widest plain tile gains 1% from shorter gaps between its WGMMAs, so its loop is unrolled twice and it
  // releases each stage during the next step. The other tiles lose more than that by loading later.
  static constexpr bool RELEASES_LATE = Layout::STACKED && !C::ROW_SCALES;
  using Partial = float[CHUNK_ACCUM];

  // The shared memory descriptors and the scales of one stage.
  struct Operands {
    u32 a, b;
    float row_scales[2 * ROW_SETS];
    float run_scales[RUNS];
    float2 column_scales[PAIRS];
  };

  // A stage that is still to be released, in this many blocks of the cluster.
  struct PendingRelease {
    int stage, blocks;
  };

  const GemmParams& p;
  Fp8Shared<C>& shared;
  int warp;
  PipelineState<C::STAGES> state;
  int scale_row, columns_in_first_block;
  // If it knew that all lanes agree, ptxas would wait for these scales, to move them to uniform registers.
  int first_run = (Layout::column(warp, 0) + unhoisted_lane_index()) / SCALE_COLUMNS;
  Operands ahead = {smem_descriptor(shared.codes), smem_descriptor(shared.codes)};
  float partials[C::BURST > 1 ? 2 : 1][CHUNK_ACCUM] = {};
  float accum[CHUNKS][CHUNK_ACCUM] = {};

  // Waits until a stage is full, and reads its scales. This is done a step ahead: shared memory is slow to
  // answer while WGMMA reads it, and whatever a warp does between its WGMMAs leaves the tensor cores idle.
  DEVICE void wait_for_stage(PipelineState<C::STAGES> at) {
    const u32 offset = at.stage * (sizeof(shared.codes[0]) / 16);
    ahead.a = smem_descriptor(shared.codes[0].a) + Layout::warpgroup_row(warp, 0) * (TILE_K / 16) + offset;
    ahead.b = smem_descriptor(shared.codes[0].b) + Layout::column(warp, 0) * (TILE_K / 16) + offset;
    shared.pipeline.consumer_wait(at);
    // cp.async wrote the gathered rows through the generic proxy, and WGMMA reads them through the async proxy.
    if constexpr (C::GATHERS) fence_proxy_async_shared();
    const auto& scales = shared.scales[at.stage];
#pragma unroll
    for (int i = 0; i < 2 * ROW_SETS; ++i) ahead.row_scales[i] = scales.a[scale_row + i % 2 * 8 + i / 2 * WGMMA_M];
    if constexpr (C::ROW_SCALES) {
      const float2* pairs = reinterpret_cast<const float2*>(scales.b + Layout::column(warp, 0)) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) ahead.column_scales[i] = pairs[4 * i];
    } else {
#pragma unroll
      for (int i = 0; i < RUNS; ++i) ahead.run_scales[i] = scales.b[first_run + i * RUN / SCALE_COLUMNS];
    }
  }

  template <class Overlapped> DEVICE void first_step(bool loaded, Overlapped previous_epilogue) {
    Operands operands = ahead;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      issue_wgmmas(partials[0], operands, chunk);
      previous_epilogue(chunk);
      promote<true, 0>(partials[0], chunk, operands, loaded && chunk == CHUNKS - 1, [] {});
    }
    if (loaded) state.advance();
  }

  // Takes the remaining `left` steps, on the first COUNT chunks.
  template <int COUNT> DEVICE void later_steps(int left) {
    wait_for_stage(state);
    if constexpr (C::BURST > 1) {
#pragma unroll 1
      for (; left >= C::BURST; left -= C::BURST) burst(left > C::BURST);
    }
    PendingRelease pending = {};
    if constexpr (RELEASES_LATE) {
#pragma unroll 1
      for (; left > 2; left -= 2) step<COUNT>(true, pending), step<COUNT>(true, pending);
    }
#pragma unroll 1
    for (; left > 0; --left) step<COUNT>(left > 1, pending);
    if constexpr (RELEASES_LATE) shared.pipeline.consumer_release_cluster(pending.stage, pending.blocks);
  }

  // Multiplies one block of k. The last chunk's WGMMAs hide the wait for the next stage.
  template <int COUNT> DEVICE void step(bool more, PendingRelease& pending) {
    Operands operands = ahead;
    const PipelineState<C::STAGES> next = state.next();
#pragma unroll
    for (int chunk = 0; chunk < COUNT; ++chunk) {
      const bool last = chunk == COUNT - 1;
      issue_wgmmas(partials[0], operands, chunk);
      if (RELEASES_LATE && chunk == 0) {
        shared.pipeline.consumer_release_cluster(pending.stage, pending.blocks);
        pending = {state.stage, 1 + p.work.multicast};
      }
      promote<false, 0>(partials[0], chunk, operands, last && !RELEASES_LATE, [&] {
        if (last && more) wait_for_stage(next);
      });
    }
    state = next;
  }

  // Takes BURST steps that overlap: each is issued before the previous one is promoted. The overlap has to
  // end somewhere, because ptxas serializes WGMMAs that are in flight at the end of a loop's body.
  DEVICE void burst(bool more) requires(CHUNKS == 1) {
    issue_wgmmas(partials[0], ahead, 0);
#pragma unroll
    for (int i = 0; i < C::BURST; ++i, state.advance()) {
      Operands operands = ahead;
      if (i + 1 < C::BURST) {
        wait_for_stage(state.next());
        issue_wgmmas(partials[(i + 1) % 2], ahead, 0);
        promote<false, 1>(partials[i % 2], 0, operands, true, [] {});
      } else {
        if (more) wait_for_stage(state.next());
        promote<false, 0>(partials[i % 2], 0, operands, true, [] {});
      }
    }
  }

  DEVICE void issue_wgmmas(Partial& partial, const Operands& operands, int chunk) {
    const u32 a = operands.a + (Layout::STACKED ? chunk * WGMMA_M * TILE_K / 16 : 0);
    const u32 b = operands.b + (Layout::STACKED ? 0 : chunk * C::CHUNK_N * TILE_K / 16);
    fence_operands(partial);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < TILE_K; k += 32) wgmma_e4m3(partial, a + k / 16, b + k / 16, k > 0);
    wgmma_commit();
  }

  // Calls `meanwhile`, waits for the WGMMAs, and adds their scaled results to the accumulators.
  template <bool FIRST, int PENDING>
  DEVICE void promote(Partial& partial, int chunk, Operands& operands, bool releases, auto meanwhile) requires(!C::ROW_SCALES) {
    meanwhile();
    const float* rows = operands.row_scales + (Layout::STACKED ? 2 * chunk : 0);
    const float* runs = operands.run_scales + (Layout::STACKED ? 0 : chunk * C::CHUNK_N / RUN);
    wgmma_wait<PENDING>();
    fence_operands(partial);
    fence_operands(operands.row_scales);
    if (releases) release_stage();
    const auto of_column = [&](int column) {
      if constexpr (!C::ALIGNED) return column / 16 * 16 < columns_in_first_block ? runs[0] : runs[1];
      else return runs[column / RUN];
    };
#pragma unroll
    for (int i = 0; i < CHUNK_ACCUM; ++i) add_scaled<FIRST>(accum[chunk][i], partial[i], rows[i / 2 % 2] * of_column(2 * i));
  }

  // Here every accumulator has a scale of its own. Those are worked out while the tensor cores are still busy.
  template <bool FIRST, int PENDING>
  DEVICE void promote(Partial& partial, int chunk, Operands& operands, bool releases, auto meanwhile) requires(C::ROW_SCALES) {
    Partial scales;
#pragma unroll
    for (int i = 0; i < CHUNK_ACCUM; ++i) {
      const float2 columns = operands.column_scales[i / 4];
      scales[i] = operands.row_scales[2 * chunk + i / 2 % 2] * (i % 2 ? columns.y : columns.x);
    }
    fence_operands(scales);
    meanwhile();
    wgmma_wait<PENDING>();
    fence_operands(partial);
    if (releases) release_stage();
#pragma unroll
    for (int i = 0; i < CHUNK_ACCUM; ++i) add_scaled<FIRST>(accum[chunk][i], partial[i], scales[i]);
  }

  template <bool FIRST> DEVICE void add_scaled(float& sum, float partial, float scale) {
    sum = FIRST ? partial * scale : fmaf(partial, scale, sum);
  }

  // A multicast load lands in both blocks, so each block's producers wait for the consumers of both.
  DEVICE void release_stage() {
    if constexpr (C::SPLIT_K) shared.pipeline.consumer_release(state.stage);
    else shared.pipeline.consumer_release_cluster(state.stage, 1 + p.work.multicast);
  }
};

// ---- Consumer tile loop: mainloop, then epilogue ----

template <class C> DEVICE void consume_tiles(const GemmParams& p, Fp8Shared<C>& shared, int warp) requires(!C::SPLIT_K) {
  Fp8Mainloop<C> mainloop(p, shared, warp);
  Fp8Epilogue<C::STORE_BUFFERS> epilogue{p, shared.store_buffers[warp % shared.STORING_WARPS]};
  TileQueue& queue = shared.queue;
  int previous = -1;
  for (TileQueue::State state;; previous = state.stage, state.advance()) {
    const Tile& tile = queue.wait(state);
    if constexpr (C::GATED) {
      if (uniform(tile.rows) == NO_MORE_TILES) return epilogue.finish();
      // This epilogue cannot overlap the next tile: it needs both chunks at once, and the partials' registers.
      mainloop.run(tile, [](int) {});
      epilogue.store_activated(tile, warp * WARP_ROWS, mainloop.accumulators(tile, 0), mainloop.accumulators(tile, 1));
      queue.release(state.stage);
      if (previous < 0) shared.handover.arrive();
    } else {
      mainloop.run(tile, [&](int chunk) {
        if (previous < 0) return;
        const Tile& done = queue.tiles[previous];
        epilogue.store(done, ChunkLayout<C>::row(warp, chunk), ChunkLayout<C>::column(warp, chunk), mainloop.accumulators(done, chunk));
        if (chunk == mainloop.CHUNKS - 1) queue.release(previous);
      });
      if (uniform(tile.rows) == NO_MORE_TILES) return epilogue.finish();
    }
  }
}

template <class C> DEVICE void consume_tiles(const GemmParams& p, Fp8Shared<C>& shared, int warp) requires(C::SPLIT_K) {
  Fp8Mainloop<C> mainloop(p, shared, warp);
  PipelineState<1> state;
  bool is_first = true;
  for_each_queued_tile(shared.queue, [&](const Tile& tile) {
    mainloop.run(tile, [](int) {});
    SplitKEpilogue<C> epilogue(p, shared, tile, warp, state);
#pragma unroll
    for (int chunk = 0; chunk < mainloop.CHUNKS; ++chunk) epilogue.send(chunk * C::CHUNK_N, mainloop.accumulators(tile, chunk));
    epilogue.reduce_and_store();
    state.advance();
    if (C::GATED && is_first) shared.handover.arrive();
    is_first = false;
  });
  shared.reduction_pipeline.producer_tail(state);
}

// ---- Kernel ----

// What `run_warp_specialized` needs to know, in the order in which it asks.
template <class C> struct Fp8Gemm {
  using Raster = Rasterization<C::TILE_M, C::GATED ? C::TILE_N / 2 : C::TILE_N, C::TILE_M>;
  static constexpr int RESIDENT = C::RESIDENT;
  static constexpr bool GATED = C::GATED;
  // A lane that gathers keeps the tokens of 16 rows in registers.
  static constexpr int PRODUCER_REGISTERS = C::GATHERS ? 56 : 40;

  const GemmParams& p;
  Fp8Shared<C>& shared;

  // The lanes that copy what TMA does not, or the one that arrives for `prefetch_addend`.
  DEVICE int copying_lanes() const {
    if (C::GATHERS) return ceil_div(C::TILE_M, WGMMA_M) * WAVE;
    return !p.scales_use_tma ? WAVE : C::ROW_SCALES ? p.c.first != nullptr : !C::ALIGNED ? 2 : C::TILE_N / SCALE_COLUMNS;
  }

  // The extra producer warps in use, and their arrivals on each `full` mbarrier.
  DEVICE int extra_producers() const { return !C::GATHERS + ceil_div(copying_lanes(), WAVE); }
  DEVICE int extra_arrivals() const { return !C::GATHERS + copying_lanes(); }

  DEVICE void init_barriers() { shared.reduction_pipeline.init(0, 1, CONSUMER_WARPS * cluster_size()); }

  // Each consumer warp prefetches one TMA descriptor.
  DEVICE void prefetch_descriptor(int warp) {
    if (warp == 0 && !C::GATHERS) prefetch_tma_descriptor(&p.a);
    if (warp == 1) prefetch_tma_descriptor(&p.b);
    if (warp == 2 && !C::GATED && !C::SPLIT_K) prefetch_tma_descriptor(&p.out_descriptor);
    if (warp == 3 && C::GATED) prefetch_tma_descriptor(&p.gating.up);
    if (warp >= 4 && warp <= 4 + C::ROW_SCALES && p.scales_use_tma) prefetch_tma_descriptor(&p.scale_descriptors[warp - 4]);
  }

  // With split-K, each block of the cluster takes a part of the tile's range of k.
  DEVICE Tile own_part(Tile tile) {
    if constexpr (C::SPLIT_K) {
      const u32 blocks = tile.k_blocks, start = blocks * cluster_rank() / cluster_size();
      tile.first_k_block += start;
      tile.k_blocks = blocks * (cluster_rank() + 1) / cluster_size() - start;
    }
    return tile;
  }

  DEVICE void main_producer() {
    if (p.b_is_streamed) produce_b<CacheHint::EVICT_FIRST>(p, shared);
    else produce_b<CacheHint::NONE>(p, shared);
  }

  DEVICE void extra_producer(int index) {
    if constexpr (C::GATHERS) produce_gathered_a(p, shared, index * WGMMA_M);
    else if (index == 0) produce_a(p, shared);
    else if (p.scales_use_tma && C::ROW_SCALES) prefetch_addend(p, shared);
    else if (p.scales_use_tma) produce_scales<true>(p, shared, copying_lanes());
    else produce_scales<false>(p, shared, WAVE);
  }

  DEVICE void consumer(int warp) { consume_tiles(p, shared, warp); }
};

template <class C> DEVICE void fp8_gemm(const GemmParams& p) {
  static_assert(!C::ALIGNED ? C::CHUNK_N == C::TILE_N && C::TILE_N < TILE_K : C::ROW_SCALES || C::CHUNK_N % SCALE_COLUMNS == 0);
  run_warp_specialized(Fp8Gemm<C>{p, shared_memory<Fp8Shared<C>, C::SHARED_BYTES>()}, p.work);
}

}  // namespace nv
