// D = A x B^T for MXFP8 A and preshuffled MXFP8 or MXFP4 B, on scaled WMMA.
//
// Four waves, one per SIMD, share a pipeline of stages in LDS, each of which holds one K step. Every
// wave is the producer of one operand and a consumer of all. A wave splits its rows of each operand
// into two halves and multiplies them quadrant by quadrant. While one quadrant runs, a half that it
// does not use is read from LDS, which hides the latency with no second copy of any register.
#pragma once

#include "gfx1250/mx_producer.cuh"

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
template <int FRAGMENTS, int PIECES, int PIECE_STRIDE, int FRAGMENT_STRIDE>
struct Half {
  Fragment fragments[FRAGMENTS];
  // One register serves two fragments.
  int scales[(FRAGMENTS + 1) / 2];

  // `data` and `row_scales` are this lane's, for the first fragment of the first half.
  DEVICE void read(int half, int index, const u8* data, const u8* row_scales) {
    const int fragment = half * FRAGMENTS + index;
    if (index % 2 == 0) {
      scales[index / 2] = reinterpret_cast<const int*>(row_scales)[fragment * FRAGMENT_ROWS];
    }
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const u8* bytes = data + fragment * FRAGMENT_STRIDE + piece * PIECE_STRIDE;
      const auto words = *reinterpret_cast<const Vector<int, 4>*>(bytes);
#pragma unroll
      for (int word = 0; word < 4; ++word) fragments[index][4 * piece + word] = words[word];
    }
  }
};

// One wave's part of a tile.
template <class Config> class WaveTile {
  using Stage = PipelineStage<Config>;
  static constexpr int WAVES_N = MX_GEMM_THREADS / WAVE / Config::WAVES_M;
  static constexpr int ROWS = Config::TILE_M / Config::WAVES_M;
  static constexpr int COLUMNS = Config::TILE_N / WAVES_N;
  static constexpr int HALF_M = ROWS / FRAGMENT_ROWS / 2;
  static constexpr int HALF_N = COLUMNS / FRAGMENT_ROWS / 2;
  static_assert(HALF_M >= 1 && HALF_N >= 2, "a read of B's scales covers two fragments");

  // A lane reads 16 bytes at a time.
  static constexpr int PIECE = 16;
  static constexpr int B_PIECE_STRIDE = WAVE * PIECE;
  using HalfA = Half<HALF_M, 4, 2 * PIECE, FRAGMENT_ROWS * Stage::A_ROW_BYTES>;
  using HalfB =
      Half<HALF_N, Stage::B_FRAGMENT_BYTES / B_PIECE_STRIDE, B_PIECE_STRIDE, Stage::B_FRAGMENT_BYTES>;

 public:
  // Reads what the first quadrant of the first stage needs.
  DEVICE WaveTile(const Stage* stages, u32 wave, u32 lane)
      : stages_(reinterpret_cast<const u8*>(stages)),
        lane_(lane),
        top_(wave / WAVES_N * ROWS),
        left_(wave % WAVES_N * COLUMNS) {
    at_.a = __builtin_offsetof(Stage, a) + (top_ + lane % FRAGMENT_ROWS) * Stage::A_ROW_BYTES +
            lane / FRAGMENT_ROWS * PIECE;
    at_.b = __builtin_offsetof(Stage, b) + left_ / FRAGMENT_ROWS * Stage::B_FRAGMENT_BYTES +
            lane * PIECE;
    at_.a_scales = __builtin_offsetof(Stage, a_scales) + (top_ + lane) * sizeof(int);
    at_.b_scales = __builtin_offsetof(Stage, b_scales) + (left_ + lane) * sizeof(int);
    unrolled<HALF_M>([&](auto index) { read_a(0, index.value); });
    unrolled<HALF_N>([&](auto index) { read_b(0, index.value); });
  }

  DEVICE void clear() {
    unrolled<2 * HALF_M>([&](auto m) {
      unrolled<2 * HALF_N>([&](auto n) { sums_[m.value][n.value] = Accumulator{}; });
    });
  }

  // Multiplies one step and moves on by `to_next` bytes. It calls `release` after its last read of
  // this stage, and `acquire` before its first read of the next.
  template <class Release, class Acquire>
  DEVICE void step(int to_next, Release release, Acquire acquire) {
    const auto nothing = [] {};
    const auto leave = [&] {
      release();
      move(at_.a, to_next), move(at_.a_scales, to_next);
      move(at_.b, to_next), move(at_.b_scales, to_next);
    };
    quadrant<0, 0, HALF_N>([&](int index) { read_b(1, index); }, nothing);
    quadrant<0, 1, HALF_M>([&](int index) { read_a(1, index); }, leave);
    acquire();
    quadrant<1, 0, HALF_M>([&](int index) { read_a(0, index); }, nothing);
    quadrant<1, 1, HALF_N>([&](int index) { read_b(0, index); }, nothing);
  }

  DEVICE void epilogue(const MxGemmParams& p, const Tile& tile) const {
    const u32 row = top_ + lane_ % FRAGMENT_ROWS;
    const u32 column = left_ + lane_ / FRAGMENT_ROWS * 8;
    // Zeroed rows have no group, but then there is only one matrix and the stride is 0.
    __bf16* const corner = static_cast<__bf16*>(p.d) + tile.group * p.d_group_stride +
                           (tile.row + row) * p.d_row_stride + tile.column + column;
    unrolled<2 * HALF_M>([&](auto m) {
      if (row + m.value * FRAGMENT_ROWS >= tile.rows) return;
      __bf16* const out = corner + m.value * FRAGMENT_ROWS * p.d_row_stride;
      unrolled<2 * HALF_N>([&](auto n) {
        if (left_ + n.value * FRAGMENT_ROWS >= tile.columns) return;
        *reinterpret_cast<Vector<__bf16, 8>*>(out + n.value * FRAGMENT_ROWS) =
            __builtin_convertvector(sums_[m.value][n.value], Vector<__bf16, 8>);
      });
    });
  }

 private:
  // Left to itself, the compiler would split each address up and add the parts again at each use.
  DEVICE static void move(u32& offset, int bytes) {
    offset += bytes;
    pin_to_vgpr(offset);
  }

  DEVICE void read_a(int half, int index) {
    a_[half].read(half, index, stages_ + at_.a, stages_ + at_.a_scales);
  }

  DEVICE void read_b(int half, int index) {
    b_[half].read(half, index, stages_ + at_.b, stages_ + at_.b_scales);
  }

  // Spreads `READS` fragment reads over the first half of the WMMAs, so that they have landed by
  // the time `late` runs, three quarters of the way through.
  template <int A, int B, int READS, class Read, class Late>
  DEVICE void quadrant(Read read, Late late) {
    constexpr int PRODUCTS = HALF_M * HALF_N;
    unrolled<PRODUCTS>([&](auto product) {
      unrolled<READS>([&](auto index) {
        if constexpr (index.value * PRODUCTS / (2 * READS) == product.value) read(index.value);
      });
      if constexpr (product.value == 3 * PRODUCTS / 4) late();
      keep_order();
      constexpr int m = product.value / HALF_N, n = product.value % HALF_N;
      // With the weights first, a lane ends up with eight adjacent columns of D.
      Accumulator& sum = sums_[A * HALF_M + m][B * HALF_N + n];
      sum = scaled_wmma<Config::WEIGHTS, n % 2, m % 2>(b_[B].fragments[n], b_[B].scales[n / 2],
                                                        a_[A].fragments[m], a_[A].scales[m / 2],
                                                        sum);
      keep_order();
    });
  }

  const u8* const stages_;
  const u32 lane_, top_, left_;
  // Where this lane reads the current stage, in bytes from the start of the first.
  struct {
    u32 a, a_scales, b, b_scales;
  } at_;
  HalfA a_[2];
  HalfB b_[2];
  Accumulator sums_[2 * HALF_M][2 * HALF_N];
};

