// One wave's part of a tile: the mainloop's reads from LDS, and its WMMAs.
//
// A wave splits its rows of each operand into two halves and multiplies them quadrant by quadrant.
// While one quadrant runs, a half that it does not use is read from LDS, which hides the latency with
// no second copy of any register. In a gated GEMM, the halves of B are gate and up.
#pragma once

#include "gfx1250/stage.cuh"

template <int VALUE> struct Index {
  static constexpr int value = VALUE;
};

// A loop whose index is a constant expression.
template <int END, int BEGIN = 0, class Body>
DEVICE void unrolled(Body&& body) {
  if constexpr (BEGIN < END) {
    body(Index<BEGIN>{});
    unrolled<END, BEGIN + 1>(body);
  }
}

// Half of a wave's rows of one operand, for one K step.
template <int FRAGMENTS, int PIECES, int PIECE_STRIDE, int FRAGMENT_STRIDE, int FRAGMENTS_PER_SCALE>
struct Half {
  static constexpr int SCALES = ceil_div(FRAGMENTS, FRAGMENTS_PER_SCALE);

  Fragment fragments[FRAGMENTS];
  int scales[SCALES];

  // `data` is this lane's, for the first fragment.
  DEVICE void read(int index, const u8* data) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const u8* bytes = data + index * FRAGMENT_STRIDE + piece * PIECE_STRIDE;
      const auto words = *reinterpret_cast<const Vector<int, 4>*>(bytes);
#pragma unroll
      for (int word = 0; word < 4; ++word) fragments[index][4 * piece + word] = words[word];
    }
  }

  DEVICE void read_scales(const u8* first) {
#pragma unroll
    for (int index = 0; index < SCALES; ++index)
      scales[index] = reinterpret_cast<const int*>(first)[index * FRAGMENTS_PER_SCALE * FRAGMENT_ROWS];
  }

  DEVICE int scale_of(int fragment) const { return scales[fragment / FRAGMENTS_PER_SCALE]; }
};

