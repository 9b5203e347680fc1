// One tile of the MX GEMM, for one math warp.
//
// The operands are swapped: weights are WGMMA's 64 rows, since only that operand can come from
// registers, and tokens are its columns, of which it takes any multiple of 8. So of each 8 tokens a
// lane holds sums [0] and [1] for weight row lane / 4, and [2] and [3] for the row eight further.
#pragma once

#include "sm90/mx_decode.cuh"
#include "sm90/mx_load.cuh"

namespace sm90 {

template <class C, int TOKENS> class MxTile {
  using Shared = MxShared<C>;
  static constexpr int SUMS = TOKENS / 2;
  // The scale blocks in one batch of WGMMAs. Narrow ones are short, and leave registers for more.
  static constexpr int BATCH = TOKENS > 64 && !C::FP4 ? 1 : 2, BLOCKS = TILE_K / MX_BLOCK;

  const MxGemmParams& p;
  Shared& shared;
  const Tile& tile;
  int warp, lane = unhoisted_lane_index();
  float sums[2][SUMS] = {};
  u32 operands[2][BATCH][2][2][4];  // by turn, block, half of the tile and 16 of k
  // These three are by half of the tile. The first two are then by the lane's row.
  u32 scale_words[2][2];
  u32 nans[2][2] = {};
  u32 loaded[2][4];
  bool has_large_scales;

 public:
  DEVICE MxTile(const MxGemmParams& p, Shared& shared, const Tile& tile, int warp) : p(p), shared(shared), tile(tile), warp(warp) {}

  // A warp waits at each WGMMA until it starts, which costs more than a narrow one is worth. The
  // older instruction lets the compiler mix the multiplies in with the decoding.
  DEVICE void multiply(Cursor<C::STAGES>& stage) requires(TOKENS <= 32) {
    const int k_blocks = uniform(tile.k_blocks);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stage.advance()) {
      await_stage(stage);
      if (has_large_scales) multiply_stage<false>(stage.slot);
      else multiply_stage<true>(stage.slot);
      finish_stage(stage.slot);
    }
    if constexpr (!C::FP4) spread_nans();
  }

  // One batch of weights is decoded while the tensor cores multiply the one before. Nothing is in
  // flight from one pass of the loop to the next: ptxas would run out of registers following it.
  DEVICE void multiply(Cursor<C::STAGES>& stage) requires(TOKENS > 32) {
    const int k_blocks = uniform(tile.k_blocks);
    if (k_blocks == 0) return;
    await_stage(stage);
    decode_batch(stage.slot, 0);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stage.advance()) {
      const auto& codes = shared.codes[stage.slot];
      const u32 tokens = matrix_descriptor(codes.a);
#pragma unroll
      for (int first = 0; first < BLOCKS; first += BATCH) {
        pin_sums();
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 4 * BATCH; ++i) {
          const int k = first * MX_BLOCK + i / 2 * 16, bytes = k / PANEL_K * sizeof(codes.a[0]) + k % PANEL_K * 2;
          wgmma_bf16(sums[i % 2], operands[first / BATCH % 2][i / 4][i % 2][i / 2 % 2], tokens + bytes / 16);
        }
        wgmma_commit();
        if (first > 0) wgmma_wait<1>();
        if (first + BATCH < BLOCKS) {
          decode_batch(stage.slot, first + BATCH);
        } else if (block + 1 < k_blocks) {
          await_stage(stage.next());
          decode_batch(stage.next().slot, 0);
        }
      }
      wgmma_wait<0>();
      pin_sums();
      finish_stage(stage.slot);
    }
    if constexpr (!C::FP4) spread_nans();
  }

  DEVICE void store() {
    if constexpr (C::GATED) {
      activate();
      // These are the next GEMM's activations, so they go in its order, and fill out its k.
      send(sums[0], tile.first_column, ceil_div(p.work.n, TILE_K) * TILE_K, [](int k) { return decoded_place(k, C::FP4); });
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) send(sums[half], tile.first_column + half * HALF_N, p.work.n, [](int n) { return n; });
    }
  }

 private:
  // Where the lane points ldmatrix, for 16-byte runs `run` and `run + 1` of the warp's 16 rows.
  DEVICE u32 offset_of(int run) const {
    const int row = lane % 16;
    run += lane / 16;
    const int swizzled = row * Shared::ROW_BYTES + (run ^ (C::FP4 ? row / 2 % 4 : row % 8)) * 16;
    return warp * WARP_ROWS * Shared::ROW_BYTES + (p.b_is_shuffled ? run * 256 + row * 16 : swizzled);
  }

  DEVICE void await_stage(Cursor<C::STAGES> at) {
    shared.stages.await_filled(at);
    // Gathered rows were written by plain copies, which WGMMA's reads have to follow.
    if constexpr (C::GATED && TOKENS > 32) fence_async();
    u32 large = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scale_words[i / 2][i % 2] = shared.b_scales[at.slot][i / 2][warp * WARP_ROWS + lane / 4 + i % 2 * 8];
      large |= large_scales<C::FP4>(scale_words[i / 2][i % 2]);
    }
    has_large_scales = __any_sync(~0u, large & TOP_BITS);
  }

  DEVICE void finish_stage(int slot) {
    if constexpr (C::RESCALED) rescale(slot);
    shared.stages.free(slot);
  }

  template <bool SMALL> DEVICE void multiply_stage(int slot) {
    const auto& codes = shared.codes[slot];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      u32 tokens[TOKENS / 8][4], weights[2][4];
      const int run = block % 2 * 4 + lane / 8;
#pragma unroll
      for (int i = 0; i < TOKENS / 8; ++i)
        load_matrices(tokens[i], shared_address(codes.a[block / 2]) + (8 * i + lane % 8) * 128 + (run ^ lane % 8) * 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decode<SMALL>(weights, codes.b[half], half, block);
#pragma unroll
        for (int i = 0; i < TOKENS / 4; ++i) {
          const int step = i / (TOKENS / 8), eight = i % (TOKENS / 8);
          mma_bf16(&sums[half][4 * eight], weights[step], tokens[eight][2 * step], tokens[eight][2 * step + 1]);
        }
      }
    }
  }

  // FP8 is faster for not branching around its usual case, and seldom has to be decoded twice.
  DEVICE void decode_batch(int slot, int first) {
    auto& batch = operands[first / BATCH % 2];
    const auto decode_all = [&]<bool SMALL>() {
#pragma unroll
      for (int i = 0; i < 2 * BATCH; ++i) decode<SMALL>(batch[i / 2][i % 2], shared.codes[slot].b[i % 2], i % 2, first + i / 2);
    };
    if (!C::FP4) decode_all.template operator()<true>();
    if (has_large_scales) decode_all.template operator()<false>();
    else if (C::FP4) decode_all.template operator()<true>();
#pragma unroll
    for (int i = 0; i < 4 * BATCH; ++i) pin(batch[i / 4][i / 2 % 2][i % 2]);
  }

  // A load gives one word of the lane's two rows in each of two runs: two blocks of FP4, or one of FP8.
  template <bool SMALL> DEVICE void decode(u32 (&steps)[2][4], const u8* codes, int half, int block) {
    if (!C::FP4 || block % 2 == 0) load_matrices(loaded[half], shared_address(codes) + offset_of(C::FP4 ? block : 2 * block));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto scales = RowScales<C::FP4, SMALL>::of(scale_words[half][row]);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const u32 word = loaded[half][2 * (C::FP4 ? block % 2 : pair / 2) + row];
        steps[pair / 2][pair % 2 * 2 + row] = scales.apply(C::FP4 ? move_e2m1(word, pair) : move_e4m3(word, pair % 2), block);
        if (!C::FP4 && pair % 2 == 0) nans[half][row] |= e4m3_nans(word);
      }
    }
  }

  // Only the exponent of an FP32 scale is folded into the activations. The sums are kept in units of
  // the current block's mantissa, and so are multiplied by a ratio of mantissas after each block.
  DEVICE void rescale(int slot) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      const float2 ratio = reinterpret_cast<const float2*>(shared.ratios[slot])[i + lane % 4];
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j / 4][i + j % 4] *= j % 2 ? ratio.y : ratio.x;
    }
  }

  DEVICE void pin_sums() {
    pin(sums[0]);
    pin(sums[1]);
  }

  DEVICE void spread_nans() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float nan_or_zero = float_of(wave_max<4>(nans[i / 2][i % 2] & TOP_BITS ? NAN_BITS : 0));
