// The MX GEMM's pipeline stages in LDS, and the producer that fills them by tensor DMA.
#pragma once

#include "gfx1250/mx_scheduler.cuh"

// The preshuffled layouts keep this many rows together.
constexpr u32 PAIR_ROWS = 2;
constexpr u32 SCALE_BLOCK_ROWS = 32;

// One K step of a tile's four operands.
//
// A tile may start in the middle of a pair of A's rows or of a block of its scales. The load then
// starts early, in the `lead` before each array, so that the tile's first row is always at index 0.
template <class Config> struct alignas(16) PipelineStage {
  // The padding spreads the 16 rows of a fragment over all banks.
  static constexpr int A_ROW_BYTES = TensorLoad::PAD_INTERVAL + TensorLoad::PAD_BYTES;
  static constexpr int B_FRAGMENT_BYTES =
      FRAGMENT_ROWS * STEP_ELEMENTS / (Config::WEIGHTS == Format::FP4 ? 2 : 1);

  u8 a_lead[PAIR_ROWS - 1][A_ROW_BYTES];
  u8 a[Config::TILE_M + PAIR_ROWS - 1][A_ROW_BYTES];
  // Preshuffled weights are in the order in which lanes read them.
  u8 b[Config::TILE_N / FRAGMENT_ROWS][B_FRAGMENT_BYTES];
  int a_scales_lead[SCALE_BLOCK_ROWS];
  int a_scales[Config::TILE_M + SCALE_BLOCK_ROWS];
  int b_scales[Config::TILE_N];
  // Where each wave loads to when it has nothing to load.
  int idle[4];
};

// Each of the four waves loads one operand. It runs a whole pipeline ahead of the mainloop, into
// the next tiles too, so that the memory system stays busy while a result is stored.
template <class Config> class MxProducer {
  using Stage = PipelineStage<Config>;
  enum Operand { A, A_SCALES, B, B_SCALES };

 public:
  DEVICE MxProducer(const MxGemmParams& p, u32 wave, u32 stages)
      : p_(p), scheduler_(p), operand_(Operand(wave)), stages_(stages) {
    advance(0);
  }

  // The steps that `load` can take before `advance` must be called.
  DEVICE u32 steps_left() const { return steps_left_; }

  // Starts loading the next step into the stage that begins `offset` bytes after the first.
  DEVICE void load(u32 offset) {
    start_tensor_load(source_, shape_, destination_ + offset);
    source_ += step_bytes_;
  }

  // Accounts for that many loads, and turns to the next tile at the end of this one.
  DEVICE void advance(u32 steps) {
    steps_left_ -= steps;
    if (steps_left_ > 0) return;
    Tile tile;
    bool found;
    do found = scheduler_.next(tile);
    while (found && tile.group == ZEROED_ROWS);
    steps_left_ = found ? p_.k / STEP_ELEMENTS : ~0u;
    if (!found || tile.empty()) return idle();
    switch (operand_) {
      case A: return aim_at_a(tile);
      case A_SCALES: return aim_at_a_scales(tile);
      case B: return aim_at_b(tile);
      default: return aim_at_b_scales(tile);
    }
  }

 private:
  static constexpr u32 SCALE_BLOCK_BYTES = SCALE_BLOCK_ROWS * sizeof(int);

  DEVICE static u64 address(const void* base, u64 offset) {
    return reinterpret_cast<u64>(base) + offset;
  }

  DEVICE void aim(const TensorLoad& load, u32 offset, u32 step_bytes) {
    source_ = load.source;
    shape_ = load.shape();
    // Or else the mainloop would fetch the descriptor from vector registers at every step.
#pragma unroll
    for (int word = 0; word < 8; ++word) shape_[word] = uniform(shape_[word]);
    destination_ = stages_ + offset;
    step_bytes_ = step_bytes;
  }

  // With nothing to load, a wave reloads one word, so that the mainloop has no branch and counts
  // its pending loads in the same way throughout.
  DEVICE void idle() {
    aim({address(p_.b, 0), sizeof(int), sizeof(int), 1, false, 0},
        __builtin_offsetof(Stage, idle) + operand_ * sizeof(int), 0);
  }

  // Loads `row_bytes` a step of each of the tile's rows of A or of its scales. The layout keeps
  // `unit` rows together: 1 if it is row-major.
  DEVICE void aim_at_rows(const Tile& tile, u64 matrix, u64 row_stride,
                              u32 unit, u32 row_bytes, u32 offset, u32 pitch) {
    const u32 early = tile.row & (unit - 1);
    const u32 units = (early + tile.rows + unit - 1) >> __builtin_ctz(unit);
    aim({matrix + (tile.row - early) * row_stride, unit * row_stride, unit * row_bytes, units,
         pitch != row_bytes, tile.a_mask},
        offset - early * pitch, unit * row_bytes);
  }

  DEVICE void aim_at_a(const Tile& tile) {
    aim_at_rows(tile, address(p_.a, tile.group * p_.a_group_stride),
                p_.a_row_stride, p_.shuffled & MX_GEMM_A_CODES ? PAIR_ROWS : 1, STEP_ELEMENTS,
                __builtin_offsetof(Stage, a), Stage::A_ROW_BYTES);
  }

  DEVICE void aim_at_a_scales(const Tile& tile) {
    aim_at_rows(tile, address(p_.a_scales, tile.group * p_.a_scales_group_stride),
                p_.a_scales_row_stride, p_.shuffled & MX_GEMM_A_SCALES ? SCALE_BLOCK_ROWS : 1,
                sizeof(int), __builtin_offsetof(Stage, a_scales), sizeof(int));
  }

  DEVICE void aim_at_b(const Tile& tile) {
    const u64 fragment_stride = u64(p_.k / STEP_ELEMENTS) * Stage::B_FRAGMENT_BYTES;
    const u64 first = (u64(tile.group) * p_.n + tile.column) / FRAGMENT_ROWS;
    aim({address(p_.b, first * fragment_stride), fragment_stride, Stage::B_FRAGMENT_BYTES,
         tile.columns / FRAGMENT_ROWS, false, tile.b_mask},
        __builtin_offsetof(Stage, b), Stage::B_FRAGMENT_BYTES);
  }

  DEVICE void aim_at_b_scales(const Tile& tile) {
    const u64 block_stride = u64(p_.k / STEP_ELEMENTS) * SCALE_BLOCK_BYTES;
    const u64 first = u64(tile.group) * ceil_div(p_.n, SCALE_BLOCK_ROWS) +
                           tile.column / SCALE_BLOCK_ROWS;
    aim({address(p_.b_scales, first * block_stride), block_stride, SCALE_BLOCK_BYTES,
         ceil_div(tile.columns, SCALE_BLOCK_ROWS), false, tile.b_mask},
        __builtin_offsetof(Stage, b_scales), SCALE_BLOCK_BYTES);
  }

  const MxGemmParams& p_;
  MxScheduler<Config> scheduler_;
  const Operand operand_;
  const u32 stages_;
  u64 source_;
  Vector<int, 8> shape_;
  u32 destination_;
  u32 step_bytes_;
  u32 steps_left_ = 0;
};