template <class Config> class WaveTile {
  using Stage = PipelineStage<Config>;

 public:
  static constexpr int WAVES_N = GEMM_THREADS / WAVE / Config::WAVES_M;
  // Of the output.
  static constexpr int ROWS = Config::TILE_M / Config::WAVES_M;
  static constexpr int COLUMNS = Config::TILE_N / WAVES_N;
  static constexpr int HALF_M = ROWS / FRAGMENT_ROWS / 2;
  static constexpr int HALF_N = Stage::B_MATRICES * COLUMNS / FRAGMENT_ROWS / 2;
  static_assert(HALF_M >= 1 && HALF_N >= 2, "a read of B's scales covers two fragments");
  static_assert(COLUMNS <= WEIGHT_BLOCK_ROWS, "a half of B has one block-FP8 scale");

  // Where it starts in the tile.
  const u32 top, left;
  // With the weights as a WMMA's first operand, a lane has eight adjacent columns of one row.
  Accumulator sums[2 * HALF_M][2 * HALF_N];

  // Reads what the first quadrant of the first stage needs.
  DEVICE WaveTile(const Stage* stages, u32 wave, u32 lane)
      : top(wave / WAVES_N * ROWS), left(wave % WAVES_N * COLUMNS), stages_(reinterpret_cast<const u8*>(stages)) {
    const u32 row = lane % FRAGMENT_ROWS;
    const u32 in_rows = row * PADDED_ROW_BYTES + lane / FRAGMENT_ROWS * PIECE_BYTES;
    at_.a = __builtin_offsetof(Stage, a) + top * PADDED_ROW_BYTES + in_rows;
    at_.b = __builtin_offsetof(Stage, b) + left / FRAGMENT_ROWS * Stage::B_FRAGMENT_BYTES +
            (Config::MX ? lane * PIECE_BYTES : in_rows);
    at_.a_scales = __builtin_offsetof(Stage, a_scales) + (top + (Config::MX ? lane : row)) * sizeof(int);
    at_.b_scales = __builtin_offsetof(Stage, b_scales) + (left + lane) / Stage::ROWS_PER_B_SCALE * sizeof(int);
    read_a_scales(0), read_b_scales(0);
    unrolled<HALF_M>([&](auto index) { read_a(0, index.value); });
    unrolled<HALF_N>([&](auto index) { read_b(0, index.value); });
    pin_to_vgpr(unit_scales_);
  }

  DEVICE void clear() {
    unrolled<2 * HALF_M>([&](auto m) {
      unrolled<2 * HALF_N>([&](auto n) { sums[m.value][n.value] = Accumulator{}; });
    });
  }

  // Multiplies one step and moves on by `to_next` bytes. It calls `release` after its last read of
  // this stage, and `acquire` before its first read of the next.
  template <class Release, class Acquire>
  DEVICE void step(int to_next, Release release, Acquire acquire) {
    const auto nothing = [] {};
    // Each read of A changes banks twice, so a large tile reads two fragments at a time.
    constexpr int A_AT_ONCE = MANY_BANKS ? 2 : 1;
    // One wait for a whole half, which has long landed, spares the compiler's one for each fragment.
    wait_for_lds();
    read_b_scales(1), read_a_scales(1);
    quadrant<0, 0, HALF_N, 1>([&](int index) { read_b(1, index); }, nothing);
    wait_for_lds();
    quadrant<0, 1, HALF_M, A_AT_ONCE>([&](int index) { read_a(1, index); }, release);
    move(at_.a, to_next), move(at_.a_scales, to_next);
    move(at_.b, to_next), move(at_.b_scales, to_next);
    keep_order();
    acquire();
    quadrant<1, 0, HALF_M, A_AT_ONCE>([&](int index) { read_a(0, index); }, nothing);
    read_b_scales(0), read_a_scales(0);
    quadrant<1, 1, HALF_N, 1>([&](int index) { read_b(0, index); }, nothing);
    if constexpr (!Config::MX) unrolled<4 * PRODUCTS, 4 * PRODUCTS - LAG>([&](auto last) { promote<last.value>(); });
  }

  // An instruction reaches one bank of 256 registers for each operand, and changing banks takes an
  // instruction of its own. So B goes in the first bank, with the sums that are written between the
  // reads of B. Only that bank can be asked for. This emits no code.
  DEVICE void choose_registers() {
    if constexpr (MANY_BANKS) {
      constexpr int SUM = sizeof(Accumulator) / sizeof(float), BETWEEN_READS = PRODUCTS / 2 - PRODUCTS / 2 / HALF_N;
      unrolled<BETWEEN_READS>([&](auto place) {
        want_in_vgprs<BANK - (2 * place.value + 1) * SUM>(sum_of<place.value>());
        want_in_vgprs<BANK - (2 * place.value + 2) * SUM>(sum_of<3 * PRODUCTS + place.value>());
      });
      // The gaps take the scales and addresses, and leave no room for a stray fragment of A.
      constexpr int PITCH = sizeof(Fragment) / sizeof(int) + 2;
      unrolled<2 * HALF_N>([&](auto n) {
        constexpr int FIRST = BANK - 2 * BETWEEN_READS * SUM - (n.value + 1) * PITCH - 2;
        const Fragment& fragment = b_[n.value / HALF_N].fragments[n.value % HALF_N];
        if constexpr (Config::WEIGHTS == Format::FP4) want_in_vgprs<FIRST>(fragment.lo);
        else want_in_vgprs<FIRST>(fragment);
      });
    }
  }

 private:
  static constexpr int BANK = 256;
  static constexpr bool MANY_BANKS = Config::MX && !Config::GATED && ROWS * COLUMNS / WAVE > BANK;
  static constexpr int PRODUCTS = HALF_M * HALF_N;
  // The rows from the first half of B to the second.
  static constexpr int TO_SECOND_B = Config::GATED ? Config::TILE_N : COLUMNS / 2;
  // Block FP8 adds a product to its sum this many WMMAs later, so as not to wait for it.
  static constexpr int LAG = 2;

  // An MX scale register serves two fragments, with one half of the wave for each.
  using HalfA = Half<HALF_M, 4, 2 * PIECE_BYTES, FRAGMENT_ROWS * PADDED_ROW_BYTES, Config::MX ? 2 : 1>;
  using HalfB = Half<HALF_N, Config::WEIGHTS == Format::FP4 ? 2 : 4, (Config::MX ? WAVE : 2) * PIECE_BYTES,
                     Stage::B_FRAGMENT_BYTES, Config::MX ? 2 : HALF_N>;

  // Left to itself, the compiler would split each address up and add the parts again at each use.
  DEVICE static void move(u32& offset, int bytes) {
    offset += bytes;
    pin_to_vgpr(offset);
  }

  DEVICE void read_a(int half, int index) { a_[half].read(index, stages_ + at_.a + half * ROWS / 2 * PADDED_ROW_BYTES); }

  DEVICE void read_b(int half, int index) {
    b_[half].read(index, stages_ + at_.b + half * TO_SECOND_B / FRAGMENT_ROWS * Stage::B_FRAGMENT_BYTES);
  }

  DEVICE void read_a_scales(int half) { a_[half].read_scales(stages_ + at_.a_scales + half * ROWS / 2 * sizeof(int)); }

  DEVICE void read_b_scales(int half) {
    b_[half].read_scales(stages_ + at_.b_scales + half * TO_SECOND_B / Stage::ROWS_PER_B_SCALE * sizeof(int));
  }

  // Spreads `READS` fragment reads over the first half of the WMMAs, so that they have landed by
  // the time `late` runs, three quarters of the way through.
  template <int A, int B, int READS, int AT_ONCE, class Read, class Late>
  DEVICE void quadrant(Read read, Late late) {
    unrolled<PRODUCTS>([&](auto product) {
      unrolled<READS>([&](auto index) {
        if constexpr (index.value / AT_ONCE * AT_ONCE * PRODUCTS / (2 * READS) == product.value) read(index.value);
      });
      if constexpr (product.value == 3 * PRODUCTS / 4) late();
      keep_order();
      multiply<(2 * A + B) * PRODUCTS + product.value>();
      keep_order();
    });
  }

  // A step's WMMAs are numbered quadrant by quadrant.
  template <int NUMBER> struct Product {
    static constexpr int A = NUMBER / PRODUCTS / 2, B = NUMBER / PRODUCTS % 2;
    static constexpr int M = NUMBER % PRODUCTS / HALF_N, N = NUMBER % HALF_N;
  };

  template <int NUMBER> DEVICE Accumulator& sum_of() {
    using P = Product<NUMBER>;
    return sums[P::A * HALF_M + P::M][P::B * HALF_N + P::N];
  }

  template <int NUMBER> DEVICE void multiply() {
    using P = Product<NUMBER>;
    const Fragment &b = b_[P::B].fragments[P::N], &a = a_[P::A].fragments[P::M];
    const int b_scale = b_[P::B].scale_of(P::N), a_scale = a_[P::A].scale_of(P::M);
    if constexpr (Config::MX) {
      sum_of<NUMBER>() = scaled_wmma<Config::WEIGHTS, P::N % 2, P::M % 2>(b, b_scale, a, a_scale, sum_of<NUMBER>());
    } else {
      // A WMMA takes only powers of two as scales. The form without scales has an erratum on A0.
      pending_[NUMBER % (LAG + 1)] = {scaled_wmma<Format::FP8, 0, 0>(b, unit_scales_, a, unit_scales_, Accumulator{}),
                                      float_of(a_scale) * float_of(b_scale)};
      keep_order();
      if constexpr (NUMBER >= LAG) promote<NUMBER - LAG>();
    }
  }

  template <int NUMBER> DEVICE void promote() {
    const auto& [product, scale] = pending_[NUMBER % (LAG + 1)];
    sum_of<NUMBER>() += product * scale;
  }

  const u8* const stages_;
  // Where this lane reads the current stage, in bytes from the start of the first.
  struct {
    u32 a, a_scales, b, b_scales;
  } at_;
  HalfA a_[2];
  HalfB b_[2];
  int unit_scales_ = 0x7F7F7F7F;
  struct {
    Accumulator product;
    float scale;
  } pending_[LAG + 1];
};