#pragma unroll
      for (int j = 0; j < SUMS / 2; ++j) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += nan_or_zero;
    }
  }

  DEVICE void activate() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int column = tile.first_column + warp * WARP_ROWS + lane / 4 + 8 * row;
      const bool exists = column < p.work.n, biased = exists && p.biases[0].address;
      const float of_gate = biased ? bias_at(p.biases[0], tile.group, column) : 0;
      const float of_up = biased ? bias_at(p.biases[1], tile.group, column) : 0;
#pragma unroll
      for (int j = 0; j < SUMS / 2; ++j) {
        const int i = j / 2 * 4 + row * 2 + j % 2;
        sums[0][i] = exists ? activate_quickly(p.activation, sums[0][i] + of_gate, sums[1][i] + of_up) : 0;
      }
    }
  }

  // The warpgroup turns its 64 columns into rows of 128 bytes in shared memory, and stores those.
  template <class Place> DEVICE void send(const float (&values)[SUMS], int first_column, int end_column, Place place_of) {
    auto& staged = shared.staged[warp / 4];
    const int thread = warp % 4 * WAVE + lane;
    const int places[2] = {place_of(warp % 4 * WARP_ROWS + lane / 4), place_of(warp % 4 * WARP_ROWS + lane / 4 + 8)};
    const int column = first_column + warp / 4 * GROUP_ROWS + thread % 8 * 8;
#pragma unroll
    for (int first = 0; first < TOKENS; first += Shared::STAGED_ROWS) {
      const int end = smaller(first + Shared::STAGED_ROWS, TOKENS);
      sync_warpgroup(warp);
#pragma unroll
      for (int i = first / 2; i < end / 2; i += 2) {
        const u32 pair = round_to_bf16(values[i], values[i + 1]);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int within = lane % 4 * 2 + j, place = places[i / 2 % 2];
          reinterpret_cast<u16*>(&staged[i / 4 * 8 - first + within][place / 8 ^ within])[place % 8] = u16(pair >> 16 * j);
        }
      }
      sync_warpgroup(warp);
#pragma unroll
      for (int row = first; row < end; row += 16) {
        const int token = row + thread / 8;
        if (token < tile.rows && column < end_column)
          reinterpret_cast<uint4*>(locate(p.out, tile.group, tile.first_row + token))[column / 8] =
              staged[token - first][thread % 8 ^ token % 8];
      }
    }
  }
};

}  // namespace sm90
