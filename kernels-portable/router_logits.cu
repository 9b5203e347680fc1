// FP32 logits on BF16 matrix instructions. A block takes a square of tokens and experts; its waves take
// turns along the hidden axis, and their sums are added in order. That order is the same for every
// size of square, so a token's logits do not depend on the batch.
#include "packs.cuh"

#include "params/router.h"

namespace {

constexpr int WAVES = LOGITS_THREADS / WAVE;
constexpr int SIDE = 16, DEPTH = 32, SUMS = SIDE * SIDE / WAVE;
constexpr int STRIDE = WAVES * DEPTH;

// A lane's share of SIDE rows by DEPTH columns.
struct Fragment {
  u32 runs[2][4];
};

struct Corner {
  int token, expert;
};

template <int TILES> DEVICE Corner corner_of_block(const LogitsParams& p) {
  const int across = ceil_div(p.experts, TILES * SIDE);
  return {block_index() / across * TILES * SIDE, block_index() % across * TILES * SIDE};
}

// Rows past the last repeat it. Their sums are not stored.
DEVICE int run_row(int first_row, int rows, int run) { return smaller(first_row + product_run_row(run), rows - 1); }

DEVICE Fragment load_fragment(const Matrices& m, int first_row, int rows, int column, int columns) {
  Fragment fragment;
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const u8* row = row_of(m, run_row(first_row, rows, run));
    const Pack<2> pack = load_pack<2, true>(row, column + product_run_column(run), columns);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment.runs[run][i] = pack.words[i];
  }
  return fragment;
}

// An F16 value is the sum of two BF16 values, and an FP32 value of three.
constexpr int MAX_PIECES = 3;
DEVICE int pieces_of(const Matrices& m) { return m.kind == KIND_BF16 ? 1 : m.kind == KIND_F16 ? 2 : MAX_PIECES; }

DEVICE void load_pieces(const Matrices& m, int first_row, int rows, int column, int columns, Fragment (&pieces)[MAX_PIECES]) {
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    Floats rest = load_any(m, run_row(first_row, rows, run), column + product_run_column(run), columns);
#pragma unroll
    for (int piece = 0; piece < MAX_PIECES; ++piece) {
#pragma unroll
      for (int i = 0; i < PACK; i += 2) {
        const u32 first = bits_of(rest.of[i]) & 0xFFFF0000, second = bits_of(rest.of[i + 1]) & 0xFFFF0000;
        pieces[piece].runs[run][i / 2] = first >> 16 | second;
        rest.of[i] -= float_of(first);
        rest.of[i + 1] -= float_of(second);
      }
    }
  }
}

DEVICE float bias_of(const Matrices& bias, int expert) {
  if (bias.kind == KIND_F32) return reinterpret_cast<const float*>(bias.address)[expert];
  const u16 bits = reinterpret_cast<const u16*>(bias.address)[expert];
  return bias.kind == KIND_F16 ? widen_f16(bits) : float_of(u32(bits) << 16);
}

template <int TILES> DEVICE void store_logits(const LogitsParams& p, Corner corner, const float (&sums)[TILES][TILES][SUMS]) {
  static_assert(LOGITS_THREADS == SIDE * SIDE);
  SHARED float partial[WAVES][TILES][SIDE * SIDE];
#pragma unroll
  for (int down = 0; down < TILES; ++down) {
#pragma unroll
    for (int across = 0; across < TILES; ++across) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i)
        partial[wave_index()][across][product_sum_row(i) * SIDE + product_sum_column(i)] = sums[down][across][i];
    }
    sync_block();
    const int token = corner.token + down * SIDE + thread_index() / SIDE;
#pragma unroll
    for (int across = 0; across < TILES; ++across) {
      float logit = 0;
#pragma unroll
      for (int wave = 0; wave < WAVES; ++wave) logit += partial[wave][across][thread_index()];
      const int expert = corner.expert + across * SIDE + thread_index() % SIDE;
      if (token >= p.tokens || expert >= p.experts) continue;
      if (p.bias.address) logit += bias_of(p.bias, expert);
      reinterpret_cast<float*>(row_of(p.logits, token))[expert] = logit;
    }
    sync_block();
  }
}

template <int TILES, int IN_FLIGHT> DEVICE void aligned_bf16_logits(const LogitsParams& p) {
  const Corner corner = corner_of_block<TILES>(p);
  float sums[TILES][TILES][SUMS] = {};
  pdl_launch_and_wait();
#pragma unroll 1
  for (int first = wave_index() * DEPTH; first < p.hidden; first += IN_FLIGHT * STRIDE) {
    Fragment states[IN_FLIGHT][TILES], weights[IN_FLIGHT][TILES];
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        const int column = first + step * STRIDE;
        states[step][t] = load_fragment(p.hidden_states, corner.token + t * SIDE, p.tokens, column, p.hidden);
        weights[step][t] = load_fragment(p.weight, corner.expert + t * SIDE, p.experts, column, p.hidden);
      }
    }
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
#pragma unroll
      for (int t = 0; t < TILES * TILES; ++t)
        wave_add_product(sums[t / TILES][t % TILES], states[step][t / TILES].runs, weights[step][t % TILES].runs);
    }
  }
  store_logits(p, corner, sums);
}

}  // namespace

RESIDENT_KERNEL(LOGITS_THREADS, 1) router_logits_16(const LogitsParams p) { aligned_bf16_logits<1, 7>(p); }
RESIDENT_KERNEL(LOGITS_THREADS, 1) router_logits_32(const LogitsParams p) { aligned_bf16_logits<2, 4>(p); }
RESIDENT_KERNEL(LOGITS_THREADS, 1) router_logits_64(const LogitsParams p) { aligned_bf16_logits<4, 1>(p); }

RESIDENT_KERNEL(LOGITS_THREADS, 1) router_logits_general(const LogitsParams p) {
  constexpr int TILES = GENERAL_LOGITS_TILE / SIDE;
  const Corner corner = corner_of_block<TILES>(p);
  float sums[TILES][TILES][SUMS] = {};
  pdl_launch_and_wait();
#pragma unroll 1
  for (int column = wave_index() * DEPTH; column < p.hidden; column += STRIDE) {
    Fragment states[TILES][MAX_PIECES], weights[TILES][MAX_PIECES];
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      load_pieces(p.hidden_states, corner.token + t * SIDE, p.tokens, column, p.hidden, states[t]);
      load_pieces(p.weight, corner.expert + t * SIDE, p.experts, column, p.hidden, weights[t]);
    }
#pragma unroll
    for (int pair = 0; pair < MAX_PIECES * MAX_PIECES; ++pair) {
      const int state = pair / MAX_PIECES, weight = pair % MAX_PIECES;
      if (state >= pieces_of(p.hidden_states) || weight >= pieces_of(p.weight)) continue;
#pragma unroll
      for (int t = 0; t < TILES * TILES; ++t)
        wave_add_product(sums[t / TILES][t % TILES], states[t / TILES][state].runs, weights[t % TILES][weight].runs);
    }
  }
  store_logits(p, corner, sums);
}
