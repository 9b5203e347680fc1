// The router's FP32 logits, for BF16 operands. A block takes a tile of tokens and experts: its last warp loads,
// and each warpgroup multiplies 64 tokens. While the tensor cores work, it can also quantize those tokens.
//
// `hidden` is cut into chunks that do not depend on the batch. Each chunk is summed from zero, and the chunks are
// added in order, so a token's logits have the same bits however the blocks share them. The first block of a tile
// adds up its own chunks. Any others store each of theirs, for `router_top_k.cu` to add.
#include "packs.cuh"
#include "common/block_scale.cuh"
#include "common/router/params.cuh"
#include "sm90/pipeline/warp_roles.cuh"

namespace nv {
namespace {

// A swizzled row has 128 bytes, so a stage has two halves, each with the tokens' rows and then the experts'.
constexpr int ROW_BYTES = 128, HALF_K = ROW_BYTES / 2, UNIT_BYTES = 16, HALVES = ROUTER_BLOCK_K / HALF_K;

DEVICE int swizzled(int row, int unit) { return row * ROW_BYTES + (unit ^ row % 8) * UNIT_BYTES; }

// Returns the larger magnitude of each of two BF16 values, or NaN. The signs mean nothing.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <int TILE_N> struct RouterGemm {
  using Stages = Pipeline<ROUTER_MAX_STAGES>;
  using State = Stages::State;
  static constexpr int SUMS = TILE_N / 2;

  const RouterLogitsParams& p;
  u8* memory;
  int expert_tiles, expert_tile, first_token, first_chunk, first_k_block, end_k_block;

  // Blocks that read the same tokens are adjacent, so that memory is read once. They may be a cluster of two.
  DEVICE RouterGemm(const RouterLogitsParams& p, u8* memory) : p(p), memory(memory) {
    expert_tiles = ceil_div(p.experts, TILE_N);
    expert_tile = u32(block_index()) % expert_tiles;
    first_token = u32(block_index()) / expert_tiles * p.tile_m;
    first_chunk = blockIdx.y * p.chunks_per_block;
    first_k_block = first_chunk * p.k_blocks_per_chunk;
    end_k_block = smaller<u32>(first_k_block + p.chunks_per_block * p.k_blocks_per_chunk, ceil_div<u32>(p.hidden, ROUTER_BLOCK_K));
  }

  DEVICE u8* tokens_of(int stage, int half) const { return memory + (stage * HALVES + half) * (p.tile_m + TILE_N) * ROW_BYTES; }
  DEVICE u8* experts_of(int stage, int half) const { return tokens_of(stage, half) + p.tile_m * ROW_BYTES; }
  DEVICE Stages& pipeline() const { return *reinterpret_cast<Stages*>(tokens_of(p.stages, 0)); }

  DEVICE void advance(State& state) const {
    if (++state.stage == p.stages) state = {0, state.phase ^ 1};
  }