template <class Config>
DEVICE void mx_gemm(const MxGemmParams& p) {
  using Stage = PipelineStage<Config>;
  constexpr int STAGES = Config::STAGES;
  SHARED Stage stages[STAGES];
  constexpr int STAGE_BYTES = sizeof(Stage), LAST_STAGE = (STAGES - 1) * STAGE_BYTES;

  pdl_launch_and_wait();
  keep_order();
  const u32 wave = uniform(wave_index());
  MxScheduler<Config> scheduler(p);
  Tile tile;
  if (!scheduler.next(tile)) return;

  MxProducer<Config> producer(p, wave, lds_address(stages));
#pragma nounroll
  for (u32 offset = 0; offset <= LAST_STAGE; offset += STAGE_BYTES) {
    producer.load(offset);
    producer.advance(1);
  }
  wait_for_tensor_loads<STAGES - 1>();
  barrier_signal();
  barrier_wait();
  WaveTile<Config> part(stages, wave, lane_index());

  u32 offset = 0;
  do {
    part.clear();
    // The producer changes tiles at other steps than the consumer. Running up to whichever comes
    // first keeps both changes out of the mainloop.
    u32 steps_left = tile.group == ZEROED_ROWS ? 0 : p.k / STEP_ELEMENTS;
    while (steps_left > 0) {
      const u32 steps = smaller(steps_left, producer.steps_left());
      u32 step = steps;
#pragma nounroll
      do {
        const int to_next = offset == LAST_STAGE ? -LAST_STAGE : STAGE_BYTES;
        // One barrier says both that this stage is empty and that the next one is full.
        const auto release = [] {
          wait_for_tensor_loads<STAGES - 2>();
          barrier_signal();
        };
        const auto acquire = [&] {
          barrier_wait();
          producer.load(offset);
        };
        part.step(to_next, release, acquire);
        offset += to_next;
      } while (--step > 0);
      producer.advance(steps);
      steps_left -= steps;
    }
    part.epilogue(p, tile);
  } while (scheduler.next(tile));

  // The LDS may go to another workgroup as soon as this one ends.
  wait_for_tensor_loads<0>();
}

// Only scalar arguments are preloaded into registers, so an entry point takes the fields one by one.
#define MX_GEMM_ENTRY(symbol, Config)                                                       \
  KERNEL(MX_GEMM_THREADS) ONE_WAVE_PER_SIMD __attribute__((flatten))                        \
  symbol(MxGemmParams_DECLARATIONS) {                                                       \
    mx_gemm<Config>({MxGemmParams_NAMES});                                                  \
  }
