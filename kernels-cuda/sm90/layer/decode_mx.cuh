// The decode layer's mainloop for MX weights, which it decodes to BF16 in registers for mma.sync. Its inputs are BF16.
//
// Decoding keeps pace with memory only if each scheduler has several warps to choose from, so a stage holds several
// tiles. Shuffled weights need no TMA descriptor: the codes of 16 rows are one run of bytes, and so are the scales of 32.
#pragma once

#include "sm90/layer/decode_pipeline.cuh"

namespace nv {

template <bool IS_FP4> struct MxDecode {
  static constexpr int WIDTH = DECODE_MX_WIDTH, SPLIT = DECODE_MX_SPLIT, SHARED_BYTES = DECODE_SHARED_BYTES[1];
  static constexpr bool IS_MX = true, FP4 = IS_FP4;
  // Three warps issue TMA loads, and each lane of the fourth copies scales.
  static constexpr int ARRIVALS = 3 + WAVE;
  // Of one warp's strip of a tile.
  static constexpr int STRIP_BYTES = WARP_ROWS * DECODE_K >> FP4, BLOCKS = DECODE_K / MX_BLOCK;

  struct alignas(1024) Codes {
    u8 weights[DECODE_STRIPS][SPLIT][STRIP_BYTES];
    u16 inputs[SPLIT][WIDTH * DECODE_K];
  };
  struct alignas(16) StageScales {
    float inputs[SPLIT][WIDTH];
    u32 weights[SPLIT][DECODE_STRIPS * WARP_ROWS];
    // A bit for each strip that exists, and then one for each tile.
    u32 loaded;
  };

  // ---- Producers ----

  static DEVICE int tiles_from(const TileRun& run, u32 tile) { return smaller<u32>(run.end - tile, SPLIT); }
  static DEVICE int first_row(const TileRun& run, int strip) { return run.first_row(strip / 2) + strip % 2 * WARP_ROWS; }

  static DEVICE auto weight_loader(const TileRun& run, int half) {
    const Rows& all = run.weights_of(half).planes.codes;
    const int strips = clamp((run.end_row - run.first_row(half)) / WARP_ROWS, 0, 2);
    const u8* first = locate(all, run.expert, run.first_row(half));
    return [=, &run, step = WARP_ROWS * all.row_stride](u32 tile, Codes& codes, StageScales&, Mbarrier& full) {
      const int bytes = tiles_from(run, tile) * STRIP_BYTES;
      if (!elect_one()) return;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (i < strips) tma_load_bytes<CacheHint::EVICT_FIRST>(codes.weights[2 * half + i], first + i * step + u64(tile) * STRIP_BYTES, bytes, full);
      full.arrive_and_expect_tx(strips * bytes);
    };
  }

  // A lane has one row of each half. Rows past the end are not multiplied, so the last one is read in their place.
  static DEVICE auto weight_scale_loader(const TileRun& run) {
    const auto start = [&](int half) {
      const u32 row = smaller(run.first_row(half) + lane_index(), run.end_row - 1);
      return reinterpret_cast<const u32*>(locate(run.weights_of(half).planes.mx_scales, run.expert, row / WAVE * WAVE)) + row % WAVE;
    };
    return [&run, first = start(0), second = start(1)](u32 tile, Codes&, StageScales& scales, Mbarrier& full) {
#pragma unroll
      for (int i = 0; i < SPLIT; ++i) {
        if (tile + i >= run.end) break;
        cp_async(&scales.weights[i][lane_index()], first + (u64(tile) + i) * WAVE);
        cp_async(&scales.weights[i][WAVE + lane_index()], second + (u64(tile) + i) * WAVE);
      }
      full.arrive_after_cp_async();
    };
  }

  static DEVICE auto input_loader(const TileRun& run) {
    const u32 strips = wave_ballot(lane_index() < DECODE_STRIPS && first_row(run, lane_index()) < run.end_row);
    return [=, &run](u32 tile, Codes& codes, StageScales& scales, Mbarrier& full) {
      const u64 first_token = u64(run.input_offset + tile) * WIDTH;
      const int tiles = tiles_from(run, tile), bytes = run.tokens * DECODE_K * sizeof(u16);
      if (!elect_one()) return;
      const u8* first = run.inputs.codes + first_token * DECODE_K * sizeof(u16);
#pragma unroll
      for (int i = 0; i < SPLIT; ++i)
        if (i < tiles) tma_load_bytes(codes.inputs[i], first + i * sizeof(codes.inputs[0]), bytes, full);
      tma_load_bytes(scales.inputs, run.inputs.scales + first_token, tiles * sizeof(scales.inputs[0]), full);
      scales.loaded = strips | ((1 << tiles) - 1) << DECODE_STRIPS;
      full.arrive_and_expect_tx(tiles * (bytes + sizeof(scales.inputs[0])));
    };
  }

  // ---- Consumers ----

  // Otherwise ptxas works the address out again for each stage, and every instruction counts here.
  template <class T> static DEVICE T* pinned(T* at) { return static_cast<T*>(__cvta_shared_to_generic(ptx::pinned(shared_address(at)))); }
  template <class Stage, class T> static DEVICE const T* in_stage(const T* first, int stage) {
    return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(first) + stage * sizeof(Stage));
  }

