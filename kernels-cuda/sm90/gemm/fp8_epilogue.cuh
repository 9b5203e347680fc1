// The FP8 GEMM's epilogues, which take the accumulators from registers to global memory.
//
// Of each 8 columns, a lane holds accumulators [0] and [1] in row lane / 4, at columns 2 (lane % 4) and the
// next, and [2] and [3] eight rows further down.
#pragma once

#include "common/block_scale.cuh"
#include "common/epilogue.cuh"
#include "sm90/pipeline/warp_roles.cuh"

namespace nv {

template <class C> struct Fp8Shared;

// Shared memory for 16 rows of 128 bytes of output, in TMA's 128-byte swizzle.
struct StoreBuffer {
  uint4 words[WARP_ROWS * 8];

  DEVICE uint4& at(int row, int word) { return words[row * 8 + (word ^ row % 8)]; }
};

DEVICE void store_scale(const GemmParams& p, const Tile& tile, int row, float scale) {
  p.gating.out_scales[tile.first_column / TILE_K * p.gating.out_scale_stride + tile.first_row + row] = scale;
}

DEVICE bool has_biases(const GemmParams& p, const Tile& tile) { return p.gating.biases[0].address && tile.group != p.shared_weights.group; }

// Each warp stores its own 16 rows through its own buffers in turn, so warps never wait for each other.
// TMA stores a buffer only if all of its rows are in use, because it cannot stop at the end of a group.
template <int BUFFERS> struct Fp8Epilogue {
  const GemmParams& p;
  StoreBuffer (&buffers)[BUFFERS];
  int current = 0;

  template <int N> DEVICE void store(const Tile& tile, int first_row, int offset, const float (&accum)[N]) {
    if (tile.rows <= first_row) return;
    if (p.out_is_f32 || p.c.first) {
#pragma unroll
      for (int i = 0; i < N; i += 16) store_f32(tile, first_row, offset + 2 * i, &accum[i], smaller(N - i, 16));
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 32) store_bf16(tile, first_row, offset + 2 * i, &accum[i], smaller(N - i, 32));
    }
  }

  // Applies the activation, and quantizes each row's 128 results as one block.
  DEVICE void store_activated(const Tile& tile, int first_row, float (&gate)[64], float (&up)[64]) {
    if (tile.rows <= first_row) return;
    const Gating& gating = p.gating;
    const int lane = lane_index();
    if (has_biases(p, tile)) {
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
    StoreBuffer& buffer = acquire_buffer();
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      const int half = i / 2 % 2;
      u16* pairs = reinterpret_cast<u16*>(&buffer.at(lane / 4 + 8 * half, i / 8));
      pairs[i / 4 % 2 * 4 + lane % 4] = round_to_e4m3(gate[i] * inverses[half], gate[i + 1] * inverses[half]);
    }
    // These are plain stores and not TMA's, so that the PDL handover can order them with an mbarrier.
    flush<16>(tile, first_row, 0, buffer, 8, false, [&](int row, int column, uint4 word) {
      reinterpret_cast<uint4*>(locate(p.out, 0, row))[column / 16] = word;
    });
  }

  DEVICE void finish() { tma_store_wait<0>(); }

 private:
  // These two store `count` accumulators, which fill a buffer or some of its columns.
  DEVICE void store_bf16(const Tile& tile, int first_row, int offset, const float* accum, int count) {
    StoreBuffer& buffer = acquire_buffer();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 4 && 8 * i < count; ++i) {
      const auto pair = [&](int j) { return round_to_bf16(accum[8 * i + 2 * j], accum[8 * i + 2 * j + 1]); };
      stmatrix_x4(shared_address(&buffer.at(lane % 16, 2 * i + lane / 16)), pair(0), pair(1), pair(2), pair(3));
    }
    flush<8>(tile, first_row, offset, buffer, count / 4, true, [&](int row, int column, uint4 word) {
      reinterpret_cast<uint4*>(locate(p.out, tile.group, row))[column / 8] = word;
    });
  }

  DEVICE void store_f32(const Tile& tile, int first_row, int offset, const float* accum, int count) {
    StoreBuffer& buffer = acquire_buffer();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 8 && 2 * i < count; ++i) {
      uint4& word = buffer.at(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2);
      reinterpret_cast<float2*>(&word)[lane % 2] = {accum[2 * i], accum[2 * i + 1]};
    }
    const bool tma_can = p.out_is_f32 && (!p.c.first || p.c.first == p.out.first);
    flush<4>(tile, first_row, offset, buffer, count / 2, tma_can, [&](int row, int column, uint4 word) {
      store_four(p, tile.group, row, column, reinterpret_cast<float4&>(word));
    });
  }

  DEVICE StoreBuffer& acquire_buffer() {
    tma_store_wait<BUFFERS - 1>();
    __syncwarp();
    current = current + 1 == BUFFERS ? 0 : current + 1;
    return buffers[current];
  }

  // Writes the first `words` of each row of a buffer, by TMA if it can, or else by calling `store_word` with each.
  template <int WORD_COLUMNS, class StoreWord>
  DEVICE void flush(const Tile& tile, int first_row, int offset, StoreBuffer& buffer, int words, bool tma_can, StoreWord store_word) {
    const int lane = lane_index(), rows = tile.rows - first_row;
    const TmaCoord at = {tile.first_column + offset, tile.first_row + first_row, tile.group * p.out_per_group};
    fence_proxy_async_shared();
    __syncwarp();
    if (tma_can && words == 8 && rows >= WARP_ROWS) {
      if (lane == 0 && at.column < p.work.n) {
        if (WORD_COLUMNS == 4 && p.c.first) tma_reduce_add(&p.out_descriptor, at, &buffer);
        else tma_store(&p.out_descriptor, at, &buffer);
      }
    } else if (const int column = at.column + lane % 8 * WORD_COLUMNS; lane % 8 < words && column < p.work.n) {
#pragma unroll 1
      for (int row = lane / 8; row < smaller(rows, WARP_ROWS); row += WAVE / 8)
        store_word(at.row + row, column, buffer.at(row, lane % 8));
    }
    // The group is committed even if it is empty, because `acquire_buffer` counts groups.
    tma_store_commit();
    __syncwarp();
  }
};

