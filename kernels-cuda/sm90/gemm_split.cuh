// Adds up the sums of a cluster that divided k. Each block owns some of the tile's rows: the others
// send it their sums of those, and it adds them in the order of the blocks, so the bits never vary.
#pragma once

#include "sm90/gemm_store.cuh"

namespace sm90 {

template <class C> class SplitSums {
  static constexpr int WORDS = C::TILE_N / 4;

  const GemmParams& p;
  GemmShared<C>& shared;
  const Tile& tile;
  int warp;
  Cursor<1> turn;
  int share;  // the rows that each block owns, but for the last ones
  int first_owned, owned;

 public:
  DEVICE SplitSums(const GemmParams& p, GemmShared<C>& shared, const Tile& tile, int warp, Cursor<1> turn)
      : p(p), shared(shared), tile(tile), warp(warp), turn(turn) {
    share = ceil_div<u32>(tile.rows, cluster_size());
    first_owned = share * cluster_rank();
    owned = clamp(tile.rows - first_owned, 0, share);
    shared.partials.await_freed(turn);
    if (thread_index() == 0) shared.partials.filled[0].arrive_expecting(cluster_size() * owned * WORDS * 16);
  }

  template <int N> DEVICE void send(int offset, const float (&sums)[N]) {
    if (tile.rows <= warp * WARP_ROWS) return;
    // Neighbouring lanes trade rows, which leaves each with four adjacent sums of one row.
    const int lane = lane_index(), lower = lane % 2;
    const int row = warp * WARP_ROWS + lane / 4 + 8 * lower, owner = u32(row) / u32(share);
    const int slot = cluster_rank() * share + row - owner * share;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float x = wave_read(lower ? sums[i] : sums[i + 2], lane ^ 1);
      const float y = wave_read(lower ? sums[i + 1] : sums[i + 3], lane ^ 1);
      const float4 four = lower ? float4{x, y, sums[i + 2], sums[i + 3]} : float4{sums[i], sums[i + 1], x, y};
      if (row < tile.rows) send_to(owner, &at(slot, offset / 4 + i / 2 + lane % 4 / 2), four, shared.partials.filled[0]);
    }
  }

  DEVICE void store() {
    shared.partials.filled[0].wait_for_cluster(turn.lap);
    if constexpr (C::GATED) {
      for (int row = warp; row < owned; row += MATH_WARPS) store_activated(row);
    } else {
      for (int index = thread_index(); index < owned * WORDS; index += MATH_THREADS) {
        const int row = index / WORDS, word = index % WORDS, column = tile.first_column + 4 * word;
        if (column < p.work.n) store_four(p, tile.group, tile.first_row + first_owned + row, column, total(row, word));
      }
    }
    shared.partials.free_in_cluster(0, cluster_size());
  }

 private:
  // Swizzled, so that the rows that a warp sends at once fall in different banks.
  DEVICE float4& at(int slot, int word) const { return shared.partial[slot][word ^ slot % 4 * 2]; }

  DEVICE float4 total(int row, int word) const {
    float4 sum = at(row, word);
#pragma unroll
    for (int rank = 1; rank < MAX_CLUSTER; ++rank) {
      if (rank >= cluster_size()) continue;
      const float4 part = at(rank * share + row, word);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  // By one warp.
  DEVICE void store_activated(int row) const {
    const Gating& gating = p.gating;
    const int lane = lane_index(), column = tile.first_column + 4 * lane;
    float4 sums[2] = {total(row, lane), total(row, WAVE + lane)};
    float *gate = &sums[0].x, *up = &sums[1].x, largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gating.biases[0].address && column < p.work.n) {
        gate[i] += bias_at(gating.biases[0], tile.group, column + i);
        up[i] += bias_at(gating.biases[1], tile.group, column + i);
      }
      gate[i] = activate_quickly(gating.activation, gate[i], up[i]);
      largest = larger_magnitude(largest, gate[i]);
    }
    const BlockScale of_row(__reduce_max_sync(~0u, bits_of(largest)), gating.power_of_two);
    if (lane == 0) store_scale(p, tile, first_owned + row, of_row.scale);
    const auto pair = [&](int i) { return u32(round_to_e4m3(gate[i] * of_row.inverse, gate[i + 1] * of_row.inverse)); };
    u32* codes = reinterpret_cast<u32*>(locate(p.out, 0, tile.first_row + first_owned + row));
    if (column < p.work.n) codes[column / 4] = pair(0) | pair(2) << 16;
  }
};

}  // namespace sm90