  // What a lane reads of the first stage.
  struct Reader {
    const u8* weights;
    const u8* inputs[BLOCKS];
    const u32* row_scales;
    const float2* input_scales;
  };

  static DEVICE void multiply(auto& pipeline, auto& state, float (&accum)[4], int stages, int warp) {
    const auto [strip, part] = ConsumerPlace::of<SPLIT>(warp);
    const int lane = lane_index();
    const u32 needed = 1 << strip | 1 << (DECODE_STRIPS + part);
    Reader reader = {.weights = pinned(pipeline.codes[0].weights[strip][part] + lane * 16),
                     .row_scales = pinned(pipeline.scales[0].weights[part] + strip * WARP_ROWS + lane / 4),
                     .input_scales = pinned(reinterpret_cast<const float2*>(pipeline.scales[0].inputs[part]) + lane % 4)};
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const u32 offset = input_offset(lane % 8, (block * MX_BLOCK + lane / 8 * 8) * sizeof(u16), sizeof(u16));
      reader.inputs[block] = pinned(reinterpret_cast<const u8*>(pipeline.codes[0].inputs[part]) + offset);
    }
    auto& same = *pinned(&pipeline);
#pragma unroll 1
    for (; stages > 0; --stages, state.advance()) {
      same.barriers.consumer_wait(state);
      const u32* row_scales = in_stage<StageScales>(reader.row_scales, state.stage);
      const u32 of_rows[2] = {row_scales[0], row_scales[8]};
      const float2 of_inputs = *in_stage<StageScales>(reader.input_scales, state.stage);
      const bool is_missing = ~same.scales[state.stage].loaded & needed;
      const bool is_large = (large_scales<FP4>(of_rows[0]) | large_scales<FP4>(of_rows[1])) & TOP_BITS;
      float partial[4] = {};
      if (!__any_sync(~0u, is_missing | is_large)) multiply_tile<true>(partial, reader, state.stage, of_rows);
      else if (!__any_sync(~0u, is_missing)) multiply_tile<false>(partial, reader, state.stage, of_rows);
      same.barriers.consumer_release(state.stage);
#pragma unroll
      for (int i = 0; i < 4; ++i) add_if_used(accum[i], partial[i], is_missing ? 0 : i % 2 ? of_inputs.y : of_inputs.x);
    }
  }

  template <bool SMALL> static DEVICE void multiply_tile(float (&partial)[4], const Reader& reader, int stage, const u32 (&scale_words)[2]) {
    const RowScales<FP4, SMALL> scales[2] = {RowScales<FP4, SMALL>::of(scale_words[0]), RowScales<FP4, SMALL>::of(scale_words[1])};
    u32 loaded[4], nans[2] = {};
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      u32 tokens[4], steps[2][4];
      ldmatrix_x4(tokens, shared_address(in_stage<Codes>(reader.inputs[block], stage)));
      if (!FP4 || block % 2 == 0) ldmatrix_x4(loaded, shared_address(in_stage<Codes>(reader.weights, stage)) + (block >> FP4) * WAVE * 16);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        decode_row(steps, loaded, row, block, scales[row], nans[row]);
        // One NaN among a row's weights makes all of its sums NaN.
        if (!FP4 && block == BLOCKS - 1 && nans[row] & TOP_BITS) steps[1][row] = ~0u;
      }
#pragma unroll
      for (int step = 0; step < 2; ++step) mma_bf16(partial, steps[step], tokens[2 * step], tokens[2 * step + 1]);
    }
  }
};

}  // namespace nv
