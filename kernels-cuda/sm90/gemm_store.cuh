// Getting the GEMM's sums out of the registers.
//
// Of each 8 columns, a lane holds sums [0] and [1] in row lane / 4, at columns 2 (lane % 4) and the
// next, and [2] and [3] eight rows further down.
#pragma once

#include "sm90/block_scale.cuh"
#include "sm90/gated.cuh"
#include "sm90/gemm_shared.cuh"
#include "sm90/store_four.cuh"

namespace sm90 {

DEVICE void store_scale(const GemmParams& p, const Tile& tile, int row, float scale) {
  p.gating.out_scales[tile.first_column / TILE_K * p.gating.out_scale_stride + tile.first_row + row] = scale;
}

// Each warp sends its own 16 rows through its pieces of shared memory in turn, so warps never wait
// for each other. TMA takes a piece whose rows are all in use; it cannot stop at the end of a group.
template <int PIECES> struct StagedStore {
  const GemmParams& p;
  Piece (&pieces)[PIECES];
  int turn = 0;

  template <int N> DEVICE void operator()(const Tile& tile, int first_row, int offset, const float (&sums)[N]) {
    if (tile.rows <= first_row) return;
    if (p.out_is_f32 || p.c.first || N % 32 != 0) {
#pragma unroll
      for (int i = 0; i < N; i += 16) send_f32(tile, first_row, offset + 2 * i, &sums[i]);
    } else {
#pragma unroll
      for (int i = 0; i + 32 <= N; i += 32) send_bf16(tile, first_row, offset + 2 * i, &sums[i]);
    }
  }

  // Applies the activation, and quantizes each row's 128 results as one block.
  DEVICE void operator()(const Tile& tile, int first_row, float (&gate)[64], float (&up)[64]) {
    if (tile.rows <= first_row) return;
    const Gating& gating = p.gating;
    const int lane = lane_index();
    if (gating.biases[0].address) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int column = tile.first_column + i / 2 * 8 + lane % 4 * 2 + i % 2, first = i / 2 * 4 + i % 2;
        if (column >= p.work.n) continue;
        const float of_gate = bias_at(gating.biases[0], tile.group, column), of_up = bias_at(gating.biases[1], tile.group, column);
        gate[first] += of_gate, gate[first + 2] += of_gate, up[first] += of_up, up[first + 2] += of_up;
      }
    }
    float largest[2] = {}, inverses[2];
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      gate[i] = activate_quickly(gating.activation, gate[i], up[i]);
      largest[i / 2 % 2] = larger_magnitude(largest[i / 2 % 2], gate[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [scale, inverse] = BlockScale(wave_max<4>(bits_of(largest[half])), gating.power_of_two);
      const int row = first_row + lane / 4 + 8 * half;
      if (lane % 4 == 0 && row < tile.rows) store_scale(p, tile, row, scale);
      inverses[half] = inverse;
    }
    Piece& piece = claim();
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      const int half = i / 2 % 2;
      u16* pairs = reinterpret_cast<u16*>(&piece.at(lane / 4 + 8 * half, i / 8));
      pairs[i / 4 % 2 * 4 + lane % 4] = round_to_e4m3(gate[i] * inverses[half], gate[i + 1] * inverses[half]);
    }
    // Not by TMA, so that a barrier can order these stores before the next kernel's start.
    drain<16>(tile, first_row, 0, piece, false, [&](int row, int column, uint4 word) {
      reinterpret_cast<uint4*>(locate(p.out, 0, row))[column / 16] = word;
    });
  }

  DEVICE void finish() { await_store_reads<0>(); }

 private:
  DEVICE void send_bf16(const Tile& tile, int first_row, int offset, const float* sums) {
    Piece& piece = claim();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int j) { return round_to_bf16(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]); };
      store_matrices(shared_address(&piece.at(lane % 16, 2 * i + lane / 16)), pair(0), pair(1), pair(2), pair(3));
    }
    drain<8>(tile, first_row, offset, piece, true, [&](int row, int column, uint4 word) {
      reinterpret_cast<uint4*>(locate(p.out, tile.group, row))[column / 8] = word;
    });
  }

  DEVICE void send_f32(const Tile& tile, int first_row, int offset, const float* sums) {
    Piece& piece = claim();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint4& word = piece.at(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2);
      reinterpret_cast<float2*>(&word)[lane % 2] = {sums[2 * i], sums[2 * i + 1]};
    }
    const bool tma_can = p.out_is_f32 && (!p.c.first || p.c.first == p.out.first);
    drain<4>(tile, first_row, offset, piece, tma_can, [&](int row, int column, uint4 word) {
      store_four(p, tile.group, row, column, reinterpret_cast<float4&>(word));
    });
  }

  DEVICE Piece& claim() {
    await_store_reads<PIECES - 1>();
    __syncwarp();
    turn = turn + 1 == PIECES ? 0 : turn + 1;
    return pieces[turn];
  }

  template <int WORD_COLUMNS, class StoreWord>
  DEVICE void drain(const Tile& tile, int first_row, int offset, Piece& piece, bool tma_can, StoreWord store_word) {
    const int lane = lane_index(), rows = tile.rows - first_row;
    const Box box = {tile.first_column + offset, tile.first_row + first_row, tile.group * p.out_per_group};
    fence_async();
    __syncwarp();
    if (tma_can && rows >= WARP_ROWS) {
      if (lane == 0 && box.column < p.work.n) {
        if (WORD_COLUMNS == 4 && p.c.first) tma_add(&p.out_descriptor, box, &piece);
        else tma_store(&p.out_descriptor, box, &piece);
      }
    } else if (const int column = box.column + lane % 8 * WORD_COLUMNS; column < p.work.n) {
#pragma unroll 1
      for (int row = lane / 8; row < smaller(rows, WARP_ROWS); row += WAVE / 8)
        store_word(box.row + row, column, piece.at(row, lane % 8));
    }
    // Also when nothing was sent, since `claim` counts groups.
    commit_stores();
    __syncwarp();
  }
};

}  // namespace sm90
