// The mixed-input GEMM's consumer for the FP8 tensor cores, which takes MXFP4 weights and E4M3 activations
// with 1x128 scales.
//
// Each row of weights has a window of scales, and its accumulators count in the unit of that window. So a promotion
// needs only the token's scale, and the row's factor waits for the epilogue. A warp checks each scale as it comes. If
// one lies above the window, the window rises. A block that lies below it, or is NaN, is left out of the WGMMA and
// multiplied separately. No weight is rounded either way, and a row's bits depend on no other row.
#pragma once

#include "common/block_scale.cuh"
#include "common/epilogue.cuh"
#include "common/mx_fold.cuh"
#include "sm90/gemm/mixed_gemm.cuh"

namespace nv {

// build/sm90.rs generates `wgmma_e5m2_e4m3` for each width of a chunk.
#include "params/wgmma_folded.h"

// One consumer warp's part of one tile. The operands are swapped as in `Bf16Consumer`.
//
// The time of a stage is nearly that of its WGMMAs plus that of all other instructions, however they are ordered.
// That is why tiles are tall: each decoded weight serves up to 288 tokens.
template <class C, int TOKENS> class MxFp8Consumer {
  using Shared = MixedShared<C>;
  static constexpr int SLABS = C::SLABS, ACCUM = TOKENS / 2, STEPS = TILE_K / MX_BLOCK;
  // The tokens take turns in one set of partial sums, in chunks, of which the last starts at LAST. The registers
  // have to hold a chunk's scales too, and in the last chunk also the next stage's weights.
  static constexpr int CHUNK = TOKENS <= 128 ? TOKENS : TOKENS == 272 ? 72 : TOKENS == 192 || TOKENS == 256 ? 96 : 80;
  static constexpr int LAST = (TOKENS - 1) / CHUNK * CHUNK;
  static_assert(TOKENS % 16 == 0 && (C::GATED || SLABS == 1));

  // Two activations of one column for each 8 tokens, as BF16.
  using Activations = u32[TOKENS / 8];

  const MixedGemmParams& p;
  Shared& shared;
  const Tile& tile;
  int warp;
  // Where the lane reads in each stage. All other addresses are worked out when they are needed, to save registers.
  enum { CODES, SCALES, TOKEN_SCALES };
  u32 offsets[3];
  float accum[SLABS][ACCUM];
  ScaleWindows windows;  // The index is twice the slab, plus the lane's row.
  const u32 signs = FoldingTable::signs(unhoisted_lane_index());
  // These describe the lane's MX block in each of its two rows, for the slab that is multiplied next.
  uint4 loaded[2];
  int loaded_scales[2];
  FoldingTable tables[2];
  bool any_outside;
  u32 operands[STEPS][4];

 public:
  DEVICE MxFp8Consumer(const MixedGemmParams& p, Shared& shared, const Tile& tile, int warp) : p(p), shared(shared), tile(tile), warp(warp) {
    const u32 lane = unhoisted_lane_index(), row = first_weight_row(lane);
    offsets[CODES] = offset_of(row, lane % 4), offsets[SCALES] = 4 * row + lane % 4, offsets[TOKEN_SCALES] = lane % 4 * sizeof(float4);
    fence_operands(offsets);
  }

  DEVICE void run(PipelineState<C::STAGES>& state) requires(!C::GATED) {
    mainloop(state);
    store_results();
  }

  DEVICE void run(PipelineState<C::STAGES>& state) requires(C::GATED && !Shared::HAS_TWO_PASSES) {
    mainloop(state);
    Activations left, right;
    activate(0, 0, left), activate(1, 1, right);
    store_activations(left, right);
  }

  DEVICE void run(PipelineState<C::STAGES>& state) requires(Shared::HAS_TWO_PASSES) {
    const int passes = uniform(shared.passes(p.work, tile));
    Activations left, right;
#pragma unroll 1
    for (int pass = 0;; ++pass) {
      mainloop(state);
      activate(0, pass, right);
      if (pass == 1) break;
      // Other warps may still be quantizing the tile before.
      consumers_sync();
#pragma unroll
      for (int i = 0; i < TOKENS / 8; i += 2) shared.first_pass[i / 2][thread_index()] = {right[i], right[i + 1]};
      if (passes == 2) continue;
#pragma unroll
      for (u32& pair : right) pair = 0;
      break;
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i += 2) {
      const uint2 pairs = shared.first_pass[i / 2][thread_index()];
      left[i] = pairs.x, left[i + 1] = pairs.y;
    }
    store_activations(left, right);
  }

 private:
  // ---- Where a lane reads ----

  // A lane has two rows of weights in each slab. In a gated tile they are the gate and up of one column. Otherwise
  // a warp's rows are adjacent, and are dealt out so that transposing leaves each lane with adjacent results.
  DEVICE u32 first_weight_row(u32 lane) const {
    return C::GATED ? warp * 8 + lane / 4 : warp * WARP_ROWS + lane / 8 * 4 + lane / 4 % 2;
  }
  static DEVICE constexpr u32 rows_further(int slab, int row) {
    return C::GATED ? slab * SLAB_ROWS / 2 + row * Shared::PART_ROWS : row * 2;
  }

  // Returns where TMA's swizzle puts the 16 bytes of an MX block. The offsets of distinct bits combine by XOR.
  DEVICE u32 offset_of(u32 row, u32 block) const {
    const u32 line = 2 * block + row / 8 % 2;
    return C::GATED || p.b_is_shuffled ? row / 16 * 1024 + line * 128 + (row % 8 ^ line) * 16 : row * 64 + (block ^ row / 2 % 4) * 16;
  }

  template <class T> DEVICE const T& shared_at(u32 offset) const { return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(&shared) + offset); }