  // One thread does this. In a pair, each block loads one half of the tokens for both.
  DEVICE void produce_by_tma() const {
    const bool paired = cluster_size() > 1;
    State state;
#pragma unroll 1
    for (int k_block = first_k_block; k_block < end_k_block; ++k_block, advance(state)) {
      Mbarrier& full = pipeline().full[state.stage];
      pipeline().producer_acquire(state);
      // The consumers quantize through the generic proxy what TMA overwrites through the async proxy.
      if (p.quantized.codes) fence_proxy_async_shared();
      full.arrive_and_expect_tx(HALVES * (p.loaded_rows + TILE_N) * ROW_BYTES);
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const TmaCoord at = {k_block * ROUTER_BLOCK_K + half * HALF_K, first_token, 0};
        if (!paired) tma_load(tokens_of(state.stage, half), &p.descriptors[0], at, full);
        if (paired && half == cluster_rank()) tma_load_multicast(tokens_of(state.stage, half), &p.descriptors[0], at, full);
      }
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const TmaCoord at = {k_block * ROUTER_BLOCK_K + half * HALF_K, expert_tile * TILE_N, 0};
        tma_load(experts_of(state.stage, half), &p.descriptors[1], at, full);
      }
    }
    // The other block's last arrivals must not find these mbarriers gone.
    for (int i = 0; paired && i < p.stages; ++i, advance(state)) pipeline().producer_acquire(state);
  }

  DEVICE void copy_rows(u8* to, const Matrices& from, int first_row, int rows, int first_column) const {
    constexpr int UNITS = ROW_BYTES / UNIT_BYTES;
    const int unit = lane_index() % UNITS;
#pragma unroll 4
    for (int row = lane_index() / UNITS; row < rows; row += WAVE / UNITS)
      *reinterpret_cast<Pack<2>*>(to + swizzled(row, unit)) = load_pack<2, false>(row_of(from, first_row + row), first_column + unit * PACK, p.hidden);
  }

  // The whole warp does this, for operands that TMA cannot read. It is slow, but gives them the same bits.
  DEVICE void produce_by_loads() const {
    const int first_expert = expert_tile * TILE_N;
    State state;
#pragma unroll 1
    for (int k_block = first_k_block; k_block < end_k_block; ++k_block, advance(state)) {
      pipeline().producer_acquire(state);
#pragma unroll 1
      for (int half = 0; half < HALVES; ++half) {
        const int column = k_block * ROUTER_BLOCK_K + half * HALF_K;
        copy_rows(tokens_of(state.stage, half), p.operands[0], first_token, smaller(p.tile_m, p.tokens - first_token), column);
        copy_rows(experts_of(state.stage, half), p.operands[1], first_expert, smaller(TILE_N, p.experts - first_expert), column);
      }
      fence_proxy_async_shared();
      pipeline().full[state.stage].arrive();
    }
  }

  // Four lanes take a row, and each has 16 adjacent values of either half.
  DEVICE void quantize(int stage, int k_block, int first_row) const {
    const QuantizedTokens& out = p.quantized;
    const int part = lane_index() % 4;
#pragma unroll
    for (int row = first_row, turn = 0; turn < 2; ++turn, row += WARP_ROWS / 2) {
      Pack<2> packs[HALVES][2];
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < HALVES * 2; ++i) {
        const Pack<2> pack = packs[i / 2][i % 2] = *reinterpret_cast<const Pack<2>*>(tokens_of(stage, i / 2) + swizzled(row, 2 * part + i % 2));
        const u32 of_pack = larger_magnitudes(larger_magnitudes(pack.words[0], pack.words[1]), larger_magnitudes(pack.words[2], pack.words[3]));
        largest = i == 0 ? of_pack : larger_magnitudes(largest, of_pack);
      }
      largest = wave_reduce<4>(largest, larger_magnitudes);
      const BlockScale block(larger_magnitudes(largest, largest << 16) & 0x7FFF0000, out.power_of_two);

      const i64 token = first_token + row;
      if (token < p.tokens && part == 0) out.scales[token * out.scale_strides[0] + k_block * out.scale_strides[1]] = block.scale;
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const uint2 low = block.encode(widen<KIND_BF16>(packs[half][0]).of), high = block.encode(widen<KIND_BF16>(packs[half][1]).of);
        const int column = k_block * ROUTER_BLOCK_K + half * HALF_K + part * 2 * PACK;
        if (token < p.tokens && column < p.hidden) *reinterpret_cast<uint4*>(out.codes + token * p.hidden + column) = {low.x, low.y, high.x, high.y};
      }
    }
  }

  DEVICE void store(int partial, int first_row, const float (&sums)[SUMS]) const {
    const int first_column = expert_tile * TILE_N, row_floats = p.partials.row_floats;
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      const int token = first_token + first_row + turn * WARP_ROWS / 2;
      float* row = p.partials.first + (i64(partial) * p.tokens + token) * row_floats + first_column + lane_index() % 4 * 2;
#pragma unroll
      for (int column = 0; column < TILE_N; column += 8)
        if (token < p.tokens && first_column + column < row_floats)
          *reinterpret_cast<float2*>(row + column) = {sums[column / 2 + 2 * turn], sums[column / 2 + 2 * turn + 1]};
    }
  }

  DEVICE void consume(int warp) const {
    const int first_row = warp * WARP_ROWS + lane_index() / 4;
    const bool quantizes = p.quantized.codes && first_token + warp * WARP_ROWS < p.tokens;
    // The tiles of experts take turns at quantizing the tokens that they share.
    int next_quantized = quantizes ? first_k_block + expert_tile : -1;
    float sums[SUMS], total[SUMS];
    State state;
#pragma unroll 1
    for (int chunk = first_chunk, k_block = first_k_block; k_block < end_k_block; ++chunk) {
      const int first = k_block, end = smaller(k_block + p.k_blocks_per_chunk, end_k_block);
#pragma unroll 1
      for (; k_block < end; ++k_block, advance(state)) {
        pipeline().consumer_wait(state);
        fence_operands(sums);
        wgmma_fence();
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
          const u32 a = smem_descriptor(tokens_of(state.stage, half) + warp / 4 * WGMMA_M * ROW_BYTES), b = smem_descriptor(experts_of(state.stage, half));
#pragma unroll
          for (int step = 0; step < 4; ++step) wgmma_bf16(sums, a + 2 * step, b + 2 * step, half + step > 0 || k_block > first);
        }
        wgmma_commit();
        if (k_block == next_quantized) {
          quantize(state.stage, k_block, first_row);
          next_quantized += expert_tiles;
        }
        wgmma_wait();
        fence_operands(sums);
        pipeline().consumer_release_cluster(state.stage, cluster_size());
      }
      const bool adds = first_chunk == 0 && chunk > 0;
#pragma unroll
      for (int i = 0; i < SUMS; ++i) total[i] = adds ? total[i] + sums[i] : sums[i];
      if (first_chunk > 0 || k_block == end_k_block) store(first_chunk == 0 ? 0 : chunk - p.chunks_per_block + 1, first_row, total);
    }
  }

  DEVICE void run() const {
    const int warp = uniform(wave_index()), consumer_warps = p.tile_m / WARP_ROWS;
    pdl_launch_dependents();
    if (elect_one()) {
      for (int stage = warp; stage < p.stages; stage += consumer_warps + 1)
        pipeline().init(stage, p.by_tma ? 1 : WAVE, consumer_warps * cluster_size());
      fence_mbarrier_init();
      if (p.by_tma && warp < 2) prefetch_tma_descriptor(&p.descriptors[warp]);
    }
    sync_block();
    if (cluster_size() > 1) cluster_sync_relaxed();
    pdl_wait();

    if (warp < consumer_warps) {
      consume(warp);
    } else if (!p.by_tma) {
      produce_by_loads();
    } else if (elect_one()) {
      produce_by_tma();
    }
    __syncwarp();
    if (cluster_size() > 1) cluster_sync_relaxed();
  }
};

template <int TILE_N> DEVICE void router_gemm(const RouterLogitsParams& p) {
  extern __shared__ __align__(1024) u8 memory[];
  RouterGemm<TILE_N>(p, memory).run();
}

}  // namespace
}  // namespace nv

#define ROUTER_GEMM(width)                                                                                                \
  RESIDENT_KERNEL(nv::CONSUMER_THREADS + WAVE, 1) sm90_router_gemm_##width(const __grid_constant__ RouterLogitsParams p) { \
    nv::router_gemm<width>(p);                                                                                          \
  }
ROUTER_GEMM(32)
ROUTER_GEMM(64)
ROUTER_GEMM(128)