constexpr int MAX_CLUSTER = 8;

// The split-K reduction, through distributed shared memory. Each block of the cluster owns some of the tile's
// rows. All blocks send it their partial sums of those, and it adds them in rank order, so the bits never vary.
template <class C> class SplitKEpilogue {
  static constexpr int WORDS = C::TILE_N / 4;

  const GemmParams& p;
  Fp8Shared<C>& shared;
  const Tile& tile;
  int warp;
  PipelineState<1> state;
  int share;  // Each block owns this many rows, except that the last ones may own fewer.
  int first_owned, owned;

 public:
  DEVICE SplitKEpilogue(const GemmParams& p, Fp8Shared<C>& shared, const Tile& tile, int warp, PipelineState<1> state)
      : p(p), shared(shared), tile(tile), warp(warp), state(state) {
    share = ceil_div<u32>(tile.rows, cluster_size());
    first_owned = share * cluster_rank();
    owned = clamp(tile.rows - first_owned, 0, share);
    shared.reduction_pipeline.producer_acquire(state);
    if (thread_index() == 0) shared.reduction_pipeline.full[0].arrive_and_expect_tx(cluster_size() * owned * WORDS * 16);
  }

  // Sends one chunk of partial sums to the blocks that own its rows.
  template <int N> DEVICE void send(int offset, const float (&sums)[N]) {
    if (tile.rows <= warp * WARP_ROWS) return;
    // Neighbouring lanes trade rows, which leaves each with four adjacent sums of one row.
    const int lane = lane_index(), lower = lane % 2;
    const int row = warp * WARP_ROWS + lane / 4 + 8 * lower, owner = u32(row) / u32(share);
    const int line = cluster_rank() * share + row - owner * share;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float x = wave_read(lower ? sums[i] : sums[i + 2], lane ^ 1);
      const float y = wave_read(lower ? sums[i + 1] : sums[i + 3], lane ^ 1);
      const float4 four = lower ? float4{x, y, sums[i + 2], sums[i + 3]} : float4{sums[i], sums[i + 1], x, y};
      if (row < tile.rows) st_async(owner, &at(line, offset / 4 + i / 2 + lane % 4 / 2), four, shared.reduction_pipeline.full[0]);
    }
  }

  DEVICE void reduce_and_store() {
    shared.reduction_pipeline.full[0].wait_cluster(state.phase);
    if constexpr (C::GATED) {
      for (int row = warp; row < owned; row += CONSUMER_WARPS) store_activated(row);
    } else {
      for (int index = thread_index(); index < owned * WORDS; index += CONSUMER_THREADS) {
        const int row = index / WORDS, word = index % WORDS, column = tile.first_column + 4 * word;
        if (column < p.work.n) store_four(p, tile.group, tile.first_row + first_owned + row, column, total(row, word));
      }
    }
    shared.reduction_pipeline.consumer_release_cluster(0, cluster_size());
  }

 private:
  // The words are swizzled, so that the rows that a warp sends at once fall in different banks.
  DEVICE float4& at(int line, int word) const { return shared.reduction[line][word ^ line % 4 * 2]; }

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

  // One warp applies the activation to one row, and quantizes it.
  DEVICE void store_activated(int row) const {
    const Gating& gating = p.gating;
    const int lane = lane_index(), column = tile.first_column + 4 * lane;
    const float4 g = total(row, lane), u = total(row, WAVE + lane);
    float gate[4] = {g.x, g.y, g.z, g.w}, up[4] = {u.x, u.y, u.z, u.w}, largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (has_biases(p, tile) && column < p.work.n) {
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

}  // namespace nv