  // Returns part of one of the lane's rows, given the offset of that part in its first row.
  template <class T> DEVICE T codes_at(int stage, int slab, int row, u32 offset) const {
    const u32 further = offset_of(rows_further(slab, row), 0), in_stage = stage * sizeof(shared.codes[0]) + offset;
    return shared_at<T>((in_stage ^ further % 1024) + further / 1024 * 1024 + sizeof(shared.codes[0].a));
  }

  DEVICE int scale_at(int stage, int slab, int row) const {
    return reinterpret_cast<const u8*>(shared.b_scales[stage])[offsets[SCALES] + 4 * rows_further(slab, row)];
  }

  // Returns the scales of this lane's tokens among the `index`th 16.
  DEVICE float4 token_scales(int stage, int index) const {
    return *reinterpret_cast<const float4*>(reinterpret_cast<const u8*>(&shared.a_factors[stage][16 * index]) + offsets[TOKEN_SCALES]);
  }

  // ---- Mainloop ----

  DEVICE void mainloop(PipelineState<C::STAGES>& state) {
    windows = {};
#pragma unroll
    for (int i = 0; i < SLABS * ACCUM; ++i) accum[i / ACCUM][i % ACCUM] = 0;
    const int k_blocks = uniform(tile.k_blocks);
    if (k_blocks == 0 || !C::GATED && uniform(tile.first_column) + warp / 4 * WGMMA_M >= p.work.n) return skip(state, k_blocks);
    wait_for_stage(state);
    load(state.stage, 0);
    prepare(0);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, state.advance()) {
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        // After the last stage, that one is read again in place of the next.
        const auto next = slab == SLABS - 1 && block + 1 < k_blocks ? state.next() : state;
        if (__builtin_expect(any_outside, false)) settle_outliers(state.stage, slab, block > 0);
        float partial[CHUNK / 2], last_partial[(TOKENS - LAST) / 2];
#pragma unroll
        for (int first = 0; first < LAST; first += CHUNK) {
          if (first > 0) fence_operands(partial);
          issue_wgmmas(partial, state.stage, first);
          promote(partial, state.stage, slab, first);
        }
        // The wait also keeps ptxas from starting the last chunk early, which would spill.
        if (slab == SLABS - 1) wait_for_stage(next);
        issue_wgmmas(last_partial, state.stage, LAST);
        load(next.stage, (slab + 1) % SLABS);
        prepare((slab + 1) % SLABS);
        promote(last_partial, state.stage, slab, LAST);
      }
      shared.pipeline.consumer_release(state.stage);
    }
  }

  // A warpgroup whose rows lie past the end of the weights only keeps in step.
  DEVICE void skip(PipelineState<C::STAGES>& state, int k_blocks) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, state.advance()) {
      shared.pipeline.consumer_wait(state);
      shared.pipeline.consumer_release(state.stage);
    }
  }

  DEVICE void wait_for_stage(PipelineState<C::STAGES> at) {
    shared.pipeline.consumer_wait(at);
    // cp.async wrote the gathered rows through the generic proxy, and WGMMA reads them through the async proxy.
    if constexpr (C::GATHERS) fence_proxy_async_shared();
  }

  DEVICE void load(int stage, int slab) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      loaded_scales[row] = scale_at(stage, slab, row);
      loaded[row] = codes_at<uint4>(stage, slab, row, offsets[CODES]);
    }
  }

  // Makes the tables as if every scale were in its window, and notes whether that is so.
  DEVICE void prepare(int slab) {
    u32 largest_step = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 step = windows.step_of(2 * slab + row, loaded_scales[row]);
      tables[row] = FoldingTable::at_step(step);
      largest_step = larger(largest_step, step);
    }
    any_outside = __any_sync(~0u, largest_step >= ScaleWindows::STEPS);
  }

  DEVICE void decode(int step) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 words[STEPS] = {loaded[row].x, loaded[row].y, loaded[row].z, loaded[row].w};
      tables[row].decode(signs, words[step], operands[step][row], operands[step][2 + row]);
    }
    fence_operands(operands[step]);
  }

  // Multiplies the chunk that starts at token `first`. The first chunk decodes the weights for all.
  template <int COUNT> DEVICE void issue_wgmmas(float (&partial)[COUNT], int stage, int first) {
    const u32 tokens = smem_descriptor(shared.codes[stage].a) + first * PANEL_BYTES / 16;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (first == 0) decode(step);
      if (step == 0 || first == 0) wgmma_fence();
      wgmma_e5m2_e4m3(partial, operands[step], tokens + 2 * step, step > 0);
    }
    wgmma_commit();
  }

  template <int COUNT> DEVICE void promote(float (&partial)[COUNT], int stage, int slab, int first) {
    float4 scales[COUNT / 8 + 1];
#pragma unroll
    for (int i = 0; i <= COUNT / 8; ++i)
      if (16 * i < first % 16 + 2 * COUNT) scales[i] = token_scales(stage, first / 16 + i);
    wgmma_wait<0>();
    fence_operands(partial);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int at = first / 2 + i;
      accum[slab][at] = fmaf(partial[i], scale_for_accumulator(scales[at / 8 - first / 16], at), accum[slab][at]);
    }
    fence_operands(accum[slab]);
  }

  static DEVICE float scale_for_accumulator(float4 scales, int i) {
    return i / 4 % 2 ? (i % 2 ? scales.w : scales.z) : (i % 2 ? scales.y : scales.x);
  }

  // ---- Scales outside the window ----

  // Corrects what `prepare` did. Every pass comes here at its first stage, to find its windows.
  DEVICE void settle_outliers(int stage, int slab, bool has_sums) {
    int rises[2], left_out[2];  // A block that is not left out has -1, and any other has its scale.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = 2 * slab + row, scale = scale_at(stage, slab, row);
      // Quantizers give a block of zeros the smallest scale, and padding has a scale of 1. Neither matters.
      const bool counts = (loaded[row].x | loaded[row].y | loaded[row].z | loaded[row].w) & 0x77777777;
      rises[row] = windows.raise_to(index, wave_max<4>(counts && scale != NAN_SCALE ? scale : 0));
      const u32 step = windows.step_of(index, scale);
      tables[row] = step < ScaleWindows::STEPS ? FoldingTable::at_step(step) : FoldingTable::zeros();
      left_out[row] = scale == NAN_SCALE || counts && step >= ScaleWindows::STEPS ? scale : -1;
    }
    if (has_sums && __any_sync(~0u, rises[0] | rises[1])) shrink_accumulators(slab, rises);
