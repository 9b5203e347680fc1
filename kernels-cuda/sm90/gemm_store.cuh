// Getting the GEMM's sums out of the registers.
//
// Of each 8 columns, a lane holds sums [0] and [1] in row lane / 4, at columns 2 (lane % 4) and the
// next, and [2] and [3] eight rows further down.
#pragma once

#include "sm90/gemm_shared.cuh"

namespace sm90 {

DEVICE u8* locate(const Rows& rows, int group, int row) {
  return rows.first + group * rows.group_stride + row * rows.row_stride;
}

// Adds c if there is one, and rounds four adjacent sums into the output.
DEVICE void store_four(const GemmParams& p, int group, int row, int column, float4 sums) {
  if (p.out_is_f32) {
    if (p.c.first) {
      const float4 c = reinterpret_cast<const float4*>(locate(p.c, group, row))[column / 4];
      sums = {sums.x + c.x, sums.y + c.y, sums.z + c.z, sums.w + c.w};
    }
    reinterpret_cast<float4*>(locate(p.out, group, row))[column / 4] = sums;
  } else {
    if (p.c.first) {
      const uint2 c = reinterpret_cast<const uint2*>(locate(p.c, group, row))[column / 4];
      sums = {sums.x + __uint_as_float(c.x << 16), sums.y + __uint_as_float(c.x & 0xffff0000),
              sums.z + __uint_as_float(c.y << 16), sums.w + __uint_as_float(c.y & 0xffff0000)};
    }
    reinterpret_cast<uint2*>(locate(p.out, group, row))[column / 4] = {
        round_to_bf16_pair(sums.x, sums.y), round_to_bf16_pair(sums.z, sums.w)};
  }
}

// Each warp sends its own 16 rows through two pieces of shared memory in turn, so warps never wait
// for each other. TMA takes a piece whose rows are all in use; it cannot stop at the end of a group.
struct StagedStore {
  const GemmParams& p;
  Piece (&pieces)[2];
  int warp;
  int turn = 0;

  template <int N> DEVICE void operator()(const Tile& tile, int offset, const float (&sums)[N]) {
    if (tile.rows <= warp * WARP_ROWS) return;
    if (p.out_is_f32 || p.c.first) {
#pragma unroll
      for (int i = 0; i < N; i += 16) send_f32(tile, offset + 2 * i, &sums[i]);
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 32) send_bf16(tile, offset + 2 * i, &sums[i]);
    }
  }

  DEVICE void finish() { await_store_reads<0>(); }

 private:
  DEVICE void send_bf16(const Tile& tile, int offset, const float* sums) {
    Piece& piece = claim();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int j) { return round_to_bf16_pair(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]); };
      store_matrices(shared_address(&piece.at(lane % 16, 2 * i + lane / 16)), pair(0), pair(1), pair(2), pair(3));
    }
    drain<8>(tile, offset, piece, true, [&](int row, int column, uint4 word) {
      reinterpret_cast<uint4*>(locate(p.out, tile.group, row))[column / 8] = word;
    });
  }

  DEVICE void send_f32(const Tile& tile, int offset, const float* sums) {
    Piece& piece = claim();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint4& word = piece.at(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2);
      reinterpret_cast<float2*>(&word)[lane % 2] = {sums[2 * i], sums[2 * i + 1]};
    }
    const bool tma_can = p.out_is_f32 && (!p.c.first || p.c.first == p.out.first);
    drain<4>(tile, offset, piece, tma_can, [&](int row, int column, uint4 word) {
      store_four(p, tile.group, row, column, reinterpret_cast<float4&>(word));
    });
  }

  DEVICE Piece& claim() {
    await_store_reads<1>();
    __syncwarp();
    return pieces[turn ^= 1];
  }

  template <int WORD_COLUMNS, class StoreWord>
  DEVICE void drain(const Tile& tile, int offset, Piece& piece, bool tma_can, StoreWord store_word) {
    const int lane = lane_index(), rows = tile.rows - warp * WARP_ROWS;
    const Box box = {tile.first_column + offset, tile.first_row + warp * WARP_ROWS, tile.group * p.out_per_group};
    fence_async();
    __syncwarp();
    if (tma_can && rows >= WARP_ROWS) {
      if (lane == 0 && box.column < p.work.n) {
        if (WORD_COLUMNS == 4 && p.c.first) tma_add(&p.out_map, box, &piece);
        else tma_store(&p.out_map, box, &piece);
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

// Adds up the partial sums of a cluster that divided k, always in the order of its blocks.
template <class C> struct SplitStore {
  const GemmParams& p;
  GemmShared<C>& shared;
  int warp;

  // The partial sums take the place of the stages, which the other warpgroup may still be reading.
  DEVICE void begin() { sync_threads<MATH_THREADS>(1); }

  template <int N> DEVICE void share(const Tile& tile, int offset, const float (&sums)[N]) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int row = warp * WARP_ROWS + lane / 4 + i / 2 % 2 * 8, column = offset + i / 4 * 8 + lane % 4 * 2;
      if (row < tile.rows) reinterpret_cast<float2&>(shared.bulk.partial[row][column]) = {sums[i], sums[i + 1]};
    }
  }

  DEVICE void add_up(const Tile& tile) {
    sync_cluster();
    constexpr int WORDS = C::TILE_N / 4;
    const int first = (warp * cluster_size() + cluster_rank()) * WAVE + lane_index();
#pragma unroll 2
    for (int word = first; word < tile.rows * WORDS; word += cluster_size() * MATH_THREADS) {
      const int row = word / WORDS, offset = word % WORDS * 4, column = tile.first_column + offset;
      if (column < p.work.n) store_four(p, tile.group, tile.first_row + row, column, total(row, offset));
    }
    fence_async();
    meet_cluster();
  }

 private:
  DEVICE float4 total(int row, int offset) const {
    constexpr int MAX_CLUSTER = 8;
    const u32 address = shared_address(&shared.bulk.partial[row][offset]);
    float4 parts[MAX_CLUSTER] = {}, sum = {};
#pragma unroll
    for (int rank = 0; rank < MAX_CLUSTER; ++rank)
      if (rank < cluster_size()) parts[rank] = load_from_cluster(address_in(rank, address));
#pragma unroll
    for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    return sum;
  }
};

}  // namespace sm90