#pragma unroll 1
    for (u32 lanes = wave_ballot((left_out[0] & left_out[1]) >= 0); lanes != 0;) {
      const int block = (__ffs(lanes) - 1) % 4, owner = unhoisted_lane_index() & ~3 | block;
      add_block(stage, slab, block, {wave_read(left_out[0], owner), wave_read(left_out[1], owner)});
      lanes &= ~(0x11111111 << block);
    }
  }

  DEVICE void shrink_accumulators(int slab, const int (&rises)[2]) {
    const float2 factors[2] = {split_power(-rises[0]), split_power(-rises[1])};
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
#pragma unroll
      for (int i = 0; i < ACCUM; ++i) accum[slab][i] *= turn ? factors[i / 2 % 2].y : factors[i / 2 % 2].x;
    }
  }

  static DEVICE void widen(u32 codes, u32& first, u32& last) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }" : "=r"(first), "=r"(last) : "r"(codes));
  }

  // Multiplies one MX block of the rows that have a scale here, as F16. A warp can do that on its own.
  DEVICE void add_block(int stage, int slab, int block, const int (&scales)[2]) {
    const u32 lane = unhoisted_lane_index();
    u32 weights[2][4];
    float2 factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 word = codes_at<u32>(stage, slab, row, offset_of(first_weight_row(lane), block) + lane % 4 * 4);
      u32 codes[2];
      FoldingTable::at_step(FoldingTable::UNIT_STEP).decode(signs, word, codes[0], codes[1]);
      // An E5M2 code is the upper byte of the F16 of its value.
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i / 2][i % 2 * 2 + row] = permute_bytes(codes[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
      factors[row] = split_power(scales[row] - windows.unit(2 * slab + row));
      if (scales[row] == NAN_SCALE) factors[row].x = float_of(NAN_BITS);
    }
    const u32* words = reinterpret_cast<const u32*>(shared.codes[stage].a) + lane / 4 * (PANEL_BYTES / 4) + block;
#pragma unroll
    for (int first = 0; first < ACCUM; first += 4) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32 tokens[2];
        widen(words[2 * first * (PANEL_BYTES / 4) + (lane % 4 * 2 + i ^ lane / 4) * 4], tokens[0], tokens[1]);
        mma_f16(sums, weights[i], tokens[0], tokens[1]);
      }
      const float4 of_tokens = token_scales(stage, first / 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = accum[slab][first + i];
        if (scales[i / 2] >= 0) sum = fmaf(sums[i] * factors[i / 2].x, scale_for_accumulator(of_tokens, first + i) * factors[i / 2].y, sum);
      }
      // Otherwise the compiler loads for many tokens at once, and spills.
      __syncwarp();
    }
  }

  // ---- Epilogue ----

  // Returns the lane's four products among the `index`th 8 tokens.
  DEVICE float4 results(int slab, int index) const {
    const float* sums = &accum[slab][4 * index];
    const float first = float_of(windows.unit(2 * slab) << 23), second = float_of(windows.unit(2 * slab + 1) << 23);
    return {sums[0] * first, sums[1] * first, sums[2] * second, sums[3] * second};
  }

  // The 8x8 matrices of each 8 tokens are transposed in registers, and stored from there.
  DEVICE void store_results() {
    const int lane = unhoisted_lane_index(), column = tile.first_column + warp * WARP_ROWS + (lane & 3) * 4;
    const int rows = column < p.work.n ? tile.rows - (lane >> 2) : 0;
    u8* to = locate(p.out, tile.group, tile.first_row + (lane >> 2)) + column * sizeof(u16);
#pragma unroll
    for (int token = 0; token < TOKENS; token += 8, to += 8 * p.out.row_stride) {
      const float4 four = results(0, token / 8);
      const uint2 adjacent = {movmatrix(round_to_bf16(four.x, four.y)), movmatrix(round_to_bf16(four.z, four.w))};
      if (token < rows) *reinterpret_cast<uint2*>(to) = adjacent;
    }
  }

  // Activates a slab, which has the left or the right 64 of the tile's columns.
  DEVICE void activate(int slab, int side, Activations& pairs) const {
    const int column = tile.first_column + side * SLAB_ROWS / 2 + first_weight_row(unhoisted_lane_index());
    const bool exists = column < p.work.n;
    const Matrices* given = weights_of(p, tile).biases;
    float biases[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) biases[i] = exists && given[0].address ? bias_at(given[i], tile.group, column) : 0;
    const auto activated = [&](float gate, float up) { return activate_quickly(p.activation, gate + biases[0], up + biases[1]); };
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) {
      const float4 four = results(slab, i);
      pairs[i] = round_to_bf16(activated(four.x, four.z), activated(four.y, four.w)) & -u32(exists);
    }
  }

  // The tile's 128 activations of a token are one block of the next GEMM's k, and share a scale. They lie in all
  // eight warps, which meet in shared memory to quantize them.
  DEVICE void store_activations(const Activations& left, const Activations& right) {
    const u32 lane = unhoisted_lane_index();
    // Rows that are four apart lie in different banks.
    const int own_row = warp / 2 * 8 + warp % 2 * 2 + lane / 8 % 2 * 4 + lane / 16;
#pragma unroll
    for (int first = 0; first < TOKENS; first += C::BUFFER_ROWS) {
      const int end = smaller(first + C::BUFFER_ROWS, TOKENS);
      consumers_sync();
#pragma unroll
      for (int token = first; token < end; token += 16) {
        const u16* to = &shared.activated[token - first + lane % 16][lane / 16 * SLAB_ROWS / 2 + warp * 8];
        stmatrix_x4_transposed(shared_address(to), left[token / 8], left[token / 8 + 1], right[token / 8], right[token / 8 + 1]);
      }
      consumers_sync();
#pragma unroll 2
      for (int token = first; token < end; token += CONSUMER_THREADS / 8)
        quantize_row(shared.activated[token - first + own_row], token + own_row, lane);
    }
  }

  // Each of eight lanes takes four values of each MX block, which are 16 adjacent codes in the folded order.
  DEVICE void quantize_row(const u16* row, int token, u32 lane) {
    float values[16];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const uint2 four = *reinterpret_cast<const uint2*>(row + block * MX_BLOCK + lane % 8 * 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[4 * block + i] = float_of(i % 2 ? (i / 2 ? four.y : four.x) & 0xFFFF0000 : (i / 2 ? four.y : four.x) << 16);
    }
    const BlockScale of_block(largest_bits<8>(values), true);
    const auto pair = [&](int i) { return u32(round_to_e4m3(values[i] * of_block.inverse, values[i + 1] * of_block.inverse)); };
    const auto word = [&](int i) { return pair(4 * i) | pair(4 * i + 2) << 16; };
    u32 codes[4] = {word(0), word(1), word(2), word(3)};
    // Otherwise a branch around all this keeps the rows from overlapping.
    asm volatile("" : "+r"(codes[0]), "+r"(codes[1]), "+r"(codes[2]), "+r"(codes[3]));
    const int out_row = tile.first_row + token;
    uint4* to = reinterpret_cast<uint4*>(locate(p.out, tile.group, out_row) + tile.first_column) + lane % 8;
    if (token < tile.rows) *to = {codes[0], codes[1], codes[2], codes[3]};
    if (token < tile.rows && lane % 8 == 0) p.out_scales[tile.first_column / TILE_K * p.out_scale_stride + out_row] = of_block.scale;
  }
};

}  // namespace nv
